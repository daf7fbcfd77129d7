"""Finding jobs among very many: the queue with its large groups folded, and a search of it all."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import takewhile

from wattshed.daemon.api import requests
from wattshed.daemon.api.code import CodeChecks
from wattshed.daemon.api.context import Call
from wattshed.daemon.api.jobs.forecast import Forecast
from wattshed.daemon.api.jobs.reading import RECENTLY_ENDED, without_the_back_of_the_queue
from wattshed.daemon.api.jobs.views import JobViews
from wattshed.daemon.api.jobs.warnings import warnings_of
from wattshed.model.deadlines import iso_time
from wattshed.model.jobs.job import Job, Round
from wattshed.model.views import Found, GroupView, Overview
from wattshed.store import lookups
from wattshed.store.search import EndedJobs, Filter, large_rounds, users_of_jobs

_LEAST_FOLDED = 11
_MOST_GROUPS = 12


async def overview(checks: CodeChecks, call: Call, request: requests.List) -> Overview:
    """What a bare `list` has. A large group counts as one job, so it pushes no other out."""
    forecast, user = Forecast(call), call.user if request.mine else ""
    members = _by_round(job for job in call.jobs_in_memory() if not user or job.user == user)
    folded = {key: None for key, own in members.items() if key[1] and len(own) >= _LEAST_FOLDED}
    unsure = {key[1] for key in members if key[1] and key not in folded}
    large = large_rounds(call.store, unsure, _LEAST_FOLDED)
    folded |= {key: None for key in large if key in members}
    jobs = [job for key, own in members.items() if key not in folded for job in own]

    large_of = cache(lambda group: large_rounds(call.store, [group], _LEAST_FOLDED))
    unsaved = [job.id for own in members.values() for job in own if job.ended_at_s is not None]
    ids, most = list[int](), len(folded) + RECENTLY_ENDED
    for id, owner, group, number in EndedJobs(call.store, Filter(user=user), unsaved).with_rounds():
        if (key := (owner, group or "", number)) in folded or (group and key in large_of(group)):
            folded[key] = None
        else:
            ids.append(id)
        if len(ids) + len(folded) == most and not request.mine:
            break
    # A job that is idle, hung or on the wrong card keeps its own line.
    started = (each.job for each in call.state.records() if each.job.round in folded)
    ids += [job.id for job in started if warnings_of(call.state, job, shown=False)]
    jobs = without_the_back_of_the_queue(call, jobs + call.jobs(ids), request.most_waiting)
    jobs.sort(key=lambda job: job.id)
    changed = await checks.changed(call, jobs) if request.check_code else {}
    return {
        "jobs": JobViews(call, changed).summaries(jobs),
        "groups": [_group(call, forecast, key, members[key]) for key in folded],
    }


def search(call: Call, request: requests.Search) -> Found:
    """A job whose id was typed comes first, then the unfinished in their turn, then the rest."""
    forecast, state_of, states = Forecast(call), call.state.state_of, request.states
    wanted = Filter(request.text.casefold().split(), request.user, request.node)
    typed = [int(word) for word in wanted.words if re.fullmatch("[0-9]{1,18}", word)]
    at_hand = {job.id: job for job in (*call.jobs_in_memory(), *call.jobs(typed))}.values()
    ended = EndedJobs(call.store, wanted, [job.id for job in at_hand if job.ended])
    front = [job for job in at_hand if wanted.admits(job, state_of(job))]
    tally = Counter[str](map(state_of, front)) + Counter(ended.tally())
    total = sum(count for state, count in tally.items() if not states or state in states)
    front = [job for job in front if not states or state_of(job) in states]
    front.sort(key=lambda job: (job.id not in typed, job.ended, forecast.turn(job)))

    first = min(request.offset, max(total - 1, 0) // request.most * request.most)
    page = front[first : first + request.most]
    ids = ended.ids(states, max(first - len(front), 0), request.most - len(page))
    page += sorted(call.jobs(ids), key=lambda job: ids.index(job.id))
    members = _by_round(call.jobs_in_memory())
    rounds = {job.round: None for job in front if job.spec.group}
    rounds |= dict.fromkeys(ended.rounds(states, _MOST_GROUPS + 1))
    return {
        "jobs": JobViews(call).summaries(page),
        "offset": first,
        "total": total,
        "states": tally,
        "users": sorted(users_of_jobs(call.store)),
        "groups": [
            _group(call, forecast, key, members[key]) for key in list(rounds)[:_MOST_GROUPS]
        ],
        "has_more_groups": len(rounds) > _MOST_GROUPS,
    }


def _by_round(jobs: Iterable[Job]) -> dict[Round, list[Job]]:
    members = defaultdict(list)
    for job in jobs:
        members[job.round].append(job)
    return members


def _group(call: Call, forecast: Forecast, key: Round, at_hand: list[Job]) -> GroupView:
    user, name, _ = key
    unended = [job for job in at_hand if job.ended_at_s is None]
    due = [job for job in unended if job.spec.deadline_s is not None]
    first, last, ended_at_s, later_rounds = lookups.extent_of(call.store, *key)
    ends_s = list(takewhile(bool, (forecast.expected_s(job)[1] for job in unended)))
    word = name if user == call.user else f"{user}/{name}"
    return {
        "name": name,
        "user": user,
        "word": f"{word}~{later_rounds}" if later_rounds else word,
        "first": first,
        "last": last,
        "tally": lookups.tally_of(call.store, *key),
        "at_risk": sum(forecast.late_s(job) is not None for job in due),
        "ended_at": None if unended else iso_time(ended_at_s),
        "eta": None
        if len(ends_s) < len(unended)
        else iso_time(max(filter(None, ends_s), default=None)),
    }

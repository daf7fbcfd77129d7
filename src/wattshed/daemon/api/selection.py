"""Which jobs "12", "12-40", "sweep", "sweep~1", "bob/sweep" and "@" mean.

The jobs of a group, and those of a user, fall into rounds. A round lasts while any of its jobs is
unfinished, and the next job after that begins a new one. A group's name means its latest round,
and a bare `wait` means its user's.
"""

import re
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

from wattshed.daemon.api.context import Call
from wattshed.daemon.api.requests import Selection
from wattshed.model.errors import BadInputError, WattshedError, suggestion
from wattshed.model.jobs.job import Job
from wattshed.model.text import counted, quoted
from wattshed.store import lookups
from wattshed.store.database import Store

_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_EARLIER = re.compile(r"(.+)~([0-9]{1,9})", re.DOTALL)
# In a shell's loop, one job can fail before the next is submitted. Its round goes on if it ended
# this lately, unless its user has looked at the queue since.
_LOOP_S = 2.0


def select_permitted(call: Call, selection: Selection, verb: str) -> list[Job]:
    """Those that the caller may change. Others' are left out, or refused if that leaves none."""
    jobs = call.jobs(select_ids(call, selection))
    others = [job for job in jobs if not call.may_touch(job)]
    if others and len(others) == len(jobs):
        raise foreign(others[0], verb)
    if others:
        call.warnings.append(f"{counted(len(others), 'job')} of other users were left alone.")
    return [job for job in jobs if call.may_touch(job)]


def foreign(job: Job, verb: str) -> WattshedError:
    return WattshedError(f"job {job.id} is {job.user}'s. Only they or an admin may {verb}.")


def select_ids(call: Call, selection: Selection, pruned_too: bool = False) -> list[int]:
    store = call.store
    if not selection.jobs and not selection.mine:
        raise BadInputError("name some jobs: ids, ranges such as 12-40, groups, @ or --mine.")
    if not selection.jobs:
        return store.ids_of_user(call.user)
    words = (word for listed in selection.jobs for word in listed.split(","))
    ids = resolve(store, call.user, words, pruned_too)
    return sorted(set(ids).intersection(store.ids_of_user(call.user))) if selection.mine else ids


def select_one(call: Call, selection: Selection) -> Job:
    jobs = call.jobs(select_ids(call, selection))
    if len(jobs) != 1:
        raise BadInputError(f"{quoted(' '.join(selection.jobs))} names {len(jobs)} jobs, not one.")
    return jobs[0]


def resolve(store: Store, user: str, words: Iterable[str], pruned_too: bool) -> list[int]:
    """A group always brings its pruned jobs. Ids and ranges do so with `pruned_too`."""
    matches = {word: _SPAN.fullmatch(word) for word in map(str.strip, words)}
    named = {id for word, span in matches.items() if not span for id in _ids(store, user, word)}
    return sorted(named.union(_ids_in_spans(store, filter(None, matches.values()), pruned_too)))


def _ids_in_spans(store: Store, spans: Iterable[re.Match[str]], pruned_too: bool) -> list[int]:
    """Each id is looked up once, however much the ranges overlap."""
    ids: list[int] = []
    for first, last, word in sorted((int(s[1]), int(s[2] or s[1]), s[0]) for s in spans):
        start = max(first, ids[-1] + 1 if ids else 1)
        issued = range(start, min(last + 1, store.next_id()))
        ids += issued if pruned_too else store.ids_between(start, last)
        if bisect_left(ids, first) >= bisect_right(ids, last):
            pruned = " It has been pruned." if 0 < first == last < store.next_id() else ""
            raise BadInputError(f"there is no job {'in the range ' * ('-' in word)}{word}.{pruned}")
    return ids


def _ids(store: Store, user: str, word: str) -> list[int]:
    if word == "@":
        if latest := store.ids_of_user(user)[-1:]:
            return latest
        raise BadInputError("there is no latest job: you have none in the queue.")
    if rounds := _rounds(store, user, word):
        return rounds[0]
    if (earlier := _EARLIER.fullmatch(word)) and (rounds := _rounds(store, user, earlier[1])):
        if int(earlier[2]) < len(rounds):
            return rounds[int(earlier[2])]
        uses = counted(len(rounds), "time")
        raise BadInputError(f"there is no {quoted(word)}: that group has been used {uses}.")
    if other := next(iter(lookups.rounds_of_group(store, word)), None):
        theirs = quoted(f"{other}/{word}")
        raise BadInputError(f"you have no group {quoted(word)}. That of {other} is {theirs}.")
    hint = suggestion(word, store.groups(user))
    raise BadInputError(f"{quoted(word)} is not a job's id, a range or a group.{hint}")


def _rounds(store: Store, user: str, word: str) -> list[list[int]]:
    owner, _, group = word.partition("/")
    own = lookups.rounds_of_group(store, word).get(user)
    return own or lookups.rounds_of_group(store, group).get(owner, [])


def _is_work(job: Job) -> bool:
    """A service or a shell has no end to wait for."""
    return not (job.spec.service or job.spec.interactive)


def join_groups(call: Call, jobs: Sequence[Job]) -> None:
    """Put the new jobs of one submission into their groups' rounds."""
    rounds: dict[str, int] = {}
    for job in jobs:
        if (group := job.spec.group) is None:
            continue
        if group not in rounds:
            last = lookups.last_of_group(call.store, job.user, group)
            rounds[group] = last.group_round if last and _goes_on(call, last) else job.id
            if last and rounds[group] == job.id:
                call.notes.append(f"group {group} starts afresh. Its earlier jobs are {group}~1.")
        job.group_round = rounds[group]


def join_users(call: Call, jobs: Sequence[Job]) -> None:
    """Put jobs that are new, or are to run again, into their users' rounds."""
    rounds = {user: _user_round(call, user) for user in {job.user for job in jobs}}
    for job in filter(_is_work, jobs):
        job.user_round = rounds[job.user]


def latest_round(call: Call) -> list[int]:
    """The ids of the caller's jobs that a bare `wait` covers."""
    ids = set(lookups.ids_in_latest_round(call.store, call.user))
    ids |= {job.id for job in call.state.jobs.unended(call.state.jobs) if job.user == call.user}
    return sorted(ids - {job.id for job in call.jobs(list(ids)) if not _is_work(job)})


def _goes_on(call: Call, last: Job) -> bool:
    """Whether the round that this job of a group is in has yet to end."""
    return any(job.round == last.round for job in _recent(call, last.user))


def _user_round(call: Call, user: str) -> int:
    if job := next(filter(_is_work, _recent(call, user)), None):
        return job.user_round
    ended = filter(_is_work, lookups.ended_last(call.store, user))
    return max([call.store.next_id(), *(job.user_round + 1 for job in ended)])


def _recent(call: Call, user: str) -> Iterator[Job]:
    """The user's jobs that keep a round going."""
    now_s = time.time()
    since_s = max(now_s - _LOOP_S, call.looked_at_s.get(user, 0.0))

    def is_recent(job: Job) -> bool:
        return job.user == user and (job.ended_at_s is None or since_s < job.ended_at_s <= now_s)

    yield from filter(is_recent, call.state.jobs.values())
    yield from filter(is_recent, lookups.ended_last(call.store, user))

"""Which jobs "12", "12-40", "sweep" and "@" mean."""

import re
from collections.abc import Iterable

from wattshed.daemon.call import Call
from wattshed.daemon.requests import Selection
from wattshed.model.errors import BadInputError, WattshedError, suggestion
from wattshed.model.job import Job
from wattshed.model.text import counted, quoted
from wattshed.store.database import Store


def select(call: Call, selection: Selection) -> list[Job]:
    return call.engine.jobs(select_ids(call, selection))


def select_permitted(call: Call, selection: Selection, verb: str) -> list[Job]:
    """Those that the caller may change. Others' are left out, or refused if that leaves none."""
    jobs = select(call, selection)
    others = [job for job in jobs if not call.may_touch(job)]
    if others and len(others) == len(jobs):
        raise foreign(others[0], verb)
    if others:
        call.warnings.append(f"{counted(len(others), 'job')} of other users were left alone.")
    return [job for job in jobs if call.may_touch(job)]


def foreign(job: Job, verb: str) -> WattshedError:
    return WattshedError(f"job {job.id} is {job.user}'s. Only they or an admin may {verb}.")


def select_ids(call: Call, selection: Selection) -> list[int]:
    store = call.engine.store
    if not selection.jobs and not selection.mine:
        raise BadInputError("name some jobs: ids, ranges such as 12-40, groups, @ or --mine.")
    if not selection.jobs:
        return store.ids_of_user(call.user)
    words = (word for listed in selection.jobs for word in listed.split(","))
    ids = resolve(store, call.user, words)
    return sorted(set(ids).intersection(store.ids_of_user(call.user))) if selection.mine else ids


def select_one(call: Call, selection: Selection) -> Job:
    jobs = select(call, selection)
    if len(jobs) != 1:
        raise BadInputError(f"{quoted(' '.join(selection.jobs))} names {len(jobs)} jobs, not one.")
    return jobs[0]


def resolve(store: Store, user: str, words: Iterable[str]) -> list[int]:
    return sorted({id for word in set(words) for id in _ids(store, user, word.strip())})


def _ids(store: Store, user: str, word: str) -> list[int]:
    if word == "@":
        if latest := store.ids_of_user(user)[-1:]:
            return latest
        raise BadInputError("there is no latest job: you have none in the queue.")
    if span := re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word):
        first, last = int(span[1]), int(span[2] or span[1])
        if ids := store.ids_between(first, last):
            return ids
        pruned = " It has been pruned." if 0 < first == last < store.next_id() else ""
        raise BadInputError(f"there is no job {'in the range ' if span[2] else ''}{word}.{pruned}")
    owners = store.ids_in_group(word)
    if user in owners or len(owners) == 1:
        return owners.get(user) or owners.popitem()[1]
    if owners:
        raise BadInputError(f"{' and '.join(owners)} each have a group {quoted(word)}. Use ids.")
    hint = suggestion(word, store.groups(user))
    raise BadInputError(f"{quoted(word)} is not a job's id, a range or a group.{hint}")

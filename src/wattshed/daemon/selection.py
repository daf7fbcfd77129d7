"""Which jobs "12", "12-40", "sweep" and "@" mean."""

import re
from collections.abc import Iterable

from wattshed.daemon.call import Call
from wattshed.daemon.requests import Selection
from wattshed.model.errors import BadInputError, suggestion
from wattshed.model.job import Job
from wattshed.model.text import quoted
from wattshed.store.database import Store


def select(call: Call, selection: Selection) -> list[Job]:
    return call.engine.jobs(select_ids(call, selection))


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
    if ids := store.ids_in_group(word):
        return ids
    raise BadInputError(
        f"{quoted(word)} is not a job's id, a range or a group.{suggestion(word, store.groups())}"
    )

"""Requests that change jobs which are already in the queue."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from wattshed.client.code import SEARCH_PATHS
from wattshed.config.home import MAX_REQUEST_BYTES
from wattshed.config.jobs.options import BY_FIELD, NEVER, RUNNING, with_changes
from wattshed.control import events, suspension
from wattshed.control.lifecycle import was_cancelled_for_another
from wattshed.control.reservations.rule import find
from wattshed.control.transitions import move
from wattshed.daemon.api import limits, requests
from wattshed.daemon.api.code import is_frozen, refreshed, sources_of, take_code
from wattshed.daemon.api.context import Call
from wattshed.daemon.api.jobs.views import JobViews
from wattshed.daemon.api.plan import deadline_warnings
from wattshed.daemon.api.reservations import check_use
from wattshed.daemon.api.selection import select_permitted
from wattshed.daemon.api.submission import claim_outputs, enqueue, require_disk_space
from wattshed.daemon.engine import Engine
from wattshed.model.errors import BadInputError, WattshedError, located
from wattshed.model.jobs.job import Job
from wattshed.model.jobs.spec import JobSpec, Needs
from wattshed.model.plan import or_never
from wattshed.model.text import counted
from wattshed.model.units import format_duration
from wattshed.model.views import JobView
from wattshed.store.lookups import cancelled_dependents, last_of_group

_NEEDS = frozenset(Needs.__struct_fields__)
_STARTED = "running", "paused", "suspended"
_SUSPEND_WAIT_S, _LOOK_S = 120.0, 0.05


def cancel(engine: Engine, call: Call, request: requests.Cancel) -> list[JobView]:
    jobs = select_permitted(call, request, "cancel it")
    ids = tuple(job.id for job in jobs if not job.ended)
    if jobs and not ids:
        call.notes.append(f"{_standing(jobs)}, so there is nothing to cancel.")
    return _apply(engine, call, events.Cancelled(time.time(), ids, request.force), ids)


def requeue(engine: Engine, call: Call, request: requests.Selection) -> list[JobView]:
    jobs = _in_states(call, request, _STARTED, "requeued")
    if shell := next((job for job in jobs if job.spec.interactive), None):
        raise BadInputError(f"job {shell.id} is interactive, and cannot be requeued.")
    ids = tuple(job.id for job in jobs)
    return _apply(engine, call, events.Requeued(time.time(), ids), ids)


def send_signal(engine: Engine, call: Call, request: requests.SendSignal) -> list[JobView]:
    ids = tuple(job.id for job in _in_states(call, request, ("running", "paused"), "signalled"))
    signal = limits.check_signal(request.signal)
    return _apply(engine, call, events.Signalled(time.time(), ids, signal), ids)


async def hold(engine: Engine, call: Call, request: requests.Selection) -> list[JobView]:
    """Among waiting jobs, a running one is suspended only if it is named by its own id."""
    jobs = _in_states(call, request, ("queued", "held", *_STARTED), "held")
    named = {word.strip() for listed in request.jobs for word in listed.split(",")}
    if any(job.is_waiting for job in jobs):
        if left := {job.id for job in jobs if not job.is_waiting and str(job.id) not in named}:
            call.notes.append(f"{counted(len(left), 'job')} had started. To suspend one, name it.")
        jobs = [job for job in jobs if job.id not in left]
    refused = {job.id: why for job in jobs if (why := _why_not_suspended(call, job))}
    held = [job for job in jobs if job.id not in refused]
    _apply(engine, call, events.Held(time.time(), tuple(job.id for job in held)), ())
    until_s = time.monotonic() + _SUSPEND_WAIT_S
    while any(map(_is_leaving, held)) and time.monotonic() < until_s:
        await asyncio.sleep(_LOOK_S)
    for job in held:
        if (attempt := job.live_attempt) and attempt.suspend_fault:
            refused[job.id] = attempt.suspend_fault
    faults = [f"job {id} cannot be suspended, and runs on: {why}." for id, why in refused.items()]
    if jobs and len(refused) == len(jobs):
        raise (WattshedError if held else BadInputError)(faults[0])
    call.warnings += faults[:5]
    return JobViews(call).summaries(job for job in held if job.id not in refused)


async def release(engine: Engine, call: Call, request: requests.Selection) -> list[JobView]:
    jobs = select_permitted(call, request, "change it")
    away = {job.id for job in jobs if job.live_attempt and job.live_attempt.absence}
    ids = tuple(job.id for job in jobs if job.is_waiting or job.id in away)
    if jobs and not ids:
        raise BadInputError(f"{_standing(jobs)}, and cannot be released.")
    _apply(engine, call, events.Released(time.time(), ids), ())
    if away:
        await call.planner.settled()
    return JobViews(call).summaries(call.jobs(list(ids)))


def _why_not_suspended(call: Call, job: Job) -> str | None:
    running = call.state.running.get(job.id)
    if running is None or running.attempt.absence:
        return None
    return suspension.refusal(call.state, running, by_hand=True)


def _is_leaving(job: Job) -> bool:
    return bool(job.state == "running" and job.attempts[-1].absence)


def edit(engine: Engine, call: Call, request: requests.Edit) -> object:
    """The jobs, or first where their code is, and then which of it is missing."""
    refreshes = request.ask_for_code or request.refreshed is not None
    if not request.fields and not refreshes:
        raise BadInputError("say what to change, as in: wattshed edit 12 --deadline 18:00")
    running = () if refreshes else _STARTED
    jobs = _in_states(call, request, ("queued", "held", *running), "edited")
    _check_bulk(request.fields, len(jobs))
    after = [edited(call, job, request.fields) for job in jobs]
    moves_code = any(name in (request.fields.get("variables") or ()) for name in SEARCH_PATHS)
    if moves_code and not refreshes and any(is_frozen(call.settings, job.spec) for job in after):
        raise BadInputError("that changes where its stored code comes from. Add --refresh-code.")
    if request.ask_for_code:
        return sources_of(call, after)
    if refreshes:
        sources = {each.id: each for each in request.refreshed or ()}
        after = [refreshed(call, job, sources) for job in after]
        if missing := take_code(call, after, request.code):
            return missing
    limits.check_changed_jobs(call, jobs, after)
    specs = {job.id: (job.spec, job.needs) for job in after}
    rounds = {job.id: job.group_round for job in after}
    views = _apply(engine, call, events.Edited(time.time(), specs, rounds), specs)
    if not request.fields.keys().isdisjoint({"deadline_s", "expect_s", "priority"}):
        call.warnings += deadline_warnings(call, jobs)
    return views


async def retry(engine: Engine, call: Call, request: requests.Retry) -> object:
    """It answers as `edit` does. Jobs that were cancelled for these run again too."""
    require_disk_space(engine)
    named = _to_retry(call, request)
    _check_bulk(request.fields, len(named))
    jobs = [_revived(call, job, request.fields) for job in named]
    limits.check_changed_jobs(call, named, jobs)
    jobs += [_revived(call, job, {}) for job in _cancelled_for(call, named)]
    jobs.sort(key=lambda job: job.id)
    if request.ask_for_code:
        return sources_of(call, jobs)
    sources = {each.id: each for each in request.refreshed or ()}
    jobs = [refreshed(call, job, sources) for job in jobs]
    claim_outputs(call, jobs)
    if missing := take_code(call, jobs, request.code):
        return missing
    for user, count in Counter(job.user for job in jobs).items():
        limits.check_count(call.state, user, count)
    await enqueue(engine, call, jobs, None)
    return JobViews(call).summaries(jobs)


def _apply(engine: Engine, call: Call, event: events.Event, ids: Collection[int]) -> list[JobView]:
    engine.dispatch(event)
    call.commit(engine)
    return JobViews(call).summaries(call.jobs(list(ids)))


def _in_states(
    call: Call, request: requests.Selection, states: Collection[str], verb: str
) -> list[Job]:
    jobs = select_permitted(call, request, "change it")
    fitting = [job for job in jobs if job.state in states]
    if jobs and not fitting:
        raise BadInputError(f"{_standing(jobs)}, and cannot be {verb}.")
    return fitting


def _standing(jobs: list[Job]) -> str:
    states = " or ".join(sorted({job.state for job in jobs}))
    subject = f"job {jobs[0].id} is" if len(jobs) == 1 else f"all {counted(len(jobs), 'job')} are"
    return f"{subject} {states}"


def _check_bulk(fields: Mapping[str, Any], jobs: int) -> None:
    """Each job stores its own copy of a profile or a command."""
    if len(repr(fields)) * jobs > MAX_REQUEST_BYTES:
        raise BadInputError(
            f"for {counted(jobs, 'job')}, that is more than the limit of "
            f"{MAX_REQUEST_BYTES >> 20} MiB. Change fewer at once."
        )


def edited(call: Call, job: Job, fields: Mapping[str, Any]) -> Job:
    with located(f"job {job.id}"):
        for field in sorted(fields):
            _check_editable(call, job, field)
        merged = with_changes(msgspec.to_builtins(job.spec), fields)
        if fields.get("variables", {}) is None and "PWD" in job.spec.variables:
            merged["variables"] = {"PWD": job.spec.variables["PWD"]}  # It came with the directory.
        try:
            spec = msgspec.convert({k: v for k, v in merged.items() if v is not None}, JobSpec)
        except msgspec.ValidationError as error:
            raise BadInputError(f"{error}.") from None
        if spec.max_running and not spec.group:
            raise BadInputError("max_running needs a group.")
        if not fields.keys().isdisjoint({"begin_s", "deadline_s"}):
            limits.check_begin(spec)
        if "grace_s" in fields:
            limits.check_grace(call, spec)
        if "time_limit_s" in fields:
            limits.check_time_limit(call.state, spec, job.user)
        moved = not _NEEDS.isdisjoint(fields)
        needs = limits.needs_of(call.state, spec, job.user) if moved else job.needs
        if "reservation" in fields or (moved and find(call.state, spec.reservation, time.time())):
            check_use(call, job.user, spec, needs)
        changed = msgspec.structs.replace(job, spec=limits.check_spec(spec), needs=needs)
    if spec.group and "group" in fields:
        last = last_of_group(call.store, job.user, spec.group)
        changed.group_round = last.group_round if last else 0
    return changed


def _check_editable(call: Call, job: Job, field: str) -> None:
    option = BY_FIELD.get(field)
    if option is None or option.edit == NEVER or (field == "node" and job.spec.interactive):
        raise BadInputError(f"its {field} cannot be changed.")
    if job.live_attempt and option.edit != RUNNING:
        raise BadInputError(f"its {option.name} cannot be changed while it runs.")
    if option.owner_only and not call.owns(job):
        raise WattshedError(f"{option.name} runs as {job.user}, so only they may change it.")


def _to_retry(call: Call, request: requests.Retry) -> list[Job]:
    jobs = select_permitted(call, request, "retry it")
    wanted = [job for job in jobs if job.ended and (request.include_done or job.state != "done")]
    if jobs and not wanted:
        done = any(job.state == "done" for job in jobs)
        hint = " To run what succeeded again, add --include-done." if done else ""
        raise BadInputError(f"{_standing(jobs)}, so there is nothing to retry.{hint}")
    return wanted


def _cancelled_for(call: Call, retried: list[Job]) -> list[Job]:
    """The dependents, and theirs, that nothing else keeps from running."""
    dependents: defaultdict[int, list[Job]] = defaultdict(list)
    for job in cancelled_dependents(call.store):
        if was_cancelled_for_another(job) and call.may_touch(job) and not job.spec.interactive:
            for id in job.after:
                dependents[id].append(job)
    revived = {job.id: job for job in retried}
    frontier = list(revived)
    states = call.states(dependents.keys() - revived.keys())
    failed = {id for id, state in states.items() if state in ("failed", "cancelled", "lost")}
    while frontier:
        for job in dependents.pop(frontier.pop(), ()):
            if job.id not in revived and failed.isdisjoint(job.after):
                (revived[job.id],) = call.jobs([job.id])
                failed.discard(job.id)
                frontier.append(job.id)
    return list(revived.values())[len(retried) :]


def _revived(call: Call, job: Job, fields: Mapping[str, Any]) -> Job:
    if job.spec.interactive:
        raise BadInputError(f"job {job.id} was interactive. Run wattshed shell again.")
    revived = edited(call, job, fields)
    longest_s = call.state.defaults.quotas.of(job.user).max_time_limit_s
    if longest_s and or_never(revived.spec.time_limit_s) > longest_s:  # It is older than the rule.
        revived.spec = msgspec.structs.replace(revived.spec, time_limit_s=longest_s)
        call.warnings.append(
            f"the time limit is now the longest here, {format_duration(longest_s)}."
        )
    if find(call.state, revived.spec.reservation, time.time()):
        with located(f"job {job.id}"):
            check_use(call, job.user, revived.spec, revived.needs)
    move(revived, "queued")
    return revived

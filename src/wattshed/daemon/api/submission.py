"""Accepting jobs: every one of a submission is checked and on disk before any id is given out."""

import re
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace

from wattshed.config.jobs.grid import MAX_JOBS
from wattshed.control import events
from wattshed.control.transitions import move
from wattshed.daemon.api import limits
from wattshed.daemon.api.code import is_frozen, take_code
from wattshed.daemon.api.context import Call
from wattshed.daemon.api.jobs.views import JobViews
from wattshed.daemon.api.plan import allocation_warnings, deadline_warnings
from wattshed.daemon.api.requests import Batch, Submit
from wattshed.daemon.api.reservations import check_use
from wattshed.daemon.api.selection import join_groups, join_users, resolve
from wattshed.daemon.api.visibility import Visibility
from wattshed.daemon.engine import Engine
from wattshed.daemon.notices import choose_events
from wattshed.model.errors import BadInputError, WattshedError, located
from wattshed.model.jobs.job import Job
from wattshed.model.jobs.output_paths import is_one_jobs_own
from wattshed.model.jobs.spec import JobSpec
from wattshed.model.text import legible, quoted
from wattshed.store.database import StoreError, environment_digest
from wattshed.store.lookups import last_to_write

MAX_DEPENDENCIES = 1_000_000
# Below this, a job's claim, log and exit record may not fit, so it is not accepted.
_MIN_FREE_BYTES = 1 << 20
# Ways to start a container that go past the job's own `docker`.
_ESCAPING = re.compile(
    r"(\bsudo (\S+ ){0,3}docker|bin/docker|\bdocker[ -]compose|\bnerdctl) (\S+ ){0,4}(run|up)\b"
)


async def submit(engine: Engine, call: Call, request: Submit) -> object:
    """The jobs, or which of their code is missing."""
    if engine.agent.reading.gpus or engine.agent.reading.expects_gpus:
        await engine.agent.refresh(fresh=True)
    if call.home.system and call.caller.uid == 0:
        raise BadInputError("a system queue runs no job as root. Submit it as an ordinary user.")
    request = replace(request, id=f"{call.caller.uid}:{request.id}")
    if (earlier := call.store.submitted_by(request.id)) is not None:
        return JobViews(call).summaries(call.jobs(list(earlier)))
    jobs = _make_jobs(call, request)
    limits.check_new_jobs(call, request.id, jobs, request.environment)
    claim_outputs(call, jobs)
    choose_events(call, jobs, request.environment)
    if any(_starts_container(job.spec) for job in jobs):
        call.warnings.append(
            "a container that is started this way escapes cancel and GPU assignment. Use a plain "
            "`docker run`, or see docs/guides/containers.md."
        )
    call.warnings += limits.time_limit_warnings(jobs)
    if request.dry_run:
        call.warnings += deadline_warnings(call, jobs)
        return [view | {"id": None} for view in JobViews(call).summaries(jobs)]
    require_disk_space(engine)
    if missing := take_code(call, jobs, request.code):
        return missing
    join_groups(call, jobs)
    await enqueue(engine, call, jobs, request)
    return JobViews(call).summaries(jobs)


async def enqueue(
    engine: Engine, call: Call, jobs: Sequence[Job], submission: Submit | None
) -> None:
    """Store the jobs and hand them to `control`. With no submission, they are to run again."""
    has_rivals = len(call.state.jobs.ready) > 0
    join_users(call, jobs)
    try:
        if submission:
            call.store.add(submission.id, jobs, submission.environment)
        else:
            call.store.save(jobs)
    except StoreError as error:
        raise _refusal(error) from None
    needed = {id for job in jobs for id in job.after + job.after_failure}
    ended = call.states(needed - {job.id for job in jobs})
    engine.dispatch(events.Submitted(time.time(), tuple(jobs), ended, submission is None))
    call.warnings += [f"job {job.id} is cancelled: {job.reason}." for job in jobs if job.ended][:5]
    if has_rivals:
        await call.planner.searched()
    call.warnings += deadline_warnings(call, jobs)
    call.warnings += allocation_warnings(call, jobs, engine.agent.allocation)


def require_disk_space(engine: Engine) -> None:
    engine.flush()
    if cause := lack_of_disk_space(engine):
        raise _refusal(cause)


def lack_of_disk_space(engine: Engine) -> str | None:
    is_full = shutil.disk_usage(path := engine.home.path).free < _MIN_FREE_BYTES
    return engine.store_fault or (f"the disk that holds {path} is full" if is_full else None)


def _refusal(cause: object) -> WattshedError:
    return WattshedError(
        f"nothing was queued: {cause}. Running jobs go on. Free some disk space and try again."
    )


def _make_jobs(call: Call, request: Submit) -> list[Job]:
    if (count := sum(len(batch.specs) for batch in request.batches)) > MAX_JOBS:
        raise BadInputError(f"that is more than the limit of {MAX_JOBS:,} jobs at once.")
    limits.check_count(call.state, call.user, count)
    limits.check_packed([*request.environment, *request.environment.values()])
    now_s, digest = time.time(), environment_digest(request.environment)
    next_id = call.store.next_id()
    uid, origin = call.caller.uid if call.home.system else None, call.caller.node
    visibility = Visibility(call, request.environment)
    made: list[tuple[Batch, list[Job]]] = []
    for batch in request.batches:
        with located(batch.place):
            specs = [_grouped(limits.check_spec(spec), batch, next_id) for spec in batch.specs]
            limits.check_grace(call, specs[0])
            limits.check_begin(specs[0])
            specs = [s if is_frozen(call.settings, s) else replace(s, code=None) for s in specs]
            specs = [visibility.bound(_beside_its_terminal(spec, origin)) for spec in specs]
            specs = [limits.with_time_limit(call.state, spec, call.user) for spec in specs]
            needs = [limits.needs_of(call.state, spec, call.user) for spec in specs]
            check_use(call, call.user, specs[0], needs[0])
        jobs = [
            Job(next_id + n, spec, needs[n], call.user, now_s, digest, uid, origin)
            for n, spec in enumerate(specs)
        ]
        for job in jobs:
            job.array = next_id if len(jobs) > 1 or job.spec.index is not None else None
            if request.held:
                move(job, "held")
        made.append((batch, jobs))
        next_id += len(jobs)
    _link(call, made)
    return [job for _, jobs in made for job in jobs]


def _grouped(spec: JobSpec, batch: Batch, first_id: int) -> JobSpec:
    """A grid is always a group, so that it can be named, capped and waited for."""
    is_grid = len(batch.specs) > 1 or spec.max_running is not None
    return replace(spec, group=f"grid-{first_id}") if is_grid and spec.group is None else spec


def _beside_its_terminal(spec: JobSpec, origin: str) -> JobSpec:
    if spec.interactive and spec.node not in (None, origin):
        raise BadInputError(f"a shell runs where it is asked for. Log in to {spec.node} first.")
    return replace(spec, node=origin) if spec.interactive else spec


def _link(call: Call, made: list[tuple[Batch, list[Job]]]) -> None:
    """Resolve what they wait for. Names and groups in the same submission come first."""
    named: dict[str | None, set[int]] = defaultdict(set)
    for _, jobs in made if len(made) > 1 else ():
        for job in jobs:
            named[job.spec.name].add(job.id)
            named[job.spec.group].add(job.id)

    def ids_of(words: Sequence[str], own: set[int]) -> tuple[int, ...]:
        queued = resolve(call.store, call.user, set(words) - named.keys(), pruned_too=True)
        ids = {id for word in set(words) for id in named.get(word, ())}.union(queued) - own
        if words and not ids:
            raise BadInputError("a job cannot wait for itself.")
        return tuple(sorted(ids))

    edges = 0
    for batch, jobs in made:
        find = cache(partial(ids_of, own={job.id for job in jobs}))
        with located(f"{batch.place}: after" if batch.place else "--after"):
            for job in jobs:
                job.after, job.after_any = find(job.spec.after), find(job.spec.after_any)
                job.after_failure = find(job.spec.after_failure)
                if (edges := edges + len(job.awaited)) > MAX_DEPENDENCIES:
                    raise BadInputError(
                        f"that is more than {MAX_DEPENDENCIES:,} dependencies at once."
                    )
    _refuse_cycles(made)


def _refuse_cycles(made: list[tuple[Batch, list[Job]]]) -> None:
    by_id = {job.id: (batch, job) for batch, jobs in made for job in jobs}
    graph = {id: job.awaited for id, (_, job) in by_id.items()}
    try:
        TopologicalSorter({id: ids for id, ids in graph.items() if ids}).prepare()
    except CycleError as error:
        cycle = error.args[1]
        names = " -> ".join(quoted(by_id[id][1].spec.name) for id in cycle[:10])
        raise BadInputError(
            f"{by_id[cycle[0]][0].place}: these jobs wait for each other: {names}."
        ) from None


def _starts_container(spec: JobSpec) -> bool:
    return bool(_ESCAPING.search(" ".join(spec.command[:50])[:10_000]))


def claim_outputs(call: Call, jobs: Sequence[Job]) -> None:
    """A file at --output belongs to one job at a time, and the log that it held is not lost.

    Jobs that only copy their streams there, as with --append, may share it with each other.
    """
    writers = list(filter(_has_fixed_output, jobs))
    if not writers:
        return
    unended = filter(_has_fixed_output, call.state.jobs.unended(call.state.jobs))
    holders = {job.spec.output: (f"job {job.id}", job) for job in unended if call.may_touch(job)}
    last = last_to_write(call.store, {job.spec.output for job in writers})
    for job in writers:
        shown, earlier = quoted(legible(job.spec.output or "")), last.get(job.spec.output)
        if job.attempts and job.spec.log_file and earlier and earlier.id != job.id:
            call.warnings.append(f"{shown} is now job {earlier.id}'s. See: wattshed logs {job.id}")
            job.spec = replace(job.spec, output=None)
            continue
        holder, other = holders.get(job.spec.output, (None, job))
        if holder and (job.spec.log_file or other.spec.log_file):
            raise BadInputError(
                f"{shown} is also the output of {holder}, and one log would overwrite the other. "
                'Give each its own, as in: --output "run-{id}.log"'
            )
        holders[job.spec.output] = "another of these jobs", job
        if earlier and earlier.spec.log_file and earlier.user == job.user and not job.attempts:
            job.displaces = earlier.id


def _has_fixed_output(job: Job) -> bool:
    """One with the job's id in its name is that job's alone, and /dev/null is anyone's."""
    output = job.spec.output
    return bool(output and output != "/dev/null" and not is_one_jobs_own(output))

"""What a supervisor is told to run: the submitter's command, in the submitter's environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

import msgspec
from msgspec.structs import replace

from wattshed.config.home import Home
from wattshed.config.settings import Settings
from wattshed.config.values import packed
from wattshed.control.instructions import RunHook, Start
from wattshed.hardware.claims import queue_number
from wattshed.hardware.visible import VISIBILITY
from wattshed.model.jobs.attempt import AttemptKey
from wattshed.model.jobs.job import Job, Notice
from wattshed.model.jobs.notices import MESSAGE_VARIABLE, URLS_VARIABLE
from wattshed.model.jobs.output_paths import fill_placeholders
from wattshed.model.machines.device import Claimant
from wattshed.model.measurements.readings import GpuReading
from wattshed.model.text import legible, printable
from wattshed.node.agent.inventory import ignored_names
from wattshed.node.folder import folder_of
from wattshed.node.messages import CodeOrder, Order, Owner

_HOOK_TIME_LIMIT_S = 300.0
_HOOK_GRACE_S = 5.0
# Without these, JAX and TensorFlow take most of a card at once.
_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# Inside a container, Apptainer puts the prefixed ones in place of those that the queue sets.
_CHOOSE_GPUS = [
    prefix + name
    for prefix in ("", "APPTAINERENV_", "SINGULARITYENV_")
    for name in (*VISIBILITY, "GPU_DEVICE_ORDINAL")
]
# What the queue set for a job, as JSON, so that a job submitted from inside it can do without.
_SET_BY_QUEUE = "WATTSHED_JOB_VARIABLES"

_packed_folder = cache(packed)


def log_path(home: Home, job: Job, rank: int = 0) -> str:
    """Packed, like every path in a job. Only the first of a job's nodes writes to --output."""
    if job.spec.log_file and not rank:
        return _filled(job.spec.log_file, job)
    return own_log_path(home, job)


def stream_paths(job: Job) -> tuple[str | None, ...]:
    spec = job.spec
    return tuple(p and _filled(p, job) for p in (spec.output, spec.error)) if spec.error else ()


def _filled(path: str, job: Job) -> str:
    """The attempts of a job add to one log, so that has the name which the first gave it."""
    attempts = job.attempts if job.spec.error else job.attempts[:1]
    values = {"id": job.id, "array": job.array or job.id, "restarts": max(len(attempts) - 1, 0)}
    return fill_placeholders(path, values | {"node": attempts[-1].node if attempts else "{node}"})


def own_log_path(home: Home, job: Job) -> str:
    return f"{_log_folder(home, job)}/{job.id}.log"


def code_name(job: Job) -> str:
    """Each user has archives of their own, since the submitter chooses the name."""
    return f"{job.uid or 0}-{job.spec.code}"


def owner_of(home: Home, job: Job) -> Owner | None:
    """On a node of a system queue, a job that names no uid is taken for root's, and refused."""
    return Owner(job.user, job.uid or 0) if home.system else None


def rank_of(job: Job, node: str) -> int:
    """The node's place among those of the job's latest attempt."""
    nodes = [share.node for attempt in job.attempts[-1:] for share in attempt.placement]
    return nodes.index(node) if node in nodes else 0


def job_order(
    home: Home,
    settings: Settings,
    start: Start,
    submitted: Mapping[str, str],
    all_gpus: Sequence[GpuReading],
) -> Order:
    job, by_id = start.job, {gpu.id: gpu for gpu in all_gpus}
    spec, attempt, rank = job.spec, job.attempts[-1], rank_of(job, start.node)
    gpus = [by_id[device] for device in start.devices if device in by_id]
    users = without_queues_own(submitted) | spec.variables
    for name in _CHOOSE_GPUS:
        users.pop(name, None)
    ours = _identifiers(home, job, job.key) | {"WATTSHED_JOB_NODE": start.node}
    if spec.index is not None:
        ours |= {"WATTSHED_JOB_ARRAY": str(job.array), "WATTSHED_JOB_INDEX": str(spec.index)}
    ours |= _visibility(gpus, all_gpus, settings.visible_devices == "uuid")
    defaults = dict(_ON_DEMAND) if (settings.share if spec.share is None else spec.share) else {}
    if not job.needs.gpus:
        # With a thread for each core, jobs side by side spend most of their time spinning.
        defaults["OMP_NUM_THREADS"] = str(job.needs.cpus)
    if gpus and (spec.service or spec.interactive):
        # Without it, NVIDIA's driver holds a card at high clocks for as long as it has a context.
        defaults["CUDA_DISABLE_PERF_BOOST"] = "1"
    if not spec.interactive:
        defaults["PAGER"] = "cat"
    if spec.error:  # Into a pipe, Python would print its progress hours late.
        defaults["PYTHONUNBUFFERED"] = "1"
    if spans := len(attempt.placement) > 1:
        defaults["PET_NPROC_PER_NODE"] = str(len(gpus) or 1)
        ours |= _rendezvous(start, rank)
    environment, folder = _environment(defaults, users, ours), _log_folder(home, job)
    displaces = job.displaces and _runs(job) == 1 and not rank
    return Order(
        spec.command,
        spec.directory,
        environment,
        spec.umask,
        log_path(home, job, rank),
        settings.log_limit_bytes,
        min(spec.effective_grace_s, settings.max_grace_s if home.system else float("inf")),
        spec.time_limit_s,
        heading=f"attempt {attempt.number}" if _runs(job) > 1 else None,
        private_log=spec.log_file is None or rank > 0,
        records_git=spec.git is not None and spec.code is None,
        log_folder=folder,
        displaced_log=f"{folder}/{job.displaces}.log" if displaces else None,
        code=_code_order(home, start) if spec.code else None,
        stream_paths=() if rank else stream_paths(job),
        appends=spec.append or _runs(job) > 1,
        signal=spec.signal,
        interactive=spec.interactive,
        meter_folder=home.meter,
        gpus=tuple(gpu.id for gpu in gpus),
        progress_pattern=spec.progress_pattern,
        ignored_processes=tuple(ignored_names(settings.of_node(start.node))),
        owner=owner_of(home, job),
        node=start.node,
        claimant=_claimant(home, job),
        clocks_unlocked=settings.power.clock_ceilings == "always",
        host=start.leader if spec.service else None,
        rendezvous_port=attempt.port if spans else None,
        # Without it, the job might run on the CPU, or on too few cards, and never say so.
        obstacle="its GPU vanished before it started" if len(gpus) < job.needs.gpus else None,
    )


def hook_order(home: Home, settings: Settings, run: RunHook, submitted: Mapping[str, str]) -> Order:
    job, hook = run.job, run.hook
    ours = _identifiers(home, job, run.key) | {
        "WATTSHED_JOB_STATE": hook.state,
        "WATTSHED_JOB_EXIT_CODE": "" if hook.exit_code is None else str(hook.exit_code),
        "WATTSHED_JOB_NAME": job.spec.name.replace("\0", ""),
        "WATTSHED_JOB_LOG": log_path(home, job),
    }
    order = Order(
        ("/bin/sh", "-c", job.spec.on_end or ""),
        job.spec.directory,
        _environment({}, without_queues_own(submitted) | job.spec.variables, ours),
        job.spec.umask,
        f"{_log_folder(home, job)}/{job.id}.on-end.log",
        settings.log_limit_bytes,
        _HOOK_GRACE_S,
        _HOOK_TIME_LIMIT_S,
        owner=owner_of(home, job),
        node=run.node,
        claimant=_claimant(home, job),
        needs_directory=False,
        log_folder=_log_folder(home, job),
    )
    return (
        _sending(order, run, hook.notice, notify_urls(home, settings, order.environment))
        if hook.notice
        else order
    )


def notify_urls(home: Home, settings: Settings, environment: Mapping[str, str]) -> list[str]:
    """A system queue's settings are root's, so there a user has only their own addresses."""
    own = legible(environment.get(URLS_VARIABLE, "")).split()
    return own or list(() if home.system else settings.notify.urls)


def _sending(order: Order, run: RunHook, notice: Notice, urls: list[str]) -> Order:
    job = run.job
    tally = ", ".join(f"{count:,} {state}" for state, count in (run.tally or {}).items())
    subject = f"Group {job.spec.group}" if tally else f"Job {job.id} ({job.spec.name})"
    body = printable(f"{subject} {notice.text}" + (f": {tally}." if tally else ""))
    title = printable(f"wattshed: {subject}: {notice.event.replace('_', ' ')}")
    message = {"urls": urls, "event": notice.event, "title": title, "body": body}
    return replace(
        order,
        # With -E, a job's PYTHONPATH, set for its own Python, leaves ours alone.
        command=(packed(sys.executable), "-EP", "-m", "wattshed.node.notifier"),
        directory="/",
        environment=order.environment | {MESSAGE_VARIABLE: msgspec.json.encode(message).decode()},
        log_path=os.devnull,
        private_log=False,
    )


def _claimant(home: Home, job: Job) -> Claimant:
    return Claimant(queue_number(home.path), job.id, (job.uid or 0) if home.system else os.getuid())


def _runs(job: Job) -> int:
    """An attempt that found its GPU taken never began, so the job is not told of it."""
    return sum(not each.never_began for each in job.attempts)


def _code_order(home: Home, start: Start) -> CodeOrder:
    job = start.job
    archive = f"{_packed_folder(home.code)}/{code_name(job)}"
    copy = f"{_log_folder(home, job)}/{job.id}.code/{len(job.attempts)}"
    return CodeOrder(job.id, archive, copy, start.earlier)


def _log_folder(home: Home, job: Job) -> str:
    """In a system queue, each user has one of their own."""
    return _packed_folder(home.logs) + (f"/{job.uid or 0}" if home.system else "")


def without_queues_own(submitted: Mapping[str, str]) -> dict[str, str]:
    """Without what the queue set for a job that submitted this one, unless that job changed it."""
    inherited: dict[str, str] = {}
    with suppress(msgspec.DecodeError):
        inherited = msgspec.json.decode(submitted.get(_SET_BY_QUEUE, "{}"), type=dict[str, str])
    return {name: value for name, value in submitted.items() if inherited.get(name) != value}


def _environment(
    defaults: Mapping[str, str], users: dict[str, str], ours: dict[str, str]
) -> dict[str, str]:
    """The user's variables replace the `defaults`, and `ours` replace the user's."""
    added = {name: value for name, value in defaults.items() if name not in users} | ours
    return users | added | {_SET_BY_QUEUE: msgspec.json.encode(added).decode()}


def _identifiers(home: Home, job: Job, key: AttemptKey) -> dict[str, str]:
    return {
        "WATTSHED_JOB_ID": str(job.id),
        "WATTSHED_ATTEMPT": str(_runs(job)),
        "WATTSHED_PROGRESS_FILE": packed(folder_of(home.attempts, key).progress),
    }


def _rendezvous(start: Start, rank: int) -> dict[str, str]:
    """torchrun reads the names with PET_ as its options, and other launchers read those without."""
    nodes = [share.node for share in start.job.attempts[-1].placement]
    plain = {"MASTER_ADDR": start.leader, "NNODES": str(len(nodes)), "NODE_RANK": str(rank)}
    return plain | {f"PET_{k}": v for k, v in plain.items()} | {"WATTSHED_NODES": ",".join(nodes)}


def _visibility(
    gpus: Sequence[GpuReading], all_gpus: Sequence[GpuReading], by_uuid: bool
) -> dict[str, str]:
    """Indices where they are sure, because popular programs parse these variables as integers."""
    ids = ",".join(gpu.id for gpu in gpus)
    sure = all(gpu.ordinal is not None for gpu in gpus)
    ordinals = ",".join(str(gpu.ordinal) for gpu in gpus)
    variables = {"WATTSHED_GPUS": ids, "WATTSHED_GPU_COUNT": str(len(gpus))}
    if gpus and gpus[0].vendor == "amd":
        return variables | (
            {"HIP_VISIBLE_DEVICES": ordinals, "CUDA_VISIBLE_DEVICES": ordinals}
            if sure
            else {"ROCR_VISIBLE_DEVICES": ids}
        )
    if any(gpu.vendor == "amd" for gpu in all_gpus):
        variables["HIP_VISIBLE_DEVICES"] = "-1"
    if gpus:
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return variables | {"CUDA_VISIBLE_DEVICES": ordinals if sure and not by_uuid else ids}

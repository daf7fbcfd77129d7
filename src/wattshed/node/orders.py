"""What a supervisor is told to run: the submitter's command, in the submitter's environment."""

import os
from collections.abc import Mapping, Sequence
from functools import cache

from wattshed.config.home import Home
from wattshed.config.options import packed
from wattshed.config.settings import Settings
from wattshed.model.job import AttemptKey, Hook, Job
from wattshed.model.readings import GpuReading
from wattshed.node.folder import folder_of
from wattshed.node.inventory import ignored_names
from wattshed.node.messages import Order

_HOOK_TIME_LIMIT_S = 300.0
_HOOK_GRACE_S = 5.0
# Without these, JAX and TensorFlow take most of a card at once.
_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_AMD_VARIABLES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


_packed_folder = cache(packed)


def log_path(home: Home, job: Job) -> str:
    """Packed, like every path in a job."""
    if job.spec.output:
        return job.spec.output.replace("{id}", str(job.id)).replace("%j", str(job.id))
    return f"{_packed_folder(home.logs)}/{job.id}.log"


def hook_log_path(home: Home, job: int) -> str:
    return os.path.join(home.logs, f"{job}.on-end.log")


def job_order(
    home: Home,
    settings: Settings,
    job: Job,
    submitted: Mapping[str, str],
    gpus: Sequence[GpuReading],
    all_gpus: Sequence[GpuReading],
) -> Order:
    spec, number = job.spec, len(job.attempts)
    environment = _environment(home, job, job.key, submitted)
    for name in _AMD_VARIABLES:
        environment.pop(name, None)
    environment |= _visibility(gpus, all_gpus, settings.visible_devices == "uuid")
    if settings.share if spec.share is None else spec.share:
        environment = _ON_DEMAND | environment
    if not spec.interactive:
        environment.setdefault("PAGER", "cat")
    return Order(
        spec.command,
        spec.directory,
        environment,
        spec.umask,
        log_path(home, job),
        settings.log_limit_bytes,
        spec.effective_grace_s,
        spec.time_limit_s,
        heading=f"attempt {number}" if number > 1 else None,
        private_log=spec.output is None,
        records_git=spec.git is not None,
        interactive=spec.interactive,
        meter_folder=home.meter,
        gpus=tuple(gpu.id for gpu in gpus),
        progress_pattern=spec.progress_pattern,
        ignored_processes=tuple(ignored_names(settings.of_node(job.attempts[-1].node))),
    )


def hook_order(
    home: Home, settings: Settings, job: Job, hook: Hook, submitted: Mapping[str, str]
) -> Order:
    key = AttemptKey(job.id, hook.number, hook=True)
    environment = _environment(home, job, key, submitted) | {
        "WATTSHED_JOB_STATE": hook.state,
        "WATTSHED_JOB_EXIT_CODE": "" if hook.exit_code is None else str(hook.exit_code),
        "WATTSHED_JOB_NAME": job.spec.name.replace("\0", ""),
        "WATTSHED_JOB_LOG": log_path(home, job),
    }
    return Order(
        ("/bin/sh", "-c", job.spec.on_end or ""),
        job.spec.directory,
        environment,
        job.spec.umask,
        packed(hook_log_path(home, job.id)),
        settings.log_limit_bytes,
        _HOOK_GRACE_S,
        _HOOK_TIME_LIMIT_S,
    )


def _environment(
    home: Home, job: Job, key: AttemptKey, submitted: Mapping[str, str]
) -> dict[str, str]:
    environment = {**submitted, **job.spec.variables}
    if "PWD" in environment and not _same_folder(environment["PWD"], job.spec.directory):
        environment["PWD"] = job.spec.directory
    return environment | {
        "WATTSHED_JOB_ID": str(job.id),
        "WATTSHED_ATTEMPT": str(len(job.attempts)),
        "WATTSHED_PROGRESS_FILE": packed(folder_of(home.attempts, key).progress),
    }


def _same_folder(first: str, second: str) -> bool:
    return "\0" not in first and (first == second or os.path.realpath(first) == second)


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

"""The board as Prometheus metrics. `docs/live.md` lists the names, which never go away."""

from collections import defaultdict
from collections.abc import Iterator

from wattshed.model.device import CPU_TYPE
from wattshed.report.board import STARTED, Board, View
from wattshed.report.prometheus import Metric, render

_DEVICE_STATES = ("free", "busy", "drained", "outsider", "quarantined", "unreachable")
_DEVICE_LABELS = {"node": "node", "device": "label", "type": "type", "id": "id"}
_DEVICE_GAUGES = (
    ("power_w", "power_watts", "What the device draws."),
    ("limit_w", "power_limit_watts", "The device's power limit."),
    ("memory_bytes", "memory_bytes", "The device's memory."),
    ("memory_used_bytes", "memory_used_bytes", "The device's memory in use."),
)


def metrics_of(board: Board | None) -> bytes:
    """With no board there is only `wattshed_up`, so that old figures do not pass for new."""
    up = _gauge("up", "Whether the daemon answers.").add(int(board is not None))
    if board is None:
        return render([up])
    return render([up, *_of_the_queue(board), *_of_devices(board), *_of_users_and_jobs(board)])


def _gauge(name: str, meaning: str) -> Metric:
    return Metric(f"wattshed_{name}", "gauge", meaning)


def _of_the_queue(board: Board) -> Iterator[Metric]:
    yield _gauge("jobs_running", "Jobs that hold devices.").add(board.jobs_running)
    yield _gauge("jobs_waiting", "Jobs that are queued or held.").add(board.jobs_waiting)
    at_risk = _gauge("deadlines_at_risk", "Unfinished jobs that are late, or are expected to be.")
    yield at_risk.add(len(board.at_risk))


def _of_devices(board: Board) -> Iterator[Metric]:
    for key, name, meaning in _DEVICE_GAUGES:
        metric = _gauge(f"device_{name}", meaning)
        for device in board.devices:
            metric.add(device[key], **_labels(device))
        yield metric
    metric = _gauge("device_state", "1 for the state that the device is in, and 0 for the others.")
    for device in board.devices:
        for state in dict.fromkeys([*_DEVICE_STATES, device["state"]]):
            metric.add(int(state == device["state"]), **_labels(device), state=state)
    yield metric


def _labels(device: View) -> dict[str, str]:
    return {label: device[key] for label, key in _DEVICE_LABELS.items()}


def _of_users_and_jobs(board: Board) -> Iterator[Metric]:
    started = {job["id"]: job for job in board.jobs if job["state"] in STARTED}
    gpus, powers_w = defaultdict[str, float](float), defaultdict[str, float](float)
    for device in (each for each in board.devices if each["type"] != CPU_TYPE):
        for user in (started[id]["user"] for id in device["jobs"] if id in started):
            gpus[user] += 1 / len(device["jobs"])
            if device["power_w"] is not None:
                powers_w[user] += device["power_w"] / len(device["jobs"])
    for metric, values in (
        (_gauge("user_gpus", "GPUs that the user's jobs hold. A shared one is split."), gpus),
        (_gauge("user_power_watts", "What the GPUs that the user's jobs hold draw."), powers_w),
    ):
        for user, value in values.items():
            metric.add(value, user=user)
        yield metric
    progress = _gauge("job_progress_ratio", "How far a running job is, from 0 to 1.")
    for job in started.values():
        # Prometheus keeps the label `job` for itself.
        progress.add(job["progress"], job_id=job["id"], name=job["name"], user=job["user"])
    yield progress

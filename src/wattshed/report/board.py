"""The queue at a glance, as `top` and `web` show it."""

import re
import time
from collections.abc import Iterable
from itertools import groupby
from math import inf

from msgspec import Struct

from wattshed.model.answers import Ask
from wattshed.model.deadlines import from_iso, to_iso
from wattshed.model.measurements.energy import known_sum
from wattshed.model.views import DeviceView, JobView, RiskView

MOST_WAITING = 200
WAITING = ("queued", "held")
STARTED = ("running", "paused", "suspended", "unreachable")


class Board(Struct, frozen=True):
    """The keys of `top --json`. `jobs` lacks the back of a long queue, which the counts include."""

    at: str
    power_w: float | None
    limit_w: float | None
    jobs_running: int
    jobs_suspended: int
    jobs_waiting: int
    at_risk: list[RiskView]
    devices: list[DeviceView]
    jobs: list[JobView]

    @property
    def unlisted(self) -> int:
        return max(self.jobs_waiting - sum(job["state"] in WAITING for job in self.jobs), 0)


def read_board(ask: Ask) -> Board:
    status, devices = ask("status", of_head=True), ask("devices")
    jobs = sorted(ask("list", most_waiting=MOST_WAITING), key=_rank)
    # What an unreachable node last said is not what it draws now.
    for device in (each for each in devices if each["state"] == "unreachable"):
        device["power_w"] = device["memory_used_bytes"] = device["utilization"] = None
    devices = sorted(devices, key=lambda device: _natural(device["node"]))
    # The daemon counts every job that has processes as running.
    suspended = sum(job["state"] == "suspended" for job in jobs)
    counts = max(status["jobs_running"] - suspended, 0), suspended, status["jobs_waiting"] or 0
    return Board(to_iso(time.time()), *power_of(devices), *counts, ask("risks"), devices, jobs)


def power_of(devices: Iterable[DeviceView]) -> tuple[float | None, float | None]:
    """The watts of the devices that have a reading, and the sum of the same devices' limits."""
    read = [device for device in devices if device["power_w"] is not None]
    # The slices of a board, such as gpu0.1 and gpu0.2, each have the board's limit.
    boards = {(each["node"], each["label"].partition(".")[0]): each for each in read}
    limits_w = [device["limit_w"] for device in boards.values()]
    limit_w = None if None in limits_w else known_sum(limits_w)
    return known_sum(device["power_w"] for device in read), limit_w


def by_node(devices: Iterable[DeviceView]) -> dict[str, list[DeviceView]]:
    return {node: list(own) for node, own in groupby(devices, key=lambda device: device["node"])}


def waste_of(job: JobView) -> str | None:
    """Whether it is flagged as "idle" or "hung"."""
    return next((w["kind"] for w in job["warnings"] if w["kind"] in ("idle", "hung")), None)


def _rank(job: JobView) -> tuple[int, bool, float, int]:
    """Running, suspended, waiting in the plan's order, then ended. Late ones lead their kind."""
    is_late = job["late_s"] is not None
    if job["ended_at"]:
        return 3, False, -from_iso(job["ended_at"]), job["id"]
    if job["state"] in WAITING:
        start = job["expected_start"]
        return 2, not is_late, from_iso(start) if start else inf, job["id"]
    return int(job["state"] == "suspended"), not is_late, 0.0, job["id"]


def _natural(name: str) -> tuple[list[str | int], str]:
    """Puts "gpu2" before "gpu10"."""
    parts = re.split("([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name

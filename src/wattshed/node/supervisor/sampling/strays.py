"""A job that works on a GPU that it was not given, and those that come onto its own.

A card's joules are divided equally between whoever was given it, and each job that strays there.
Both sides work that out from the same readings and claims, so it needs no daemon. What an
outsider beside a job draws cannot be told, so the job is charged it, and its figure is an estimate.
"""

from collections import deque
from collections.abc import Collection
from socket import socket

from msgspec.structs import replace

from wattshed.hardware.claims import Claims, announce, named
from wattshed.host.processes import read_process
from wattshed.metering.tally import TOLERANCE
from wattshed.model.machines.device import STRAY_ADVICE, Claimant
from wattshed.model.measurements.energy import Energy, weakest
from wattshed.model.measurements.readings import GpuReading, Reading

# Others are kept off for this long after it has left, since a script's next step often returns.
LINGER_S = 60.0


class Strays:
    """`notes` and `intrusion` may be read from any thread. The rest is for the observer's alone."""

    def __init__(self, own: Claimant, given: Collection[str], ignored: Collection[str]) -> None:
        # Every GPU that it has strayed onto, and those that it is on now.
        self.visited: tuple[str, ...] = ()
        self.visiting: list[GpuReading] = []
        # Lines for its log, and why it must be stopped.
        self.notes: deque[str] = deque()
        self.intrusion: str | None = None
        self._own, self._given, self._ignored = own, given, ignored
        self._claims: dict[str, tuple[socket, float]] = {}
        # By GPU, at the last reading: its total, and this job's part where it had no whole one.
        self._totals_j: dict[str, float | None] = {}
        self._parts: dict[str, float] = {}
        self._elsewhere_j = self._visitors_j = self._beside_outsiders_j = 0.0

    def add(self, reading: Reading, own_pids: Collection[int]) -> None:
        """List `own_pids` after the reading is taken."""
        parts, claims, self.visiting, with_outsiders = {}, None, [], set()
        for gpu in reading.gpus:
            pids = {each.pid for each in gpu.workers(self._ignored) if each.name}
            others = {pid for pid in pids if pid not in own_pids}
            is_given = gpu.id in self._given
            if others if is_given else pids - others:
                claims = claims or Claims()
                parts[gpu.id] = 1 / self._parties(gpu, others, claims)
                if not is_given:
                    self._visit(gpu, claims, reading.uptime_s)
                # With none of its own there, they may be its container's or its MPS server's.
                elif pids - others and None in _claimants(others, claims):
                    with_outsiders.add(gpu.id)
        self._charge(reading.gpus, parts, with_outsiders)
        self.release(seen_before_s=reading.uptime_s - LINGER_S)

    def without_visitors(self, given: Energy) -> Energy:
        """From the total of the cards that it was given."""
        if given.gpu_j is None:
            return given
        if self._beside_outsiders_j > given.gpu_j * TOLERANCE:
            given = replace(given, gpu_source="estimated")
        return _corrected(given, -self._visitors_j)

    def with_visits(self, own: Energy) -> Energy:
        is_unknown = self._given and own.gpu_j is None
        return own if is_unknown else _corrected(own, self._elsewhere_j)

    def release(self, seen_before_s: float = float("inf")) -> None:
        for gpu, (token, seen_s) in list(self._claims.items()):
            if seen_s < seen_before_s:
                token.close()
                del self._claims[gpu]

    def _parties(self, gpu: GpuReading, others: Collection[int], claims: Claims) -> int:
        """Its holders count as one, as do outsiders on a card that nobody holds."""
        holders = set(claims.holders(gpu.id))
        present = _claimants(others, claims)
        strays = (present | {self._own}) - holders - {None}
        return len(strays) + bool(holders or None in present)

    def _visit(self, gpu: GpuReading, claims: Claims, now_s: float) -> None:
        held = self._claims.get(gpu.id)
        token = held[0] if held else announce(self._own, gpu.id, is_stray=True)
        self._claims[gpu.id] = token, now_s
        self.visiting.append(gpu)
        if gpu.id not in self.visited:
            self.visited += (gpu.id,)
            self.notes.append(f"this job was not given gpu{gpu.index}, and uses it. {STRAY_ADVICE}")
        if victims := [each for each in claims.holders(gpu.id) if each.uid != self._own.uid]:
            whose = named(victims[0], self._own.queue)
            self.intrusion = f"stopped for working on gpu{gpu.index}, which was given to {whose}"

    def _charge(
        self, gpus: Collection[GpuReading], parts: dict[str, float], with_outsiders: set[str]
    ) -> None:
        """The time between two readings is divided if either of them found the card so."""
        for gpu in gpus:
            before_j, self._totals_j[gpu.id] = self._totals_j.get(gpu.id), gpu.energy_j
            found = [each[gpu.id] for each in (self._parts, parts) if gpu.id in each]
            if found and before_j is not None and gpu.energy_j is not None:
                used_j = max(gpu.energy_j - before_j, 0.0)
                if gpu.id in self._given:
                    self._visitors_j += used_j * (1 - min(found))
                    self._beside_outsiders_j += used_j * (gpu.id in with_outsiders)
                else:
                    self._elsewhere_j += used_j * min(found)
        self._parts = parts


def _claimants(pids: Collection[int], claims: Claims) -> set[Claimant | None]:
    """None stands for an outsider."""
    return {claims.behind(pid) for pid in pids if read_process(pid)}


def _corrected(energy: Energy, by_j: float) -> Energy:
    if not by_j:
        return energy
    source = weakest((energy.gpu_source, "apportioned"))
    return replace(energy, gpu_j=(energy.gpu_j or 0.0) + by_j, gpu_source=source)

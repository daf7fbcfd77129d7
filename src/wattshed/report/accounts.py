"""Who used how many joules: the queue's past as charges, added up into the rows of a statement."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import astuple, replace

from wattshed.config.settings import Cost
from wattshed.model.machines.device import CPU_TYPE
from wattshed.model.measurements.energy import Energy, known_sum, weakest
from wattshed.model.measurements.history import CardSpan, History
from wattshed.model.measurements.ledger import Entry

Kind = Literal["job", "idle", "outsiders"]
By = Literal["job", "group", "user", "node"]

J_PER_KWH = 3.6e6
_NAMES = {"idle": "idle cards", "outsiders": "outsiders"}


class Extras(Struct, frozen=True):
    """What a row has besides its time and energy. The fields are keys of `report --json`."""

    # Estimates: the GPU time that sharing gained, what power control saved, and what it would have
    # where it was off.
    gained_s: float | None = None
    saved_j: float | None = None
    could_save_j: float | None = None
    # The part of jobs' GPU time and energy in which no kernel ran on the card.
    idle_gpu_s: float | None = None
    idle_j: float | None = None


class Charge(Struct, frozen=True):
    """One stay's use, or a card's while no job of ours held it. A simulated job has no `id`."""

    kind: Kind
    node: str
    gpu_s: float
    energy: Energy
    id: int | None = None
    name: str | None = None
    user: str | None = None
    group: str | None = None
    shared_with: tuple[int, ...] = ()
    extras: Extras = Extras()


class Row(Struct, frozen=True):
    """The sum of some charges. `id`, `user`, `group` and `node` are set where all share one."""

    kind: Kind | Literal["total"]
    name: str
    id: int | None
    user: str | None
    group: str | None
    node: str | None
    jobs: int
    gpu_s: float
    energy: Energy
    # The jobs that its jobs shared a GPU with.
    shared_with: tuple[int, ...]
    extras: Extras


class Statement(Struct, frozen=True):
    """Jobs come first, the most energy at the top, and then idle cards and outsiders."""

    by: By
    rows: list[Row]
    total: Row
    cost: Cost
    simulated: bool
    # Jobs that held a GPU whose energy is unknown. Every sum lacks theirs.
    unmetered: int
    # Whether the idle draw is known, for each node or simulated device.
    idle_known: tuple[bool, ...]

    def price(self, energy_j: float | None) -> float | None:
        return at_rate(energy_j, self.cost.per_kwh)

    def co2_kg(self, energy_j: float | None) -> float | None:
        return at_rate(energy_j, self.cost.co2_kg_per_kwh)

    def sources(self, energy: Energy) -> dict[str, str | None]:
        if self.simulated:
            return {"gpu": None if energy.gpu_j is None else "simulated", "cpu": None}
        return {"gpu": energy.gpu_source, "cpu": energy.cpu_source}


class DeviceUse(NamedTuple):
    devices: Sequence[str]
    start_s: float
    end_s: float


def statement_of(
    charges: Sequence[Charge], by: By, cost: Cost, *, simulated: bool = False
) -> Statement:
    grouped: dict[tuple[Kind, str, object], list[Charge]] = {}
    for charge in charges:
        # Two jobs may have one name, and so may two users' groups.
        apart = {"job": charge.id, "group": charge.group and charge.user}.get(by)
        key = charge.kind, _name_of(charge, by), apart
        grouped.setdefault(key, []).append(charge)
    rows = [_row(kind, name, members) for (kind, name, _), members in grouped.items()]
    ranks = {kind: rank for rank, kind in enumerate(get_args(Kind))}
    rows.sort(key=lambda row: (ranks[row.kind], -(row.energy.total_j or 0.0), -row.gpu_s))
    unmetered = {
        (each.id, each.name)
        for each in charges
        if each.kind == "job" and each.gpu_s and each.energy.gpu_j is None
    }
    idle_known = tuple(each.energy.gpu_j is not None for each in charges if each.kind == "idle")
    total = _row("total", "total", charges)
    return Statement(by, rows, total, cost, simulated, len(unmetered), idle_known)


def _name_of(charge: Charge, by: By) -> str:
    if charge.kind != "job":
        return f"{charge.node}: {_NAMES[charge.kind]}" if by == "node" else _NAMES[charge.kind]
    name: str | None = getattr(charge, "name" if by == "job" else by)
    return name or f"(no {by})"


def _row(kind: Kind | Literal["total"], name: str, charges: Sequence[Charge]) -> Row:
    id, user, group, node = (
        values.pop() if len(values := {getattr(each, field) for each in charges}) == 1 else None
        for field in ("id", "user", "group", "node")
    )
    jobs = len({(each.id, each.name) for each in charges if each.kind == "job"})
    energy = sum((each.energy for each in charges), Energy())
    gpu_s = sum(each.gpu_s for each in charges)
    partners = tuple(sorted({partner for each in charges for partner in each.shared_with}))
    return Row(kind, name, id, user, group, node, jobs, gpu_s, energy, partners, extras_of(charges))


def extras_of(parts: Sequence[Charge | Row]) -> Extras:
    return Extras(*map(known_sum, zip(*(astuple(each.extras) for each in parts), strict=True)))


def at_rate(energy_j: float | None, per_kwh: float | None) -> float | None:
    return None if energy_j is None or per_kwh is None else energy_j / J_PER_KWH * per_kwh


def charges_of(history: History) -> list[Charge]:
    uses = [_use_inside(entry, history) for entry in history.entries]
    jobs = zip(history.entries, uses, device_seconds(uses), strict=True)
    charges = (
        _job_charge(part, use, gpu_s, history)
        for entry, use, gpu_s in jobs
        for part in _by_node(entry)
    )
    return [*charges, *_card_charges(history)]


def _by_node(entry: Entry) -> list[Entry]:
    parts = entry.energy_by_node.items()
    return [replace(entry, node=node, energy=energy) for node, energy in parts] or [entry]


def end_of(entry: Entry, history: History) -> float:
    return history.now_s if entry.ended_at_s is None else entry.ended_at_s


def _use_inside(entry: Entry, history: History) -> DeviceUse:
    """Its GPUs, and its time inside the period."""
    typed = zip(entry.devices, entry.device_types, strict=True)
    gpus = [device for device, type_name in typed if type_name != CPU_TYPE]
    end_s = min(end_of(entry, history), history.end_s)
    return DeviceUse(gpus, max(entry.started_at_s, history.start_s), end_s)


def _job_charge(entry: Entry, use: DeviceUse, gpu_s: float, history: History) -> Charge:
    """A stay that crosses an end of the period is charged by its time inside.

    Of one that spanned nodes, `entry` has one node's energy, and the rest is divided evenly.
    """
    nodes = len(entry.energy_by_node) or 1
    inside_s = max(use.end_s - use.start_s, 0.0)
    whole_s = end_of(entry, history) - entry.started_at_s
    energy, share = entry.energy, 1.0
    if inside_s < whole_s:
        share = inside_s / whole_s
        energy = Energy(
            _part(energy.gpu_j, share),
            energy.gpu_source and weakest((energy.gpu_source, "apportioned")),
            _part(energy.cpu_j, share),
            energy.cpu_source and weakest((energy.cpu_source, "apportioned")),
        )
    # Each of two jobs on a card sees all of its idleness, so that is split as its time is.
    held = gpu_s / (whole_s * len(use.devices) * nodes) if gpu_s else 0.0
    extras = Extras(
        _part(entry.gained_s, share),
        *(_part(each, share / nodes) for each in (entry.saved_j, entry.could_save_j)),
        *(_part(each, held) for each in (entry.idle_gpu_s, entry.idle_j)),
    )
    who = entry.job, entry.name, entry.user, entry.group
    return Charge("job", entry.node, gpu_s / nodes, energy, *who, entry.shared_with, extras)


def _part(whole: float | None, share: float) -> float | None:
    return whole and whole * share


def _card_charges(history: History) -> Iterable[Charge]:
    nodes = {device.node for device in history.devices if device.is_gpu}
    by_node: dict[str, list[CardSpan]] = {node: [] for node in nodes}
    for span in history.spans:
        by_node.setdefault(span.node, []).append(span)
    for node, spans in sorted(by_node.items()):
        idle = Energy(sum(span.idle_j for span in spans), "apportioned")
        outside = Energy(sum(span.outsider_j for span in spans), "apportioned")
        idle_s, outsider_s = sum(s.idle_s for s in spans), sum(s.outsider_s for s in spans)
        yield Charge("idle", node, idle_s, idle if spans else Energy())
        yield Charge("outsiders", node, outsider_s, outside if spans else Energy())


def device_seconds(uses: Sequence[DeviceUse]) -> list[float]:
    """For each use. Time on a shared device is split evenly, so that none is counted twice."""
    seconds = [0.0] * len(uses)
    for holders, length_s in holdings(uses):
        for index in holders:
            seconds[index] += length_s / len(holders)
    return seconds


def holdings(uses: Sequence[DeviceUse]) -> Iterable[tuple[frozenset[int], float]]:
    """Each while in which a device's holders stay the same: their indices, and its seconds."""
    changes: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for index, (devices, start_s, end_s) in enumerate(uses):
        for device in devices if end_s > start_s else ():
            changes[device] += (start_s, index), (end_s, index)
    for own in changes.values():
        holders: frozenset[int] = frozenset()
        since_s = 0.0
        for at_s, index in sorted(own):
            if holders and at_s > since_s:
                yield holders, at_s - since_s
            holders, since_s = holders ^ {index}, at_s

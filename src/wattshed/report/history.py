"""From the queue's past to charges."""

from collections.abc import Iterable

from msgspec.structs import replace

from wattshed.model.device import CPU_TYPE
from wattshed.model.energy import Energy, Source, weakest
from wattshed.model.history import CardSpan, History
from wattshed.model.ledger import Entry
from wattshed.report.accounts import Charge
from wattshed.report.overlap import Stay, device_seconds


def charges_of(history: History) -> list[Charge]:
    stays = [_stay_inside(entry, history) for entry in history.entries]
    jobs = zip(history.entries, stays, device_seconds(stays), strict=True)
    charges = (
        _job_charge(part, stay, gpu_s / (len(entry.energy_by_node) or 1), history)
        for entry, stay, gpu_s in jobs
        for part in _by_node(entry)
    )
    return [*charges, *_card_charges(history)]


def _by_node(entry: Entry) -> list[Entry]:
    parts = entry.energy_by_node.items()
    return [replace(entry, node=node, energy=energy) for node, energy in parts] or [entry]


def end_of(entry: Entry, history: History) -> float:
    return history.now_s if entry.ended_at_s is None else entry.ended_at_s


def _stay_inside(entry: Entry, history: History) -> Stay:
    """Its GPUs, and its time inside the period."""
    typed = zip(entry.devices, entry.device_types, strict=True)
    gpus = [device for device, type_name in typed if type_name != CPU_TYPE]
    end_s = min(end_of(entry, history), history.end_s)
    return Stay(gpus, max(entry.started_at_s, history.start_s), end_s)


def _job_charge(entry: Entry, stay: Stay, gpu_s: float, history: History) -> Charge:
    """An attempt that crosses an end of the period is charged by its time inside."""
    inside_s = max(stay.end_s - stay.start_s, 0.0)
    whole_s = end_of(entry, history) - entry.started_at_s
    energy, gained_s = entry.energy, entry.gained_s
    if inside_s < whole_s:
        share = inside_s / whole_s
        energy = Energy(
            *_part(energy.gpu_j, energy.gpu_source, share),
            *_part(energy.cpu_j, energy.cpu_source, share),
        )
        gained_s = gained_s and gained_s * share
    who = entry.job, entry.name, entry.user, entry.group
    return Charge("job", entry.node, gpu_s, energy, *who, entry.shared_with, gained_s)


def _part(
    energy_j: float | None, source: Source | None, share: float
) -> tuple[float | None, Source | None]:
    return (
        (None, None) if energy_j is None else (energy_j * share, weakest((source, "apportioned")))
    )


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

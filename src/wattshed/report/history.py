"""From the queue's past to charges."""

from collections.abc import Iterable

from wattshed.model.device import CPU_TYPE
from wattshed.model.energy import Energy, Source, weakest
from wattshed.model.history import History
from wattshed.model.ledger import Entry
from wattshed.report.accounts import Charge


def charges_of(history: History) -> list[Charge]:
    return [*(_job_charge(entry, history) for entry in history.entries), *_card_charges(history)]


def end_of(entry: Entry, history: History) -> float:
    return history.now_s if entry.ended_at_s is None else entry.ended_at_s


def _job_charge(entry: Entry, history: History) -> Charge:
    """An attempt that crosses an end of the period is charged by its time inside."""
    start_s, end_s = entry.started_at_s, end_of(entry, history)
    inside_s = max(min(end_s, history.end_s) - max(start_s, history.start_s), 0.0)
    energy = entry.energy
    if inside_s < end_s - start_s:
        share = inside_s / (end_s - start_s)
        energy = Energy(
            *_part(energy.gpu_j, energy.gpu_source, share),
            *_part(energy.cpu_j, energy.cpu_source, share),
        )
    gpu_s = inside_s * sum(name != CPU_TYPE for name in entry.device_types)
    return Charge("job", entry.node, gpu_s, energy, entry.job, entry.name, entry.user, entry.group)


def _part(
    energy_j: float | None, source: Source | None, share: float
) -> tuple[float | None, Source | None]:
    return (
        (None, None) if energy_j is None else (energy_j * share, weakest((source, "apportioned")))
    )


def _card_charges(history: History) -> Iterable[Charge]:
    nodes = {device.node for device in history.devices if device.is_gpu}
    for node in sorted(nodes | {span.node for span in history.spans}):
        spans = [span for span in history.spans if span.node == node]
        idle = Energy(sum(span.idle_j for span in spans), "apportioned")
        outside = Energy(sum(span.outsider_j for span in spans), "apportioned")
        idle_s, outsider_s = sum(s.idle_s for s in spans), sum(s.outsider_s for s in spans)
        yield Charge("idle", node, idle_s, idle if spans else Energy())
        yield Charge("outsiders", node, outsider_s, outside if spans else Energy())

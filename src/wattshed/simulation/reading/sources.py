"""Choosing the reader, and taking its trace to a workload."""

from wattshed.config.text_files import read_text
from wattshed.model.errors import located
from wattshed.model.workload import Workload
from wattshed.simulation.reading.checks import check_fit, check_parts
from wattshed.simulation.reading.cluster import parse_cluster
from wattshed.simulation.reading.document import read_document
from wattshed.simulation.reading.equipment import equip, remarks_on_gaps

_MAX_BYTES = 256 << 20


def read_workload(
    source: str,
    cluster: str | None = None,
    *,
    since_s: float | None = None,
    until_s: float | None = None,
) -> tuple[Workload, list[str]]:
    """The workload at `source`, all checked, and sentences that say what was assumed."""
    order = parse_cluster(cluster)
    text = read_text(source, _MAX_BYTES)
    with located(source):
        trace = read_document(text)
        check_parts(trace)
        equip(trace, order)
        check_fit(trace)
    return trace.workload(), [*trace.assumptions, *remarks_on_gaps(trace)]

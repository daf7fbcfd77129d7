"""Choosing the reader, and taking its trace to a workload."""

import re

from msgspec.structs import replace

from wattshed.config.formats.sheet import find_sheet, lines_of
from wattshed.config.formats.text_files import read_bytes, table_text, utf8_text
from wattshed.host.commands import uncollected
from wattshed.model.errors import BadInputError, located
from wattshed.model.workload import Workload
from wattshed.simulation.workloads import sacct, table
from wattshed.simulation.workloads.checks import check_fit, check_parts, remarks_on_gaps
from wattshed.simulation.workloads.cluster import ClusterOption, apply_cluster, parse_cluster
from wattshed.simulation.workloads.document import read_document
from wattshed.simulation.workloads.history import read_history
from wattshed.simulation.workloads.recorded import Period, fill_in
from wattshed.simulation.workloads.trace import MAX_JOBS, Trace

HISTORY = "history"
_MAX_BYTES = 256 << 20
# A job has a row for each of its steps too.
_MAX_LINES = 4 * MAX_JOBS
_MARK = '"wattshed-workload/'
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


def read_workload(
    source: str,
    cluster: str | None = None,
    *,
    since_s: float | None = None,
    until_s: float | None = None,
) -> tuple[Workload, list[str]]:
    """The workload in a file, or in "history", all checked, and sentences on what was assumed.

    `since_s` and `until_s` choose recorded jobs by when they were submitted.
    """
    option, period = parse_cluster(cluster), Period(since_s, until_s)
    if source.lower().endswith(_WORKBOOKS):
        raise BadInputError(f"{source} is a workbook. Save its sheet as CSV.")
    raw = None if source == HISTORY else read_bytes(source, _MAX_BYTES)
    with located(source), uncollected():
        trace = read_history(period) if raw is None else _read_file(raw, option, period)
        if period != Period() and not trace.recorded:
            raise BadInputError("--since and --until apply only to history and to sacct exports.")
        check_parts(trace)
        apply_cluster(trace, option)
        if trace.recorded:
            fill_in(trace)
        check_fit(trace)
    return trace.workload(), [*trace.assumptions, *remarks_on_gaps(trace)]


def without_added(workload: Workload, cluster: str | None) -> Workload | None:
    """The workload before `--cluster +...` added to it. Refused if a job then fits nowhere."""
    option = parse_cluster(cluster)
    added = sum(size for size, _ in option.nodes) if option.keeps_devices else 0
    if not 0 < added < len(workload.devices):
        return None
    devices, jobs = workload.devices[:-added], list(workload.jobs)
    places = ["without the added GPUs"] * len(jobs)
    check_fit(Trace(jobs, places, workload.profiles, devices=list(devices)))
    return replace(workload, devices=devices)


def _read_file(raw: bytes, option: ClusterOption, period: Period) -> Trace:
    """The contents say what a file is, since exports carry any suffix."""
    text = table_text(raw)
    if not text.strip():
        raise BadInputError("it is empty.")
    if _MARK not in text:
        sacct.refuse_json_and_yaml(text)
    # A bracket alone proves nothing: a title or a shell's prompt may start with one.
    if re.match(r'\s*[\[{]\s*["\[{]', text) or _MARK in text[:1000]:
        return read_document(utf8_text(raw))
    if text.count("\n") > _MAX_LINES:
        raise BadInputError(f"it has more rows than the limit of {_MAX_LINES:,}.")
    lines = lines_of(text)
    if export := find_sheet(lines, sacct.is_header) or sacct.headless_sheet(lines):
        return sacct.read_sacct(export, option, period)
    typed = find_sheet(lines, table.is_header, MAX_JOBS)
    is_timed = typed and table.has_run_times(typed.header.cells, option.types)
    if not is_timed and (export := find_sheet(lines, sacct.is_partial_header)):
        return sacct.read_sacct(export, option, period)
    if typed:
        return table.read_table(typed, option)
    if text.lstrip().startswith(("{", "[")):
        return read_document(utf8_text(raw))
    raise BadInputError(
        "it is not a JSON workload or an sacct export, and no row is the header of a table, "
        'which has a "name" column and one for each GPU type: name,arrival,deadline,A100,V100.'
    )

"""The lines that `top` makes of a board, in tables that drop their least useful columns to fit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.text import Text

from wattshed.model.deadlines import from_iso
from wattshed.model.machines.device import CPU_TYPE
from wattshed.model.machines.type_names import short_type
from wattshed.model.text import counted, printable, shorten_middle
from wattshed.model.units import format_duration, format_power, format_share
from wattshed.model.views import DeviceView, JobView, RiskView
from wattshed.report.board import STARTED, Board, by_node, power_of, waste_of
from wattshed.report.jobs.phrases import (
    format_labels,
    format_progress,
    format_state,
    format_when,
    job_note,
    marked_energy,
)

Cell = str | Text


class Column(NamedTuple):
    """The highest `drop_order` goes first, and 0 never. One with a `least` width may be cut."""

    heading: str
    drop_order: int = 0
    least: int | None = None
    most: int = 40
    right: bool = False


_STYLES = {
    **dict.fromkeys(("running", "busy"), "cyan"),
    **dict.fromkeys(("queued", "cancelled", "free"), "dim"),
    **dict.fromkeys(("held", "paused", "reserved", "drained", "outsider"), "yellow"),
    **dict.fromkeys(("failed", "lost", "unreachable", "quarantined"), "red"),
    **dict.fromkeys(("suspended", "idle", "hung"), "magenta"),
    "done": "green",
}
_MARKS = {
    "busy": "█",
    "free": "·",
    "reserved": "r",
    "drained": "d",
    "outsider": "o",
    "unreachable": "?",
}
_MOST_MARKS = 16
_BAR_WIDTH = 8
_DEVICE_COLUMNS = (
    Column("NODE", least=6, most=20),
    Column("DEVICE"),
    Column("TYPE", drop_order=2, least=9, most=24),
    Column("", drop_order=1),
    Column("WATTS", right=True),
    Column("UTIL", right=True),
    Column("MEMORY", drop_order=3, right=True),
    Column("JOBS", least=16, most=200),
)
_NODE_COLUMNS = (
    Column("NODE", least=8, most=20),
    Column("DEVICES", drop_order=1),
    Column("TYPE", drop_order=3, least=9, most=24),
    Column("", drop_order=2),
    Column("WATTS", right=True),
    Column("STATE", least=16, most=200),
)
_JOB_COLUMNS = (
    Column("ID", right=True),
    Column("NAME", least=18, most=32),
    Column("USER", drop_order=3, least=6, most=12),
    Column("STATE"),
    Column("WHERE", drop_order=6, least=10, most=24),
    Column("UTIL", drop_order=5, right=True),
    Column("", drop_order=4),
    Column("DONE", right=True),
    Column("TIME", drop_order=8, right=True),
    Column("ENDS", drop_order=2),
    Column("DEADLINE", drop_order=1),
    Column("ENERGY", drop_order=5, right=True),
    Column("NOTE", drop_order=7, least=16, most=200),
)
_GAP = 2


def totals(board: Board) -> Text:
    gpus = [device for device in board.devices if device["type"] != CPU_TYPE]
    devices = gpus or board.devices
    busy = sum(device["state"] == "busy" for device in devices)
    parts = [f"{busy:,} of {counted(len(devices), 'GPU' if gpus else 'CPU slot')} busy"]
    if board.power_w is not None:
        limit = f" of {format_power(board.limit_w)}" if board.limit_w else ""
        parts.append(format_power(board.power_w) + limit)
    parts += [f"{board.jobs_running:,} running", f"{board.jobs_waiting:,} waiting"]
    parts += [f"{board.jobs_suspended:,} suspended"] * bool(board.jobs_suspended)
    return styled("   ".join(parts))


def alarms(board: Board) -> list[Text]:
    """A line each for nodes that cannot be reached, deadlines at risk, and idle or hung jobs."""
    lines = []
    if gone := by_node(each for each in board.devices if each["state"] == "unreachable"):
        lines.append(styled(f"{counted(len(gone), 'node')} unreachable: {', '.join(gone)}", "red"))
    if risks := board.at_risk:
        named = ", ".join(f"{risk['id']} {risk['name']} ({_lateness(risk)})" for risk in risks[:10])
        lines.append(styled(f"{counted(len(risks), 'deadline')} at risk: {named}", "yellow"))
    if wasteful := [job for job in board.jobs if waste_of(job)]:
        named = ", ".join(f"{job['id']} {job['name']} ({job['user']})" for job in wasteful[:10])
        lines.append(styled(f"{counted(len(wasteful), 'job')} idle or hung: {named}", "magenta"))
    return lines


def device_table(devices: Sequence[DeviceView], jobs: Sequence[JobView], width: int) -> list[Text]:
    names = {job["id"]: job["name"] for job in jobs}
    rows: list[list[Cell]] = [
        [
            device["node"],
            device["label"],
            short_type(device["type"]),
            *_watts(device["power_w"], device["limit_w"]),
            _share(device["utilization"]),
            _memory(device),
            _holders(device, names),
        ]
        for device in devices
    ]
    return _fit(_DEVICE_COLUMNS, rows, width)


def node_table(nodes: Mapping[str, Sequence[DeviceView]], width: int) -> list[Text]:
    rows: list[list[Cell]] = [
        [
            node,
            Text().join(map(_mark, own[:_MOST_MARKS])) + "+" * (len(own) > _MOST_MARKS),
            ", ".join(dict.fromkeys(short_type(device["type"]) for device in own)),
            *_watts(*power_of(own)),
            Text(", ").join(
                styled(f"{count} {state}", _STYLES.get(state, ""))
                for state, count in Counter(device["state"] for device in own).most_common()
            ),
        ]
        for node, own in nodes.items()
    ]
    return _fit(_NODE_COLUMNS, rows, width)


def job_table(board: Board, jobs: Sequence[JobView], width: int) -> list[Text]:
    now_s = from_iso(board.at)
    many_users = len({job["user"] for job in board.jobs}) > 1
    rows: list[list[Cell]] = [
        [
            str(job["id"]),
            job["name"],
            job["user"] if many_users else "",
            styled(state := waste_of(job) or job["state"], _STYLES.get(state, "")),
            format_labels(job),
            _share(job["gpu_utilization"]),
            _bar(job["progress"] if job["state"] in STARTED else None, "green"),
            format_progress(job, ""),
            format_duration(job["seconds"]) if job["seconds"] else "",
            format_when(job["ended_at"] or job["eta"], now_s, ""),
            _deadline(job, now_s),
            "" if job["energy_j"] is None else marked_energy(job),
            styled(job_note(job), "dim"),
        ]
        for job in jobs
    ]
    return _fit(_JOB_COLUMNS, rows, width)


def _deadline(job: JobView, now_s: float) -> Text:
    due = format_when(job["deadline"], now_s, "")
    if job["deadline_met"] is False:
        return styled("missed", "red")
    if job["late_s"]:
        return styled(f"{due} !", "bold yellow")
    return styled("met", "green") if job["deadline_met"] else styled(due)


def _lateness(risk: RiskView) -> str:
    return "missed" if risk["missed"] else f"~{format_duration(risk['late_s'])} late"


def _watts(power_w: float | None, limit_w: float | None) -> tuple[Text, str]:
    if power_w is None:
        return Text(), ""
    if not limit_w:
        return Text(), f"{power_w:.0f}"
    return _bar(power_w / limit_w, "cyan"), f"{power_w:.0f}/{limit_w:.0f}"


def _bar(share: float | None, style: str) -> Text:
    if share is None:
        return Text()
    filled = round(min(max(share, 0.0), 1.0) * _BAR_WIDTH)
    return Text.assemble(("━" * filled, style), ("─" * (_BAR_WIDTH - filled), "dim"))


def _share(share: float | None) -> str:
    return "" if share is None else format_share(share)


def _memory(device: DeviceView) -> str:
    used, whole = device["memory_used_bytes"], device["memory_bytes"]
    return "" if used is None or not whole else f"{used / 2**30:.0f}/{whole / 2**30:.0f}G"


def _holders(device: DeviceView, names: Mapping[int, str]) -> Text:
    state = device["state"]
    parts = [styled(f"{id} {names.get(id, '')}".rstrip()) for id in device["jobs"]]
    if state != "busy" or device["reason"]:
        parts.insert(0, styled(format_state(device), _STYLES.get(state, "")))
    return Text(", ").join(parts)


def _mark(device: DeviceView) -> Text:
    return Text(_MARKS.get(device["state"], "!"), _STYLES.get(device["state"], ""))


def styled(text: str, style: str = "") -> Text:
    """Users' text, which can neither move the cursor nor pass for markup."""
    return Text(printable(text), style, no_wrap=True, end="")


def _fit(columns: Sequence[Column], rows: Sequence[Sequence[Cell]], width: int) -> list[Text]:
    """The heading and one line for each row. A column with nothing in it is left out."""
    cells = [[cell if isinstance(cell, Text) else styled(cell) for cell in row] for row in rows]
    widths = _widths(columns, cells, width)
    headings = [styled(column.heading, "bold") for column in columns]
    return [
        Text(" " * _GAP).join(
            _padded(row[place], room, columns[place]) for place, room in widths.items()
        )
        for row in (headings, *cells)
    ]


def _widths(columns: Sequence[Column], rows: list[list[Text]], width: int) -> dict[int, int]:
    wanted = {
        place: max(min(longest, column.most), len(column.heading))
        for place, column in enumerate(columns)
        if (longest := max((row[place].cell_len for row in rows), default=0))
    }
    widths = {place: min(room, columns[place].least or room) for place, room in wanted.items()}

    def left_over() -> int:
        return width - sum(widths.values()) - _GAP * (len(widths) - 1)

    for place in sorted(widths, key=lambda place: -columns[place].drop_order):
        if left_over() < 0 and columns[place].drop_order:
            del widths[place]
    for place in sorted(widths, key=lambda place: columns[place].drop_order):
        widths[place] = min(wanted[place], widths[place] + max(left_over(), 0))
    return widths


def _padded(cell: Text, width: int, column: Column) -> Text:
    cell = cell.copy()
    if column.heading == "NAME":
        cell.plain = shorten_middle(cell.plain, width)
    cell.truncate(width, overflow="ellipsis")
    padding = " " * (width - cell.cell_len)
    return Text.assemble(padding, cell) if column.right else Text.assemble(cell, padding)

"""The lines that `top` makes of a board: its totals, and tables of devices, nodes and jobs."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rich.text import Text

from wattshed.model.deadlines import from_iso
from wattshed.model.device import CPU_TYPE
from wattshed.model.text import counted
from wattshed.model.type_names import short_type
from wattshed.model.units import format_duration, format_power
from wattshed.report.board import STARTED, Board, Risk, View, by_node, job_note, job_place, power_of
from wattshed.report.jobs import format_progress, format_when, marked_energy
from wattshed.report.top.columns import Cell, Column, fit, styled

_STYLES = {
    **dict.fromkeys(("running", "busy"), "cyan"),
    **dict.fromkeys(("queued", "cancelled", "free"), "dim"),
    **dict.fromkeys(("held", "paused", "drained", "outsider"), "yellow"),
    **dict.fromkeys(("failed", "lost", "unreachable", "quarantined"), "red"),
    "done": "green",
}
_MARKS = {"busy": "█", "free": "·", "drained": "d", "outsider": "o", "unreachable": "?"}
_MOST_MARKS = 16
_BAR_WIDTH = 8
_DEVICE_COLUMNS = (
    Column("NODE", least=6, most=20),
    Column("DEVICE"),
    Column("TYPE", spare=2, least=9, most=24),
    Column("", spare=1),
    Column("WATTS", right=True),
    Column("MEMORY", spare=3, right=True),
    Column("JOBS", least=16, most=200),
)
_NODE_COLUMNS = (
    Column("NODE", least=8, most=20),
    Column("DEVICES", spare=1),
    Column("TYPE", spare=3, least=9, most=24),
    Column("", spare=2),
    Column("WATTS", right=True),
    Column("STATE", least=16, most=200),
)
_JOB_COLUMNS = (
    Column("ID", right=True),
    Column("NAME", least=18, most=32),
    Column("USER", spare=3, least=6, most=12),
    Column("STATE"),
    Column("WHERE", spare=6, least=10, most=24),
    Column("", spare=4),
    Column("DONE", right=True),
    Column("TIME", spare=8, right=True),
    Column("ENDS", spare=2),
    Column("DEADLINE", spare=1),
    Column("ENERGY", spare=5, right=True),
    Column("NOTE", spare=7, least=16, most=200),
)


def totals(board: Board) -> Text:
    gpus = [device for device in board.devices if device["type"] != CPU_TYPE]
    devices = gpus or board.devices
    busy = sum(device["state"] == "busy" for device in devices)
    parts = [f"{busy:,} of {counted(len(devices), 'GPU' if gpus else 'CPU slot')} busy"]
    if board.power_w is not None:
        limit = f" of {format_power(board.limit_w)}" if board.limit_w else ""
        parts.append(format_power(board.power_w) + limit)
    parts += [f"{board.jobs_running:,} running", f"{board.jobs_waiting:,} waiting"]
    return styled("   ".join(parts))


def alarms(board: Board) -> list[Text]:
    """A line for nodes that cannot be reached, and one for deadlines at risk."""
    lines = []
    if gone := by_node(each for each in board.devices if each["state"] == "unreachable"):
        lines.append(styled(f"{counted(len(gone), 'node')} unreachable: {', '.join(gone)}", "red"))
    if risks := board.at_risk:
        named = ", ".join(f"{risk.id} {risk.name} ({_lateness(risk)})" for risk in risks[:10])
        lines.append(styled(f"{counted(len(risks), 'deadline')} at risk: {named}", "yellow"))
    return lines


def device_table(devices: Sequence[View], jobs: Sequence[View], width: int) -> list[Text]:
    names = {job["id"]: job["name"] for job in jobs}
    rows: list[list[Cell]] = [
        [
            device["node"],
            device["label"],
            short_type(device["type"]),
            *_watts(device["power_w"], device["limit_w"]),
            _memory(device),
            _holders(device, names),
        ]
        for device in devices
    ]
    return fit(_DEVICE_COLUMNS, rows, width)


def node_table(nodes: Mapping[str, Sequence[View]], width: int) -> list[Text]:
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
    return fit(_NODE_COLUMNS, rows, width)


def job_table(board: Board, jobs: Sequence[View], width: int) -> list[Text]:
    now_s, risks = from_iso(board.at), {risk.id: risk for risk in board.at_risk}
    many_users = len({job["user"] for job in board.jobs}) > 1
    rows: list[list[Cell]] = [
        [
            str(job["id"]),
            job["name"],
            job["user"] if many_users else "",
            styled(job["state"], _STYLES.get(job["state"], "")),
            job_place(job),
            _bar(job["progress"] if job["state"] in STARTED else None, "green"),
            format_progress(job, ""),
            format_duration(job["seconds"]) if job["seconds"] else "",
            format_when(job["ended_at"] or job["eta"], now_s, ""),
            _deadline(job, risks.get(job["id"]), now_s),
            "" if job["energy_j"] is None else marked_energy(job),
            styled(job_note(job), "dim"),
        ]
        for job in jobs
    ]
    return fit(_JOB_COLUMNS, rows, width)


def _deadline(job: View, risk: Risk | None, now_s: float) -> Text:
    due = format_when(job["deadline"], now_s, "")
    if job["deadline_met"] is False:
        return styled("missed", "red")
    if risk:
        return styled(f"{due} !", "bold yellow")
    return styled("met", "green") if job["deadline_met"] else styled(due)


def _lateness(risk: Risk) -> str:
    return "missed" if risk.missed else f"~{format_duration(risk.late_s)} late"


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


def _memory(device: View) -> str:
    used, whole = device["memory_used_bytes"], device["memory_bytes"]
    return "" if used is None or not whole else f"{used / 2**30:.0f}/{whole / 2**30:.0f}G"


def _holders(device: View, names: Mapping[int, str]) -> Text:
    state = device["state"]
    parts = [styled(f"{id} {names.get(id, '')}".rstrip()) for id in device["jobs"]]
    if state != "busy":
        reason = f": {device['reason']}" if device["reason"] else ""
        parts.insert(0, styled(state + reason, _STYLES.get(state, "")))
    return Text(", ").join(parts)


def _mark(device: View) -> Text:
    return Text(_MARKS.get(device["state"], "!"), _STYLES.get(device["state"], ""))

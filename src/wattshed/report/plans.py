"""The coming schedule as a timeline, and one job's place in it in words."""

from collections import defaultdict
from collections.abc import Sequence

from wattshed.model.deadlines import format_near, from_iso
from wattshed.model.machines.type_names import short_type
from wattshed.model.text import counted, shorten
from wattshed.model.units import format_duration, format_energy, format_power
from wattshed.model.views import Explanation, JobView, PlanView, SlotView
from wattshed.report.jobs.details import deadline_remark, format_end
from wattshed.report.jobs.phrases import (
    BASES,
    format_devices,
    format_labels,
    format_place,
    format_sharing,
    format_state,
    format_when,
)
from wattshed.report.table import render_fields, render_table

_MOST_ROWS = 40
_FIGURES = ("ID", "RUNS FOR", "LIMIT", "ENERGY")
_FORECAST = ("START", "END", "LIMIT", "ENERGY", "DEADLINE")
_NO_ESTIMATE = "none"
_LEGEND = "= running   - planned   ! late   ? end unknown.   Times and joules are estimates."


def timeline(plan: PlanView, width: int) -> str:
    now_s, slots = from_iso(plan["at"]), plan["slots"]
    span_s = max([1.0, *(from_iso(t) - now_s for s in slots for t in (s["start"], s["end"]) if t)])
    if any(slot["start"] and not slot["end"] for slot in slots):
        span_s *= 1.2
    names = [f"{each['label']} {short_type(each['type'])}" for each in plan["devices"]]
    names = [shorten(name.removesuffix(" CPU"), 24) for name in names]
    if len(set(nodes := [each["node"] for each in plan["devices"]])) > 1:
        names = [f"{shorten(node, 16)}/{name}" for node, name in zip(nodes, names, strict=True)]
    columns = max(width - max(map(len, names), default=0) - 2, 30)
    rows = [
        (label, _lane(own, now_s, span_s, columns))
        for name, device in zip(names, plan["devices"], strict=True)
        for label, own in _lanes(name, [slot for slot in slots if device["id"] in slot["devices"]])
    ]
    axis = _axis(now_s, span_s, columns) if any(slot["end"] for slot in slots) else "now"
    parts = [render_table(("", axis), rows), _slot_table(slots[:_MOST_ROWS], now_s, width)]
    footer = [f"... and {len(slots) - _MOST_ROWS:,} more. See --json."] * (len(slots) > _MOST_ROWS)
    if unplanned := plan["unplanned"]:
        footer.append(f"{counted(len(unplanned), 'job')} held, blocked or too far back to place.")
    return "\n\n".join([*parts, "\n".join([*footer, _LEGEND])])


def explanation(explained: Explanation, now_s: float) -> str:
    job, slot = explained["job"], explained["slot"]
    ahead = explained["behind"]
    which = f"{counted(len(ahead), 'job')}, last" if ahead[10:] else "job"
    place, basis = slot or job, BASES.get(job["estimate_source"] or "", _NO_ESTIMATE)
    fields = [
        ("job", f"{job['id']}  {job['name']}"),
        ("state", format_state(job)),
        ("behind", ahead and f"{which} {', '.join(map(str, ahead[-10:]))}"),
        ("devices", place["devices"] and _place(place)),
        ("sharing", format_sharing(job)),
        ("why there", explained["why"]),
        ("should start", slot and format_when(slot["start"], now_s, "unknown")),
        ("should end", None if job["ended_at"] else format_end(job, names_basis=False)),
        (
            "deadline",
            job["deadline"] and format_when(job["deadline"], now_s) + deadline_remark(job),
        ),
        ("estimate", None if job["ended_at"] else basis),
    ]
    parts = [render_fields(fields)]
    timed = any(each["start"] if slot else each["end"] for each in explained["alternatives"])
    if timed and not job["ended_at"]:
        heading = "Its choices" if slot else "What it would take from now on an idle device"
        parts.append(f"{heading} (estimated):\n{_choices(explained['alternatives'], now_s)}")
    if rows := [(_some(ids), why) for why, ids in obstacles(explained).items()]:
        parts.append(render_table(("IN ITS WAY", "WHY"), rows))
    if explained["refused"]:
        rows = [(format_devices(each), each["why"]) for each in explained["refused"]]
        parts.append(render_table(("NOT OPEN TO IT", "WHY"), rows))
    return "\n\n".join(parts)


def obstacles(explained: Explanation) -> dict[str, list[int]]:
    """The jobs that are in its way, by why they stay."""
    ids_by_why = defaultdict(list)
    for each in explained["in_the_way"]:
        ids_by_why[each["why"]].append(each["job"])
    return ids_by_why


def _some(ids: Sequence[int]) -> str:
    return f"job {', '.join(map(str, ids[:4]))}" + (f" and {len(ids) - 4} more" if ids[4:] else "")


def _lanes(name: str, slots: Sequence[SlotView]) -> list[tuple[str, list[SlotView]]]:
    """A device has a second lane while two jobs share it."""
    guests = [slot for slot in slots if slot["beside"]][-1:]
    first = name, [slot for slot in slots if slot not in guests]
    return [first, ("  shared", guests)] if guests else [first]


def _lane(slots: Sequence[SlotView], now_s: float, span_s: float, columns: int) -> str:
    def column(instant: str) -> int:
        return max(round((from_iso(instant) - now_s) / span_s * (columns - 1)), 0)

    lane = ""
    for slot in slots:
        if not slot["start"]:
            continue
        lane = lane.ljust(column(slot["start"]))
        length = (column(slot["end"]) if slot["end"] else columns) - len(lane)
        running = slot["state"] not in ("queued", "suspended")
        fill = "?" if not slot["end"] else "!" if slot["late_s"] else "=" if running else "-"
        label = f"|{slot['job']}"
        length = max(length, len(label)) if running else length
        lane += (label if len(label) <= length else "|").ljust(length, fill)[: max(length, 0)]
    return lane


def _axis(now_s: float, span_s: float, columns: int) -> str:
    axis = ""
    for quarter in range(4):
        at_s = now_s + span_s * quarter / 4
        label = f"|{format_near(at_s, now_s)}" if quarter else "|now"
        if len(axis) <= (start := round((columns - 1) * quarter / 4)) <= columns - len(label):
            axis = axis.ljust(start) + label
    return axis


def _slot_table(slots: Sequence[SlotView], now_s: float, width: int) -> str:
    header = ("ID", "DEVICE", *_FORECAST, "NAME")
    rows = [(str(s["job"]), format_labels(s), *_forecast(s, now_s), _named(s)) for s in slots]
    return render_table(header, rows, right=_FIGURES, width=width)


def _named(slot: SlotView) -> str:
    return f"{slot['name']} (beside job {slot['beside']})" if slot["beside"] else slot["name"]


def _choices(slots: Sequence[SlotView], now_s: float) -> str:
    rows = [(format_devices(s), format_duration(s["seconds"]), *_forecast(s, now_s)) for s in slots]
    return render_table(("DEVICE", "RUNS FOR", *_FORECAST), rows, right=_FIGURES)


def _forecast(slot: SlotView, now_s: float) -> tuple[str, ...]:
    late_s = slot["late_s"]
    return (
        format_when(slot["start"], now_s, "?"),
        format_when(slot["end"], now_s, "?"),
        _setting(slot) or format_power(None),
        format_energy(slot["energy_j"]),
        f"{format_duration(late_s)} late" if late_s else format_when(slot["deadline"], now_s),
    )


def _place(place: SlotView | JobView) -> str:
    return " at ".join(filter(None, (format_place(place), _setting(place))))


def _setting(place: SlotView | JobView) -> str | None:
    if place["clock_ceiling_mhz"]:
        return f"{place['clock_ceiling_mhz']} MHz"
    return format_power(place["limit_w"]) if place["limit_w"] else None

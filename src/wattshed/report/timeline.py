"""The chart of which job held which device when, with its deadline."""

from collections.abc import Iterable, Sequence
from itertools import count, groupby
from typing import Literal, NamedTuple

from matplotlib.collections import LineCollection, PolyCollection
from msgspec import Struct

from wattshed.model.machines.type_names import short_type
from wattshed.model.text import printable, shorten_middle
from wattshed.model.units import format_duration
from wattshed.report.charts import INK, PALETTE, Chart, Drawing, Key, label
from wattshed.report.page import Html, element, folded
from wattshed.report.time_axis import TimeAxis

Verdict = Literal[
    "no deadline", "deadline ahead", "met its deadline", "missed", "suspended", "did not finish"
]

_COLOURS: dict[Verdict, str] = {
    "no deadline": PALETTE[0],
    "deadline ahead": PALETTE[6],
    "met its deadline": PALETTE[2],
    "missed": PALETTE[4],
    "suspended": PALETTE[3],
    "did not finish": PALETTE[7],
}
_LIMITED_COLOUR = "#f5c542"
_PAUSED_COLOUR = "#4a5262"
# Past these a page grows slow, or the detail could not be seen anyway.
_MOST_NAMED_LANES = 48
_MOST_VECTOR_BARS = 3000
_MOST_NARROW_VECTOR_BARS = 300
_MOST_TIED_DEADLINES = 120
# How many characters fit, in a wide drawing and in a narrow one.
_CHARACTERS_ACROSS = 88, 33
_LABEL_WIDTHS = 15, 10
_LEAST_NAMED_HEIGHT = 0.25
_HALF_HEIGHT = 0.3
_TRACK_GAP = 0.04
_DEADLINE_RISE = 0.43
_HANDOVER_S = 1.0


class Lane(Struct, frozen=True):
    device: str
    name: str
    type: str


class Bar(Struct, frozen=True):
    """One stay. Only a job's last has its `deadline_s`."""

    name: str
    devices: tuple[str, ...]
    start_s: float
    end_s: float
    verdict: Verdict
    deadline_s: float | None = None
    # The stretches that it ran below the default power limit.
    limited: tuple[tuple[float, float], ...] = ()
    detail: str = ""
    paused: tuple[tuple[float, float], ...] = ()

    @property
    def late_s(self) -> float:
        return 0.0 if self.deadline_s is None else self.end_s - self.deadline_s


class Outsider(Struct, frozen=True):
    """A while in which an outsider held a device."""

    device: str
    start_s: float
    end_s: float


class _Place(NamedTuple):
    bar: Bar
    top: float
    bottom: float


def timeline(
    lanes: Sequence[Lane], bars: Sequence[Bar], axis: TimeAxis, outsiders: Sequence[Outsider] = ()
) -> Html:
    picture = _Picture(lanes, bars, axis)
    is_shared = any(each.bottom - each.top < 1.5 * _HALF_HEIGHT for each in picture.placed)
    rows_inches = (0.6 if is_shared else 0.38) * len(lanes)
    height_inches = min(5 + 0.008 * len(lanes), 12) if picture.crowded else 0.8 + rows_inches
    for drawing in (chart := Chart(height_inches=height_inches)):
        keys = picture.draw(drawing, outsiders)
    caption = "One row for each device."
    if is_shared and not picture.crowded:
        caption += " Jobs that shared one lie one above the other."
    if picture.details:
        caption += " A bar or a deadline leads to its line in the list below."
    elif bars:
        caption += " There are too many jobs to list: for each one's details, narrow the period."
    lines = [element("li", text, id=name) for name, text in picture.details.values()]
    listed = [folded("Every run, by its start", element("ul", *lines))] if lines else []
    return element("div", chart.html(caption, keys), *listed)


def _described(bar: Bar, axis: TimeAxis) -> str:
    paused_s = sum(end_s - start_s for start_s, end_s in bar.paused)
    length = format_duration(bar.end_s - bar.start_s - paused_s)
    lines = [bar.name, f"ran {length} from {axis.spell(bar.start_s)}", bar.detail]
    if paused_s:
        lines.append(f"paused for {format_duration(paused_s)}")
    if bar.deadline_s is not None:
        late = f", {format_duration(bar.late_s)} late" if bar.verdict == "missed" else ""
        lines.append(f"due at {axis.spell(bar.deadline_s)}{late}")
    return " \u00b7 ".join(filter(None, lines))


class _Picture:
    def __init__(self, lanes: Sequence[Lane], bars: Sequence[Bar], axis: TimeAxis) -> None:
        self._bars, self._axis = bars, axis
        self.crowded = len(lanes) > _MOST_NAMED_LANES
        self._lanes = sorted(lanes, key=lambda lane: lane.type) if self.crowded else lanes
        self._row_of = {lane.device: row for row, lane in enumerate(self._lanes)}
        self.placed = _places(self._lanes, bars, 0.5 if self.crowded else _HALF_HEIGHT)
        is_listed = len(self.placed) <= _MOST_VECTOR_BARS
        ordered = sorted(bars, key=lambda bar: bar.start_s) if is_listed else []
        self.details = {bar: (f"run-{n}", _described(bar, axis)) for n, bar in enumerate(ordered)}

    def draw(self, drawing: Drawing, outsiders: Sequence[Outsider]) -> list[Key]:
        self._drawing, self._axes = drawing, drawing.axes[0]
        most = _MOST_NARROW_VECTOR_BARS if drawing.is_narrow else _MOST_VECTOR_BARS
        self._is_linked = len(self.placed) <= most
        self._drawing.figure.set_dpi(200)
        keys = self._draw_bars() + self._draw_outsiders(outsiders)
        if not self.crowded:
            keys += self._draw_pauses() + self._draw_limits()
            self._write_names()
        if self.details or not self.crowded:
            keys += self._draw_deadlines()
        self._label_lanes()
        self._axis.apply(self._drawing)
        self._axes.set_ylim(len(self._lanes) - 0.5, -0.5 if self.crowded else -0.7)
        self._axes.grid(False, axis="y")
        self._axes.tick_params(axis="y", length=0)
        return keys

    def _draw_bars(self) -> list[Key]:
        # Neighbours are told apart by a hair's gap, and the shortest job still shows.
        hair_s = self._axis.length_s / (1200 if self._is_linked else 3000)
        boxes = PolyCollection(
            [
                _box(bar.start_s, max(bar.end_s - hair_s, bar.start_s + hair_s), top, bottom)
                for bar, top, bottom in self.placed
            ],
            facecolors=[_COLOURS[each.bar.verdict] for each in self.placed],
            linewidths=0,
            rasterized=not self._is_linked,
        )
        if self._is_linked:
            self._drawing.link(boxes, [self.details[each.bar] for each in self.placed])
        self._axes.add_collection(boxes)
        verdicts = {bar.verdict for bar in self._bars}
        return [Key(name, colour) for name, colour in _COLOURS.items() if name in verdicts]

    def _draw_outsiders(self, outsiders: Sequence[Outsider]) -> list[Key]:
        bands = [
            _box(span.start_s, span.end_s, y - _HALF_HEIGHT / 2, y + _HALF_HEIGHT / 2)
            for span in outsiders
            if (y := self._row_of.get(span.device)) is not None
        ]
        return self._fill(bands, Key("outsider", PALETTE[1]), zorder=0.9)

    def _draw_pauses(self) -> list[Key]:
        boxes = [
            _box(start_s, end_s, top, bottom)
            for bar, top, bottom in self.placed
            for start_s, end_s in bar.paused
        ]
        return self._fill(boxes, Key("paused", _PAUSED_COLOUR))

    def _draw_limits(self) -> list[Key]:
        strips = [
            _box(start_s, end_s, bottom, bottom + 0.09)
            for bar, _, bottom in self.placed
            for start_s, end_s in bar.limited
        ]
        return self._fill(strips, Key("lowered power limit", _LIMITED_COLOUR, "\u25ac"))

    def _fill(
        self, boxes: list[list[tuple[float, float]]], key: Key, zorder: float = 1
    ) -> list[Key]:
        if boxes:
            shapes = PolyCollection(boxes, facecolors=key.colour, linewidths=0, zorder=zorder)
            shapes.set_rasterized(len(boxes) > _MOST_VECTOR_BARS)
            self._axes.add_collection(shapes)
        return [key] if boxes else []

    def _draw_deadlines(self) -> list[Key]:
        due = [
            (bar, bar.deadline_s, self._row_of[bar.devices[0]] - _DEADLINE_RISE)
            for bar in self._bars
            if bar.deadline_s is not None
        ]
        if not due:
            return []
        colours = [_COLOURS[bar.verdict] for bar, _, _ in due]
        if len(due) <= _MOST_TIED_DEADLINES:
            ties = [
                [(bar.end_s, y + _DEADLINE_RISE - _HALF_HEIGHT), (bar.end_s, y), (at_s, y)]
                for bar, at_s, y in due
            ]
            self._axes.add_collection(LineCollection(ties, colors=colours, linewidths=0.6))
        marks = self._axes.scatter(
            [at_s for _, at_s, _ in due],
            [y for _, _, y in due],
            s=22,
            c=colours,
            marker="v",
            linewidths=0,
            zorder=3,
            rasterized=not self._is_linked,
        )
        if self._is_linked:
            self._drawing.link(marks, [self.details[bar] for bar, _, _ in due])
        return [Key("deadline", INK, "\u25bc")]

    def _write_names(self) -> None:
        axis, across = self._axis, _CHARACTERS_ACROSS[self._drawing.is_narrow]
        for bar, top, bottom in self.placed:
            start_s, end_s = max(bar.start_s, axis.start_s), min(bar.end_s, axis.end_s)
            room = int((end_s - start_s) / axis.length_s * across) - 1
            if room >= min(len(bar.name), 7) and bottom - top >= _LEAST_NAMED_HEIGHT:
                style = {"ha": "center", "va": "center_baseline", "color": "white"}
                middle = (start_s + end_s) / 2, (top + bottom) / 2
                self._axes.text(*middle, printable(shorten_middle(bar.name, room)), style)

    def _label_lanes(self) -> None:
        width = _LABEL_WIDTHS[self._drawing.is_narrow]
        if not self.crowded:
            names = [_label_of(lane, width) for lane in self._lanes]
            self._axes.set_yticks(range(len(names)), names)
            return
        ticks, names, top = [], [], -0.5
        for type_name, lanes in groupby(self._lanes, key=lambda lane: lane.type):
            size = len(list(lanes))
            ticks.append(top + size / 2)
            names.append(f"{size} \u00d7\n{label(short_type(type_name), width)}")
            top += size
            self._axes.axhline(top, color=INK, linewidth=0.6)
        self._axes.set_yticks(ticks, names)


def _label_of(lane: Lane, width: int) -> str:
    """The name, which keeps its end, and under it the type unless the name already says it."""
    name, type_name = shorten_middle(printable(lane.name), width), short_type(lane.type)
    if type_name.replace(" ", "-").casefold() in lane.name.casefold():
        return name
    return f"{name}\n{label(type_name, width)}"


def _places(lanes: Sequence[Lane], bars: Sequence[Bar], half: float) -> list[_Place]:
    """Bars that overlap on a device divide the height of its row."""
    stays: dict[str, list[Bar]] = {lane.device: [] for lane in lanes}
    for bar in sorted(bars, key=lambda bar: bar.start_s):
        for device in bar.devices:
            stays[device].append(bar)
    places = []
    for y, own in enumerate(stays.values()):
        for stack in _stacks(own):
            pitch = (2 * half + _TRACK_GAP) / (1 + max(track for _, track in stack))
            for bar, track in stack:
                top = y - half + track * pitch
                places.append(_Place(bar, top, top + pitch - min(_TRACK_GAP, pitch / 2)))
    return places


def _stacks(bars: Sequence[Bar]) -> Iterable[list[tuple[Bar, int]]]:
    """Each chain of overlapping bars, with every bar on the first track that is free for it."""
    stack: list[tuple[Bar, int]] = []
    taken_until_s: dict[int, float] = {}
    for bar in bars:
        start_s = bar.start_s + _HANDOVER_S
        taken_until_s = {track: at_s for track, at_s in taken_until_s.items() if at_s > start_s}
        if stack and not taken_until_s:
            yield stack
            stack = []
        track = next(track for track in count() if track not in taken_until_s)
        taken_until_s[track] = bar.end_s
        stack.append((bar, track))
    if stack:
        yield stack


def _box(left: float, right: float, top: float, bottom: float) -> list[tuple[float, float]]:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]

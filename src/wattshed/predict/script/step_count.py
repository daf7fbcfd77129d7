"""How many steps a script will take, from its trainer or from the loops around its update."""

import ast
import inspect
import linecache
import math
import sysconfig
import traceback
from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import FrameType
from typing import Any

_LIBRARIES = (sysconfig.get_path("stdlib"), "<")
_UNKNOWN = "the script's loops do not show how many steps it takes. Give --steps for the totals."
_MAY_END_EARLY = "the script can leave its loop early, so it may take fewer steps than counted."
_TRAINS_AGAIN = (
    "the script seems to train again at line {}, and only its first loop is counted. "
    "Give --steps for the whole."
)
_KEEP_LENGTH = ("enumerate", "tqdm", "track", "iter", "reversed", "progress_bar")
_HARMLESS = ("range", "len", "int", "min", "max", "DataLoader")
_Loop = ast.For | ast.While


def is_users(path: str) -> bool:
    return (
        not path.startswith(_LIBRARIES)
        and "-packages/" not in path
        and "wattshed/predict/" not in path
    )


class StepCounter:
    """It is asked at two updates in a row, which shows how fast the script's counters go."""

    def __init__(self) -> None:
        self._before: dict[ast.AST, object] = {}

    def count(self, batches: int) -> tuple[int | None, list[str]]:
        """The count, and any doubt about it. `batches` is how many went into this step."""
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        if told := next(filter(None, map(_told_by_trainer, frames)), None):
            return told, []
        loops = [(loop, frame) for frame in frames for loop in _loops_around(frame)]
        total, cap, doubts = 1.0, math.inf, []
        for depth, (loop, frame) in enumerate(loops):
            counters = _names_in(loop.target) if isinstance(loop, ast.For) else set()
            turns = self._turns(loop, frame, batches if depth == 0 else None)
            for test in _exits(loop):
                limit = self._steps_until(test, frame)
                if limit and not counters & _names_in(test):
                    cap = min(cap, limit)
                elif limit and depth == 0:
                    turns = min(turns, limit)
                else:
                    doubts = [_MAY_END_EARLY]
            total *= turns
        steps = min(total, cap)
        if line := next(filter(None, map(_line_of_another_call, frames)), None):
            doubts.append(_TRAINS_AGAIN.format(line))
        return (int(steps), doubts) if loops and 1 <= steps < math.inf else (None, [_UNKNOWN])

    def _turns(self, loop: _Loop, frame: FrameType, batches: int | None) -> float:
        """Of the innermost loop, which is given `batches`, only the turns that have an update."""
        if isinstance(loop, ast.While):
            return math.inf
        sources = [_value(source, frame) for source in _sources(loop.iter)]
        length = min(map(_length, sources), default=math.inf)
        if _are_phases(sources[0]):
            return math.inf if batches else 1
        if batches is None or length == math.inf:
            return length
        if not isinstance(sources[0], range):
            return length // batches
        pace = self._pace(_counter_of(loop), frame)
        if pace == 0:  # One update in the whole loop, or else they come from a loop out of sight.
            return 1 if length <= batches else math.inf
        return length // max((pace or 1) / sources[0].step, 1)

    def _pace(self, expression: ast.expr, frame: FrameType) -> float | None:
        """How much it has grown since the last update."""
        before, now = self._before.get(expression), _value(expression, frame)
        self._before[expression] = now
        return now - before if isinstance(now, int) and isinstance(before, int) else None

    def _steps_until(self, test: ast.expr, frame: FrameType) -> int | None:
        """For a test such as `step < 1000`, or `limit and step >= limit`."""
        if isinstance(test, ast.BoolOp):
            return min(
                filter(None, [self._steps_until(t, frame) for t in test.values]), default=None
            )
        if not isinstance(test, ast.Compare) or len(test.ops) != 1:
            return None
        sides = [test.left, test.comparators[0]]
        paces = [self._pace(side, frame) for side in sides]
        for pace, counter, bound in zip(paces, sides, reversed(sides), strict=True):
            end = _value(bound, frame)
            if pace and pace > 0 and isinstance(end, int | float) and 0 < end < math.inf:
                first = _value(counter, frame) - pace
                # A counter that began at 0 may read 0 or 1 at the first update.
                return math.ceil((end - (first if first > pace else 0)) / pace)
        return None


def _told_by_trainer(frame: FrameType) -> int | None:
    owner: Any = frame.f_locals.get("self")
    packages = {
        kind.__module__.partition(".")[0]
        for kind in type(owner).__mro__
        if kind.__name__ == "Trainer"
    }
    if "transformers" in packages:
        return int(owner.state.max_steps)
    if (
        packages & {"lightning", "pytorch_lightning"}
        and 0 < owner.estimated_stepping_batches < math.inf
    ):
        return int(owner.estimated_stepping_batches)
    return None


@cache
def _nodes_in(path: str) -> list[Any]:
    """The outer ones first. A library's code has none."""
    return list(ast.walk(ast.parse("".join(linecache.getlines(path))))) if is_users(path) else []


def _is_running(node: Any, frame: FrameType) -> bool:
    line, _, column, _ = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return (node.lineno, node.col_offset) <= (line, column or 0) < _end_of(node)


def _end_of(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def _loops_around(frame: FrameType) -> list[_Loop]:
    """The innermost first."""
    loops: list[_Loop] = []
    for node in _nodes_in(frame.f_code.co_filename):
        if isinstance(node, ast.ListComp | ast.GeneratorExp) and _is_running(node.elt, frame):
            loops += map(_as_loop, node.generators)
        elif isinstance(node, _Loop) and frame.f_code.co_firstlineno <= node.lineno:
            loops += [node] * any(_is_running(statement, frame) for statement in node.body)
    return loops[::-1]


@cache
def _as_loop(clause: ast.comprehension) -> ast.For:
    return ast.For(clause.target, clause.iter, [], [])


def _line_of_another_call(frame: FrameType) -> int | None:
    """Where the call that led here is made again after its loops, as after a warm-up."""
    nodes, code = _nodes_in(frame.f_code.co_filename), frame.f_code
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    running = [call for call in calls if _is_running(call, frame)]
    if not running:
        return None
    loops = [node for node in nodes if isinstance(node, _Loop)]
    outermost = next((loop for loop in loops if _is_running(loop, frame)), running[0])
    name = ast.unparse(running[-1].func)
    if name.endswith(".step"):  # One that stands alone uses up the last batches.
        calls = [call for loop in loops for call in ast.walk(loop) if isinstance(call, ast.Call)]
    own_lines = {line for _, _, line in code.co_lines()}
    later = (c for c in calls if _end_of(c) > _end_of(outermost) and c.lineno in own_lines)
    return min((call.lineno for call in later if ast.unparse(call.func) == name), default=None)


def _are_phases(source: object) -> bool:
    """As in `for phase in ["train", "val"]`, of which one has updates."""
    return isinstance(source, list | tuple | dict) and any(
        isinstance(name, str) and name.lower() in ("train", "training") for name in source
    )


@cache
def _counter_of(loop: ast.For) -> ast.expr:
    target = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
    return ast.parse(ast.unparse(target), mode="eval").body


def _exits(loop: _Loop) -> Iterator[ast.expr]:
    """The tests on which the loop ends."""
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        yield loop.test
    waiting: list[ast.AST] = list(loop.body)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Break | ast.Return):
            yield node.test
        if not isinstance(node, _Loop | ast.FunctionDef):
            waiting += ast.iter_child_nodes(node)


def _sources(iterable: ast.expr) -> list[ast.expr]:
    """What decides the length of `enumerate(tqdm(zip(a, b)))`."""
    if not isinstance(iterable, ast.Call) or not iterable.args:
        return [iterable]
    name = getattr(iterable.func, "id", None) or getattr(iterable.func, "attr", "")
    if name == "trange":
        call = ast.Call(ast.Name("range", ast.Load()), iterable.args, [])
        return [ast.fix_missing_locations(call)]
    if name == "zip":
        return [source for argument in iterable.args for source in _sources(argument)]
    return _sources(iterable.args[0]) if name in _KEEP_LENGTH else [iterable]


def _length(source: Any) -> float:
    try:
        return len(source)
    except TypeError:
        return math.inf


def _value(expression: ast.expr, frame: FrameType) -> Any:
    """None where it fails, or would call a function of the script's."""
    calls = (node.func for node in ast.walk(expression) if isinstance(node, ast.Call))
    if not all(getattr(called, "id", "") in _HARMLESS for called in calls):
        return None
    if frame.f_code.co_name in ("<listcomp>", "<genexpr>") and frame.f_back:
        names = dict(frame.f_back.f_locals) | dict(frame.f_locals)
    else:
        names = dict(frame.f_locals)
    try:
        code = compile(ast.Expression(expression), "<loop>", "eval")
        return eval(code, frame.f_globals | names)
    except Exception:
        return None


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}

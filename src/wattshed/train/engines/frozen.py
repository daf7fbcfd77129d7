"""Noticing that a Python value has changed since a graph, which runs no Python, was captured.

`Values` is cheap enough for every round, and sees what the code names. `Operators` sees every
number that reaches a kernel, but costs a forward pass.
"""

import inspect
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from numbers import Number
from operator import call, is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Their globals lead to all the rest of them, and hold no setting of the user's.
_LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    *torch.__path__,
    *np.__path__,
    "<frozen",
)
_CALLED_UNNAMED = ("__call__", "__getattr__", "__getitem__", "forward", "__wrapped__")
_PLAIN = Number | str | bytes | None
# More are data, and not settings.
_MOST_ITEMS, _MOST_PLACES = 256, 50_000


class Values:
    """The variables, attributes and items that the code of `roots` can reach by name."""

    def __init__(self, roots: Iterable[object], device: torch.device) -> None:
        self._device = device
        self._labels: list[str] = []
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._names = set(_CALLED_UNNAMED)
        self._unnamed: dict[str, list[Any]] = defaultdict(list)  # Tables, until code names a key.
        self._ahead = deque(("a value", root) for root in roots)
        seen: dict[int, object] = {}
        while self._ahead and len(self._readers) < _MOST_PLACES:
            label, value = self._ahead.popleft()
            if id(value) not in seen and not isinstance(value, _PLAIN):
                seen[id(value)] = value
                self._visit(label, value)

    def changed(self) -> dict[int, str]:
        """The name of each place that holds something else than at first."""
        now = list(map(call, self._readers))
        if all(map(is_, now, self._values)):
            return {}
        pairs = enumerate(zip(self._values, now, strict=True))
        return {at: self._labels[at] for at, pair in pairs if not _is_same(*pair)}

    def leave_out(self, places: Iterable[int]) -> None:
        for at in places:
            self._readers[at], self._values[at] = bool, False

    def is_number(self, place: int) -> bool:
        return isinstance(self._values[place], Number)

    def _watch(self, label: str, reader: Callable[[], object]) -> None:
        self._labels.append(label)
        self._readers.append(reader)
        self._values.append(value := reader())
        self._ahead.append((label, value))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._visit_tensor(label, value)
        elif isinstance(value, np.ndarray):
            if value.size <= _MOST_ITEMS:
                self._watch(label, value.tobytes)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._ahead += [(label, value.__func__), (label, value.__self__)]
        elif isinstance(value, partial):
            self._ahead += [(label, each) for each in (value.func, value.args, value.keywords)]
        elif isinstance(value, property):
            self._ahead.append((label, value.fget))
        elif isinstance(value, ModuleType):
            if not (vars(value).get("__file__") or _LIBRARIES[0]).startswith(_LIBRARIES):
                self._visit_attributes(vars(value))
        elif isinstance(value, type):
            self._visit_attributes(vars(value))
            self._ahead += [(label, base) for base in value.__bases__]
        else:
            self._visit_object(label, value)

    def _visit_object(self, label: str, value: object) -> None:
        self._visit_items(label, value)
        with suppress(AttributeError):
            self._visit_attributes(object.__getattribute__(value, "__dict__"))
        if hasattr(type(value), "__slots__"):
            self._visit_attributes(_Slots(value))
        if type(value).__module__ not in ("builtins", "collections"):
            self._ahead.append((label, type(value)))

    def _visit_tensor(self, label: str, tensor: Tensor) -> None:
        if _is_taken_by_value(tensor, self._device):
            self._watch(label, tensor.item)

    def _visit_items(self, label: str, value: object) -> None:
        if isinstance(value, dict):
            for key in islice(dict.keys(value), _MOST_ITEMS):
                self._watch(f"{label}[{key!r}]", partial(dict.get, value, key))
        elif isinstance(value, list):
            for at in range(min(len(value), _MOST_ITEMS)):
                self._watch(f"{label}[{at}]", partial(_item, value, at))
            self._watch(f"{label}[-1]", partial(_item, value, -1))
        elif isinstance(value, tuple):
            self._ahead += [(label, each) for each in value[:_MOST_ITEMS]]

    def _visit_attributes(self, table: Any) -> None:
        for name in list(table):
            if name in self._names:
                self._watch(name, partial(table.get, name))
            else:
                self._unnamed[name].append(table)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        names = _names_in(code)
        self._names |= names
        for name in sorted(names):
            for table in self._unnamed.pop(name, ()):
                self._watch(name, partial(table.get, name))
            if name in function.__globals__ and not code.co_filename.startswith(_LIBRARIES):
                self._watch(name, partial(function.__globals__.get, name))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(name, partial(_contents, cell))
        self._ahead += [
            ("a default", function.__defaults__),
            ("a default", function.__kwdefaults__),
        ]
        self._visit_attributes(vars(function))


class _Slots:
    """The attributes that an object keeps outside its `__dict__`, read as that is."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __iter__(self) -> Iterator[str]:
        for kind in type(self._owner).__mro__:
            yield from (n for n, each in vars(kind).items() if type(each) is MemberDescriptorType)

    def get(self, name: str) -> object:
        try:
            return object.__getattribute__(self._owner, name)
        except AttributeError:  # Not assigned yet.
            return None


def _is_taken_by_value(leaf: object, device: torch.device) -> bool:
    """As a GPU's kernel takes a tensor of no dimensions that is on the host."""
    return isinstance(leaf, Tensor) and leaf.is_cpu and not leaf.ndim and device.type != "cpu"


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if inspect.iscode(each)]
    return {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}.union(
        *inner
    )


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return None


def _item(items: list[object], at: int) -> object:
    return items[at] if max(at, 0) < len(items) else None


def _is_same(old: object, new: object) -> bool:
    is_plain = isinstance(old, _PLAIN) and type(old) is type(new)
    return old is new or (is_plain and bool(old == new or (old != old and new != new)))


class Operators(TorchDispatchMode):
    """The operators that a block calls, with the numbers that they take by value."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self.calls: list[tuple[object, str]] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        numbers = [
            leaf.item() if isinstance(leaf, Tensor) else leaf
            for leaf in tree_leaves((args, kwargs))
            if isinstance(leaf, _PLAIN) or _is_taken_by_value(leaf, self._device)
        ]
        self.calls.append((operator, repr(numbers)))  # As text, NaN equals itself.
        return operator(*args, **kwargs or {})

"""Numbers that the user changes in their own module, such as a dropout's `p`, reach its copies."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Number
from operator import is_
from typing import Any


@dataclass
class AttributeSync:
    is_even: bool = True  # Whether every copy has had the same changes.
    # For each number: where the user's module has it, its last value, and where the copies have it.
    _tables: list[dict[Any, Any]] = field(default_factory=list)
    _keys: list[Any] = field(default_factory=list)
    _values: list[Any] = field(default_factory=list)
    _copies: dict[tuple[int, Any], list[tuple[int, int, dict[Any, Any]]]] = field(
        default_factory=dict
    )
    _edits: list[dict[tuple[int, Any], Any]] = field(default_factory=list)  # Of each copy.

    def add(self, memo: dict[int, Any]) -> None:
        """Follow the numbers in all that `copy.deepcopy` has copied with this memo."""
        row = len(self._edits)
        self._edits.append({})
        for place, (table, copied) in enumerate(_tables_in(memo)):
            for key, value in table.items():
                if isinstance(value, Number) and key != "training":
                    if (id(table), key) not in self._copies:
                        self._tables.append(table)
                        self._keys.append(key)
                        self._values.append(value)
                    self._copies.setdefault((id(table), key), []).append((row, place, copied))

    def catch_up(self) -> None:
        now = list(map(dict.get, self._tables, self._keys))
        if all(map(is_, now, self._values)):
            return
        for table, key, old, new in zip(self._tables, self._keys, self._values, now, strict=True):
            for row, place, copied in self._copies[id(table), key] if new is not old else ():
                if copied.get(key) is old:  # Or it is a count that each copy keeps for itself.
                    copied[key] = self._edits[row][place, key] = new
        self._values = now
        self.is_even = all(each == self._edits[0] for each in self._edits)


def _tables_in(memo: dict[int, Any]) -> Iterator[tuple[dict[Any, Any], dict[Any, Any]]]:
    for original in memo[id(memo)]:
        copied = memo[id(original)]
        if isinstance(original, dict) and "_modules" not in original:  # That is a passing state.
            yield original, copied
        if hasattr(original, "__dict__") and hasattr(copied, "__dict__"):
            yield vars(original), vars(copied)

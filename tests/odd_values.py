"""Values that fit a msgspec type and are as odd as it allows, so that a new field is tried too."""

import sys

from msgspec import inspect

TEXTS = (
    *("", " ", "a", "0", "1", "2", "-1", "1-3", "3-1", "1,2", "@", "9" * 18, "9" * 30, "=", "."),
    *("\0", "a\0b", "\0ff", "\n", "\x1b[2J", "é", "²", "٣", "\U0010ffff", "{id}", "%s", "(", "'"),
    *("A100", "V100", "CPU", "x" * 200, "y" * 4096),
)
_WHOLES = (0, 1, 2, 3, -1, 1000, 2**31, 2**63 - 1, 2**64, -(2**63), 10**400)
_REALS = (0.0, 5e-324, 1e-300, 1e-9, 0.5, 1.0, 200.0, 1e4, 1e9, 1e11, 1e17, 1e300, -1.0, -1e300)
_MOST = sys.float_info.max


class OddValues:
    """`usual` makes the values of the fields that it names, as far as a test needs sane ones."""

    def __init__(self, chance, usual, share_of_optional=0.3):
        self._chance = chance
        self._usual = usual
        self._share = share_of_optional

    def of(self, kind):
        return self._value(inspect.type_info(kind))

    def _value(self, info):
        choice = self._chance.choice
        match info:
            case inspect.StructType():
                return self._record(info)
            case inspect.UnionType():
                return self._value(choice(info.types))
            case inspect.LiteralType():
                return choice(info.values)
            case inspect.VarTupleType() | inspect.ListType():
                return [self._value(info.item_type) for _ in self._some(info)]
            case inspect.DictType():
                return {choice(TEXTS): self._value(info.value_type) for _ in self._some(info)}
        return choice(_scalars(info))

    def _record(self, info):
        record = {info.tag_field: info.tag} if info.tag_field else {}
        for field in info.fields:
            name = field.encode_name
            if name in self._usual and (value := self._usual[name]()) is not ...:
                record[name] = value
            elif field.required or self._chance.random() < self._share:
                record[name] = self._value(field.type)
        return record

    def _some(self, info):
        return range(max(self._chance.choice((0, 1, 1, 2, 3)), info.min_length or 0))


def _scalars(info):
    match info:
        case inspect.BoolType():
            return (True, False)
        case inspect.StrType():
            return [
                t for t in TEXTS if (info.min_length or 0) <= len(t) <= (info.max_length or 1e9)
            ]
        case inspect.IntType():
            return _within(info, _WHOLES)
        case inspect.FloatType():
            return _within(info, (*_REALS, _MOST, -_MOST))
    return (None,)


def _within(info, numbers):
    bounds = [bound for bound in (info.ge, info.le) if bound is not None]
    return [
        number
        for number in (*numbers, *bounds)
        if (info.ge is None or number >= info.ge)
        and (info.gt is None or number > info.gt)
        and (info.le is None or number <= info.le)
    ]

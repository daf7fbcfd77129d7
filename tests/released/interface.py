"""The commands, flags, public names and settings as they are now, one to a line.

`python -m tests.released.interface` adds the new ones to `interface.txt`, and removes none.
"""

import argparse
import inspect
from importlib import import_module
from pathlib import Path

import msgspec

from wattshed.cli.commands import COMMANDS
from wattshed.cli.main import build_parser
from wattshed.config.settings import Settings

PINNED = Path(__file__).with_name("interface.txt")
PUBLIC = ("wattshed", "wattshed.train", "wattshed.predict")


def present():
    commands = (line for name in COMMANDS for line in _command(name, build_parser(name)))
    return {*commands, *(line for name in PUBLIC for line in _module(name)), *_keys("", Settings)}


def pinned():
    return set(PINNED.read_text().splitlines())


def _command(name, parser):
    yield f"command {name}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from _command(f"{name} {word}", inner)
        for flag in set(action.option_strings) - {"-h", "--help"}:
            yield f"command {name} {flag}" + ("" if action.nargs == 0 else " VALUE")
            yield from (f"command {name} {flag} {choice}" for choice in action.choices or ())


def _module(name):
    module = import_module(name)
    for each in module.__all__:
        yield from _name(f"{name}.{each}", getattr(module, each))


def _name(name, thing):
    yield f"python {name}"
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("wattshed")]
        for member in {
            each for base in ours for each in (*vars(base), *inspect.get_annotations(base))
        }:
            if not member.startswith("_"):
                yield from _name(f"{name}.{member}", getattr(thing, member, None))
        thing = thing.__init__
    if inspect.isfunction(thing):
        parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
        for place, each in enumerate(parameters):
            where = f" at {place}" if each.kind == each.POSITIONAL_OR_KEYWORD else ""
            optional = "" if each.default is each.empty else " optional"
            yield f"python {name}({each.name}{where}{optional})"


def _keys(prefix, kind):
    info = kind if isinstance(kind, msgspec.inspect.Type) else msgspec.inspect.type_info(kind)
    if isinstance(info, msgspec.inspect.DictType):
        yield from _keys(f"{prefix}NAME.", info.value_type)
    for field in getattr(info, "fields", ()):
        yield f"setting {prefix}{field.encode_name}"
        yield from _keys(f"{prefix}{field.encode_name}.", field.type)


if __name__ == "__main__":
    PINNED.touch()
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | present())))

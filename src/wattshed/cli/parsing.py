"""What every command's parser has in common."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial

from wattshed.cli.output import terminal_width
from wattshed.model.errors import BadInputError, suggestion
from wattshed.model.text import shorten

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn, TypeVar

    T = TypeVar("T")

_MAX_SHOWN = 200


class Parser(argparse.ArgumentParser):
    """Refuses abbreviations, keeps the layout of its examples, and raises its errors."""

    def __init__(self, **options: Any) -> None:
        # Left to find the width itself, argparse imports shutil, and with it every compressor.
        layout = partial(argparse.RawDescriptionHelpFormatter, width=(terminal_width() or 100) - 2)
        options.update(allow_abbrev=False, formatter_class=layout)
        super().__init__(**options)

    def parse_known_args(self, *words: Any, **options: Any) -> Any:
        """Refused here, where the options of the subcommand that was meant are known."""
        arguments, unknown = super().parse_known_args(*words, **options)
        if unknown:
            flag = unknown[0].partition("=")[0]
            near = self._option_string_actions if flag.startswith("--") else ()
            shown = shorten(" ".join(unknown), _MAX_SHOWN)
            self.error(f"unrecognized arguments: {shown}.{suggestion(flag, near)}")
        return arguments, unknown

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ").rstrip(".")
        stop = "" if message.endswith("?") else "."
        raise BadInputError(f"{message}{stop} See: {self.prog} --help")


def describe(
    parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], int], *examples: str
) -> None:
    """Give a command the function that runs it, and the examples that end its help."""
    parser.set_defaults(run=run)
    parser.epilog = "examples:\n" + "\n".join(f"  {example}" for example in examples)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def add_command_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    """Take the rest of the line as a command. `command_of` reads it back."""
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help=help_text)


def command_of(arguments: argparse.Namespace) -> list[str]:
    words: Sequence[str] = arguments.command
    return list(words[1:] if words and words[0] == "--" else words)


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make one of wattshed's parsers an argparse `type` that keeps its own error message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except BadInputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert

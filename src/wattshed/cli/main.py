"""The `wattshed` command: find the subcommand, run it, and turn errors into exit statuses."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from wattshed import __version__
from wattshed.cli.commands import COMMANDS
from wattshed.cli.output import note
from wattshed.cli.parsing import Parser
from wattshed.model.errors import BadInputError, WattshedError, suggestion
from wattshed.model.text import quoted

_INTERRUPTED = 130
_BROKEN_PIPE = 141
# Words that people try, and that spelling alone would send to the wrong command or to none.
_MEANT = {
    **{action: f"power {action}" for action in ("setup", "sweep", "restore")},
    **dict.fromkeys(("list", "ps", "queue", "status"), "ls"),
    **dict.fromkeys(("kill", "rm", "stop"), "cancel"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except WattshedError as error:
        note(f"wattshed: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes again at exit, which would print the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        note(f"wattshed: {place}{error.strerror or error}")
        return 1
    return status


def build_parser(name: str) -> Parser:
    target, summary = COMMANDS[name]
    module, function = target.split(":")
    parser = Parser(prog=f"wattshed {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    getattr(import_module(f"wattshed.cli.{module}"), function)(parser)
    return parser


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["--version"]:
        print(f"wattshed {__version__}")
        return 0
    if words in (["-h"], ["--help"], ["help"]):
        print(_overview())
        return 0
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if not words or words[0][:1] in "-@0123456789":
        words = ["ls", *words]
    if words[0] not in COMMANDS:
        meant = _MEANT.get(words[0])
        hint = f' Did you mean "{meant}"?' if meant else suggestion(words[0], COMMANDS)
        raise BadInputError(f"{quoted(words[0])} is not a command.{hint} See: wattshed --help")
    arguments = build_parser(words[0]).parse_args(words[1:])
    status: int = arguments.run(arguments)
    return status


def _overview() -> str:
    width = max(map(len, COMMANDS), default=0)
    return "\n".join(
        [
            "usage: wattshed [COMMAND] [options]",
            "",
            "A job queue for a lab's GPUs. With no command, it lists the queue.",
            "",
            "commands:",
            *(f"  {name:<{width}}  {summary}" for name, (_, summary) in COMMANDS.items()),
            "",
            "examples:",
            "  wattshed submit --deadline 18:00 -- python train.py",
            "  wattshed submit --help",
        ]
    )

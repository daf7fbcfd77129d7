"""What the queue's commands share: the connection, and the way that jobs and options are named."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

from wattshed.cli.output import STANDARD_OUTPUT, check_outputs, note, print_json, warn
from wattshed.cli.parsing import Parser
from wattshed.client.connection import Connection
from wattshed.config.home import Home
from wattshed.config.jobs.options import BY_KEY, SECTIONS, Option
from wattshed.config.jobs.slurm_scripts import hint_for
from wattshed.model.errors import BadInputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def connect(notes: Callable[[str], None] = note) -> Connection:
    return Connection(Home(), warn, notes)


def print_answer(connection: Connection, op: str, **fields: Any) -> None:
    """Print the daemon's JSON. A pipe gets it unparsed, which is most of the cost of a long one."""
    if sys.stdout.isatty():
        print_json(connection.ask(op, **fields))
    else:
        sys.stdout.buffer.write(connection.ask_raw(op, **fields))


def check_exports(arguments: argparse.Namespace, html: str | None = None) -> None:
    """Neither --csv nor --html may go where --json goes, or replace the queue's own files."""
    home, is_printed = Home(), arguments.csv == STANDARD_OUTPUT
    if is_printed and arguments.json:
        raise BadInputError("only one of --json and --csv can go to standard output.")
    outputs = {"--html": html, "--csv": None if is_printed else arguments.csv}
    check_outputs(outputs, [home.config, home.database], prints=arguments.json or is_printed)


def add_selection(parser: Parser) -> None:
    parser.add("jobs", "JOBS", "ids, ranges such as 12-40, groups, or @ for the latest", nargs="*")
    parser.add_flag("--mine", "all of your own jobs")


def selection_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"jobs": arguments.jobs, "mine": arguments.mine}


def add_one_job(parser: Parser) -> None:
    parser.add("job", "ID", "default: the latest", nargs="?", default="@")


def add_job_options(parser: Parser, offers: Callable[[Option], bool] = bool) -> None:
    parser.hint_for = hint_for
    for title, section in SECTIONS.items():
        parser.start_section(title)
        for option in filter(offers, section):
            more = {"action": _action_of(option), "dest": option.name, "default": None}
            parser.add(option.flags, option.metavar, option.text, None, **more)
    parser.start_section(None)


def _action_of(option: Option) -> object:
    if option.metavar:
        return "append" if option.repeats else "store"
    return argparse.BooleanOptionalAction if option.negates else "store_true"


def options_of(arguments: argparse.Namespace) -> dict[str, object]:
    return {name: value for name, value in vars(arguments).items() if name in BY_KEY}

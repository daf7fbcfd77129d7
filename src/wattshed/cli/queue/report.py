"""`report`: what the queue's jobs and cards used."""

import argparse
import time
from typing import get_args

import msgspec

from wattshed.cli.output import print_json, write_result
from wattshed.cli.parsing import Parser
from wattshed.cli.queue.session import check_exports, connect
from wattshed.config.settings import Cost
from wattshed.model.deadlines import format_time, iso_time
from wattshed.model.errors import BadInputError
from wattshed.model.measurements.history import History
from wattshed.report.accounts import By, charges_of, statement_of
from wattshed.report.statements import cells_of, csv_of, json_of, period_of, remarks_on
from wattshed.report.table import render_table


def configure(parser: Parser) -> None:
    parser.describe(
        _report,
        "wattshed report --since 7d --by user",
        "wattshed report --since 2027-01-01 --until 2027-02-01 --html january.html",
    )
    parser.add_period("what was drawn")
    parser.add_choice("--by", get_args(By), "what a row is (default: job)", default="job")
    parser.add_html()
    parser.add_csv()
    parser.add_json()


def _report(arguments: argparse.Namespace) -> None:
    since_s, until_s = arguments.since, arguments.until
    if since_s is not None and since_s >= (time.time() if until_s is None else until_s):
        end = "now" if until_s is None else f"--until, {format_time(until_s)}"
        raise BadInputError(f"--since, {format_time(since_s)}, is not before {end}.")
    check_exports(arguments, arguments.html)
    connection = connect()
    cost = msgspec.json.decode(connection.ask_raw("cost"), type=Cost)
    answer = connection.ask_raw("history", since_s=since_s, until_s=until_s)
    history = msgspec.json.decode(answer, type=History)
    statement = statement_of(charges_of(history), arguments.by, cost)
    if arguments.html is not None:
        from wattshed.report.history_page import history_page

        write_result(arguments.html, history_page(history, arguments.by, cost))
    if arguments.csv is not None:
        write_result(arguments.csv, csv_of(statement))
    if arguments.json:
        period = {"since": iso_time(history.start_s), "until": iso_time(history.end_s)}
        print_json({**period, **json_of(statement)})
    elif arguments.html is None and arguments.csv is None:
        print(period_of(history))
        if not history.is_empty:
            print("", render_table(*cells_of(statement)), "", *remarks_on(statement), sep="\n")

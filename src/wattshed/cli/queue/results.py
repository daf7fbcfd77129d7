"""What jobs have printed: `logs`, and the metrics in it, `results`."""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial

from wattshed.cli.output import note, print_json, warn, write_result
from wattshed.cli.parsing import Parser
from wattshed.cli.queue.session import add_selection, check_exports, connect, selection_of
from wattshed.client import logs
from wattshed.client.connection import Connection
from wattshed.model.errors import WattshedError
from wattshed.model.text import counted, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import TextIO

    from wattshed.model.views import JobView

_FOLLOW_S = 0.2


def configure_logs(parser: Parser) -> None:
    parser.describe(_logs, "wattshed logs 12", "wattshed logs -f", "wattshed logs sweep --tail 3")
    add_selection(parser)
    parser.add_flag("-f --follow", "go on until the jobs end")
    parser.add_count("-n --tail", 0, 10**9, "only the last N lines of each")
    parser.add("--node", "NAME", "its output there (default: its first node)")


def configure_results(parser: Parser) -> None:
    parser.describe(
        _results, "wattshed results sweep", "wattshed results sweep --sort val_acc --csv sweep.csv"
    )
    add_selection(parser)
    parser.add("--sort", "METRIC", "best first; or by a grid's key, seconds or energy_j")
    parser.add_flag("--reverse", "the other way round")
    parser.add_csv()
    parser.add_json()


def follow_logs(
    connection: Connection,
    jobs: Sequence[JobView],
    out: TextIO,
    node: str | None = None,
    tail: int | None = None,
) -> list[JobView]:
    """Copy the jobs' logs to `out` until they end, and return the jobs as they ended."""
    size = os.get_terminal_size(out.fileno()) if out.isatty() and len(jobs) == 1 else None
    size = size if size and size.columns else None
    headed = _Headed(out, len(jobs) > 1)
    followers, failing = dict[tuple[int, str], logs.Follower](), set[int]()
    ended: dict[int, JobView] = {}
    left = jobs
    while True:
        for job in left:
            # Each node keeps the log of the attempts that it ran. A file at --output is someone
            # else's until the job starts.
            id, place = job["id"], job["attempt"] and (node or job["node"])
            if place and (id, place) not in followers:
                source = logs.source_of(connection, id, place)
                lines = tail if left is jobs else None
                followers[id, place] = logs.Follower(source, headed, size, lines)
            try:
                if place and job["state"] != "unreachable":
                    headed.job = job
                    followers[id, place].update(last=bool(job["ended_at"]))
                failing.discard(id)
            except WattshedError:
                if id in failing:
                    raise
                failing.add(id)  # Its node may have gone out of reach since we last asked.
            if job["ended_at"] and id not in failing:
                ended[id] = job
        if not (ids := [str(job["id"]) for job in left if job["id"] not in ended]):
            return [ended[job["id"]] for job in jobs]
        if len(ids) == 1 and not followers:
            left = connection.ask("wait", jobs=ids, until="started")
        else:
            left = connection.ask("wait", jobs=ids, timeout_s=_FOLLOW_S * (1 + len(ids) / 100))


class _Headed:
    """Where several logs go to one place, a heading says whose the next lines are."""

    def __init__(self, out: TextIO, is_shared: bool) -> None:
        self.job: JobView | None = None
        self.flush = out.buffer.flush
        self._out = out.buffer
        self._is_shared = is_shared
        self._last_id: int | None = None
        self._gap = b""

    def write(self, data: bytes, /) -> None:
        if data and self._is_shared and self.job and self.job["id"] != self._last_id:
            self._last_id, job = self.job["id"], self.job
            heading = printable(f"==> {job['id']} {job['name']} ({job['state']}) <==")
            self._out.write(self._gap + heading.encode() + b"\n")
        if data:
            self._out.write(data)
            self._gap = b"\n" if data.endswith(b"\n") else b"\n\n"


def _logs(arguments: argparse.Namespace) -> int:
    connection, selection = connect(), selection_of(arguments)
    jobs = connection.ask(
        "list", **selection | {"jobs": arguments.jobs or ["@"] * (not arguments.mine)}
    )
    if not jobs:
        note("No such jobs.")
    if arguments.follow:
        follow_logs(connection, jobs, sys.stdout, arguments.node, arguments.tail)
        return 0
    headed, silent, status = _Headed(sys.stdout, len(jobs) > 1), [], 0
    for headed.job in jobs:
        source = logs.source_of(connection, headed.job["id"], arguments.node)
        try:
            if not logs.copy(source, headed, arguments.tail):
                silent.append(headed.job)
        except WattshedError as error:
            if len(jobs) == 1:
                raise
            warn(str(error))
            status = 1
    if len(silent) == 1:
        note(f"job {silent[0]['id']} is {silent[0]['state']}, and has no output.")
    elif silent:
        note(f"{counted(len(silent), 'job')} have no output.")
    return status


def _results(arguments: argparse.Namespace) -> None:
    from wattshed.report.jobs import results

    check_exports(arguments)
    connection = connect()
    rows = connection.ask("results", **selection_of(arguments))
    tail = partial(logs.tail, connection)
    if faults := results.add_metrics(rows, partial(results.metrics_of, tail=tail)):
        warn(f"the metrics of {counted(len(faults), 'job')} are left out: {faults[0]}")
    is_table = not arguments.json and arguments.csv is None
    key = results.leading_metric(rows) if is_table else None
    if arguments.sort is not None:
        key = results.sort_key_named(rows, arguments.sort)
    highest_first = results.is_best_highest(rows, key or "") != arguments.reverse
    rows = results.ranked(rows, key, highest_first) if key else rows[:: -1 if highest_first else 1]
    if arguments.csv is not None:
        write_result(arguments.csv, results.results_csv(rows))
    if arguments.json:
        print_json(results.results_json(rows))
    elif is_table and not rows:
        note("No such jobs.")
    elif is_table:
        print(results.results_table(rows, key, highest_first))
        if not (faults or results.metric_names(rows)):
            note("No metrics have been printed. A job gives one with a line such as: loss=0.31")

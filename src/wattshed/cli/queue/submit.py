"""`submit`, `run` and `shell`: the commands that queue work."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence

from wattshed.cli.output import note, print_json, terminal_width
from wattshed.cli.parsing import Parser
from wattshed.cli.queue.session import add_job_options, connect, options_of
from wattshed.client.code import submit_drafts
from wattshed.client.connection import Connection
from wattshed.config.jobs.drafts import Drafter
from wattshed.config.jobs.options import flag_of
from wattshed.host.commands import INTERRUPTED
from wattshed.model.deadlines import format_near, format_time, from_iso
from wattshed.model.errors import BadInputError
from wattshed.model.text import counted, printable
from wattshed.model.units import format_duration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from wattshed.model.views import JobView

_REFRESH_S = 0.25


def configure_submit(parser: Parser) -> None:
    parser.describe(
        _submit,
        "wattshed submit --deadline 18:00 -- python train.py",
        "wattshed submit --gpus 2 --gpu-type A100 -- torchrun --nproc-per-node 2 train.py",
        "wattshed submit --grid lr=1e-3,1e-4 --group sweep -- python train.py --lr {lr}",
        usage="[options] [--] COMMAND...",
    )
    add_job_options(parser)
    parser.add_flag("--dry-run", "check and show, but queue nothing")
    parser.add_flag("--wait", "stream the output; pass on the status")
    parser.add_json()
    parser.add_command("run exactly as given, with no shell")


def configure_run(parser: Parser) -> None:
    parser.describe(_run, "wattshed run examples/digits.toml", "wattshed run --detach sweep.toml")
    parser.add("file", "JOBS.toml", "a file with a [[job]] table for each job")
    parser.add_flag("--detach", "print the ids and return at once")
    parser.add_flag("--dry-run", "check and show, but queue nothing")
    parser.add_json()


def configure_shell(parser: Parser) -> None:
    parser.describe(
        _shell,
        "wattshed shell --gpus 2",
        "wattshed shell --time 4h -- jupyter lab",
        usage="[options] [-- COMMAND...]",
    )
    add_job_options(parser, lambda option: option.shell)
    parser.add_command("default: your shell")


def _submit(arguments: argparse.Namespace) -> int:
    if not arguments.command:
        raise BadInputError("there is no command. Try: wattshed submit -- python train.py")
    drafter, connection = Drafter(flag_of), connect()
    drafts = drafter.draft(arguments.command, options_of(arguments))
    jobs = submit_drafts(connection, drafter, [("", drafts)], arguments.dry_run)
    _announce(jobs)
    if arguments.wait and not arguments.dry_run:
        return _stream(connection, jobs, arguments.json, bool(arguments.grid))
    _print_queued(jobs, arguments, as_list=bool(arguments.grid))
    return 0


def _run(arguments: argparse.Namespace) -> int:
    from wattshed.config.jobs.jobs_file import read_jobs_file

    drafter, connection = Drafter(), connect()
    batches = read_jobs_file(arguments.file, drafter)
    jobs = submit_drafts(connection, drafter, batches, arguments.dry_run)
    _announce(jobs)
    if arguments.detach or arguments.dry_run:
        _print_queued(jobs, arguments, as_list=True)
        return 0
    return _watch(connection, jobs, arguments.json)


def _shell(arguments: argparse.Namespace) -> int:
    from wattshed.client.attach import run_attached

    drafter, connection = Drafter(flag_of), connect()
    command = arguments.command or [os.environ.get("SHELL") or "/bin/sh"]
    (draft,) = drafter.draft(command, options_of(arguments))
    return _exit_status(run_attached(connection, drafter, draft, note, note))


def _announce(jobs: Sequence[JobView]) -> None:
    """Say how each deadline was understood, and when the jobs should run."""
    now_s = time.time()
    due: dict[str, list[tuple[str, float]]] = {}
    for name, deadline_s in ((j["name"], from_iso(j["deadline"])) for j in jobs if j["deadline"]):
        due.setdefault(format_time(deadline_s), []).append((name, deadline_s))
    for deadline, ((name, deadline_s), *others) in list(due.items())[:10]:
        whose = counted(1 + len(others), "job") if others else name
        left = format_duration(deadline_s - now_s)
        note(f"{whose}: deadline {deadline}, in {left}")
    if jobs[0]["id"] is not None and jobs[0]["state"] == "queued":
        note(f"{'jobs' if len(jobs) > 1 else 'job'} {_span(jobs)}: {_forecast(jobs, now_s)}")


def _forecast(jobs: Sequence[JobView], now_s: float) -> str:
    starts_s = [from_iso(job["expected_start"]) for job in jobs if job["expected_start"]]
    ranges = [list(map(from_iso, job["eta_range"])) for job in jobs if job["eta_range"]]
    bounds = [format_near(max(ends_s), now_s) for ends_s in zip(*ranges, strict=True)]
    has_range = len(ranges) == len(jobs) and bounds[0] != bounds[1]
    likely = f" (probably {bounds[0]} to {bounds[1]})" if has_range else ""
    if not starts_s:
        return f"{jobs[0]['reason']}; start and end unknown"
    start = "now" if min(starts_s) < now_s + 1 else f"at {format_near(min(starts_s), now_s)}"
    if not all(job["eta"] for job in jobs):
        return f"should start {start}; end unknown"
    end_s = max(from_iso(job["eta"]) for job in jobs if job["eta"])
    return f"should start {start} and end at about {format_near(end_s, now_s)}{likely}"


def _print_queued(jobs: Sequence[JobView], arguments: argparse.Namespace, as_list: bool) -> None:
    if arguments.json:
        print_json(jobs if as_list else jobs[0])
    elif arguments.dry_run:
        import shlex

        print("\n".join(printable(shlex.join(job["command"] or ())) for job in jobs))
        note(f"{counted(len(jobs), 'job')} would be queued.")
    else:
        print("\n".join(str(job["id"]) for job in jobs))


def _stream(connection: Connection, jobs: Sequence[JobView], as_json: bool, as_list: bool) -> int:
    """Show each job's output in turn. Ctrl-C cancels, as it would end the bare command."""
    from wattshed.cli.queue.results import follow_logs

    span = _span(jobs)
    try:
        out = sys.stderr if as_json else sys.stdout
        ended = [follow_logs(connection, [job], out)[0] for job in jobs]
    except KeyboardInterrupt:
        connection.ask("cancel", jobs=[span])
        note(f"cancelled job {span}")
        raise
    if as_json:
        print_json(ended if as_list else ended[0])
    return next(filter(None, map(_exit_status, ended)), 0)


def _watch(connection: Connection, jobs: Sequence[JobView], as_json: bool) -> int:
    from wattshed.report.jobs.batch import live_progress, summary_table

    span = _span(jobs)
    refresh_s = _REFRESH_S * (1 + len(jobs) / 200)
    try:
        with live_progress() as show:
            while not all(job["ended_at"] for job in jobs):
                show(jobs)
                jobs = connection.ask("wait", jobs=[span], timeout_s=refresh_s)
    except KeyboardInterrupt:
        note(f"Detached. The jobs go on. See: wattshed ls {span}")
        return INTERRUPTED
    if as_json:
        print_json(jobs)
    else:
        print(summary_table(jobs, terminal_width()))
    failed = [job for job in jobs if job["state"] != "done"]
    for job in failed[:10]:
        note(f"job {job['id']}: {job['reason'] or job['state']}. See: wattshed logs {job['id']}")
    return 1 if failed else 0


def _span(jobs: Sequence[JobView]) -> str:
    """One submission's ids follow each other."""
    return f"{jobs[0]['id']}-{jobs[-1]['id']}" if len(jobs) > 1 else str(jobs[0]["id"])


def _exit_status(job: JobView) -> int:
    if job["state"] == "done":
        return 0
    if (job["reason"] or "").partition(":")[0] != f"exit code {job['exit_code']}":
        note(f"job {job['id']} {job['state']}" + (f": {job['reason']}" if job["reason"] else ""))
    return int(job["exit_code"] or 1)

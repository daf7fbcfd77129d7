"""The steps of `wattshed power sweep`, its progress bar, and what it prints."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import msgspec

from wattshed.cli.output import check_outputs, note, paths_in, print_json, print_table, warn
from wattshed.cluster.this_node import this_node
from wattshed.config.home import Home
from wattshed.hardware import claims
from wattshed.hardware.knobs.client import Knobs, restore_orphans
from wattshed.hardware.probe import Probe
from wattshed.metering.sampler import Sampler
from wattshed.model.errors import BadInputError, WattshedError, located, suggestion
from wattshed.model.text import counted, printable, quoted
from wattshed.model.units import format_duration
from wattshed.sweep import outputs
from wattshed.sweep.analysis import analyse
from wattshed.sweep.design import Designer, Request
from wattshed.sweep.journal import Journal, default_folder
from wattshed.sweep.kernels.catalogue import FRAMEWORKS, KERNELS, PRECISIONS, SPELLINGS
from wattshed.sweep.records import KNOB_LABELS, THREADS, Results, Sweep, show_setting, show_value
from wattshed.sweep.run_meter import RunMeter
from wattshed.sweep.runner import Runner, Trial, shuffled
from wattshed.sweep.tables import FIGURES, point_table, subject_of
from wattshed.sweep.values import parse_values

_JOURNAL = "runs.jsonl"
_RESULTS = ("results.json", "results.csv", outputs.REPORT, "profile.json")


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


def run_sweep(arguments: argparse.Namespace, knob_options: dict[str, str]) -> int:
    request = _request(arguments, knob_options)
    if arguments.out:
        _check_folder(arguments.out, request.command)
    here = this_node(home := Home())
    settings, node = here.settings, here.settings.of_node(here.name)
    for outcome in restore_orphans():  # A cap that was left behind must not pass for the original.
        if outcome.outcome != "held":
            note(outcome.message)
    with closing(Probe()) as probe, Knobs() as knobs, ExitStack() as claimed:
        sampler = Sampler(probe.survey)
        designer = Designer(sampler.sample(), knobs, settings, node)
        sweep, gpus = designer.design(request)
        if arguments.dry_run:
            return _describe(sweep, request.repeats, designer.notes, arguments)
        claimed.enter_context(claims.take(claims.this_sweep(), [gpu.id for gpu in gpus]))
        designer.check_permission(sweep)
        folder = arguments.out or default_folder(sweep, request.repeats)
        with closing(Journal(folder, sweep, arguments.restart)) as journal:
            trials = shuffled(sweep, journal.missing(request.repeats), arguments.seed)
            _announce(sweep, request.repeats, len(trials), arguments.settle, designer.notes)
            meter = RunMeter(sampler, gpus)
            runner = Runner(sweep, gpus, meter, knobs, settings, node, arguments.settle)
            status = _make_runs(runner, trials, journal, folder)
        for outcome in knobs.release():
            if outcome.outcome != "restored":
                warn(outcome.message)
    slowdown = settings.max_slowdown if arguments.max_slowdown is None else arguments.max_slowdown
    results = analyse(
        sweep, journal.runs, max_slowdown=slowdown, complete=not status, notes=designer.notes
    )
    _finish(results, folder, home, arguments.json, already_said=designer.notes)
    return status or int(results.best.time is None)


def _request(arguments: argparse.Namespace, knob_options: dict[str, str]) -> Request:
    values = {}
    for option, knob in knob_options.items():
        if (text := getattr(arguments, knob)) is not None:
            with located(option):
                values[knob] = parse_values(knob, text)
    return Request(
        values=values,
        command=tuple(arguments.command),
        kernels=_names("--kernel", arguments.kernel, KERNELS),
        frameworks=_names("--framework", arguments.framework, FRAMEWORKS),
        precisions=_names("--precision", arguments.precision, PRECISIONS),
        devices=tuple(arguments.device or ()),
        repeats=arguments.repeat,
        duration_s=arguments.duration,
        scale=arguments.scale,
    )


def _check_folder(folder: str, command: Sequence[str]) -> None:
    """A sweep may replace what a sweep wrote, and no file of the user's."""
    paths = {name: os.path.join(folder, name) for name in (_JOURNAL, *_RESULTS)}
    for path in paths.values():
        check_outputs({"--out": path}, paths_in(command), prints=False)
        if os.path.isfile(path) and os.path.getsize(path) and not os.path.exists(paths[_JOURNAL]):
            raise BadInputError(
                f"--out would overwrite {path}, which no sweep wrote. Give it another folder."
            )


def _names(option: str, text: str | None, choices: Sequence[str]) -> tuple[str, ...]:
    names = []
    for word in () if text is None else text.split(","):
        plain = "".join(filter(str.isalnum, word.lower()))
        names.append(SPELLINGS.get(plain, plain))
        if names[-1] not in choices:
            raise BadInputError(
                f"{option}: there is no {quoted(word)}.{suggestion(plain, choices)} "
                f"The choices are: {', '.join(choices)}."
            )
    return tuple(choice for choice in choices if choice in names)


def _describe(sweep: Sweep, repeats: int, notes: list[str], arguments: argparse.Namespace) -> int:
    runs = len(sweep.workloads) * len(sweep.settings) * repeats
    _announce(sweep, repeats, runs, arguments.settle, notes)
    if arguments.json:
        print_json({"runs": runs, "sweep": msgspec.to_builtins(sweep)})
    return 0


def _announce(sweep: Sweep, repeats: int, left: int, settle_s: float, notes: list[str]) -> None:
    settings, workloads = len(sweep.settings), len(sweep.workloads)
    total = settings * workloads * repeats
    factors = [counted(settings, "setting"), counted(repeats, "repeat")]
    factors += [] if sweep.command else [counted(workloads, "kernel")]
    note(f"{counted(total, 'run')} of {subject_of(sweep)}: {' x '.join(factors)}.")
    for knob, values in sweep.values.items():
        note(f"  {KNOB_LABELS[knob]}: {', '.join(show_value(knob, one) for one in values)}")
    if left < total:
        more = f"{left:,} to go" if left else "add --restart to make them again"
        note(f"Resuming: {total - left:,} already made, {more}.")
    if sweep.duration_s and left:
        each_s = sweep.duration_s + settle_s * (set(sweep.values) != {THREADS})
        note(f"That takes about {format_duration(left * each_s)}, and time to compile.")
    for text in notes:
        note(text)


def _make_runs(runner: Runner, trials: list[Trial], journal: Journal, folder: str) -> int:
    """Returns the exit status of whatever stopped it early, or 0."""
    try:
        with (
            _stopping_on_signals(),
            open(os.path.join(folder, "output.log"), "a+b", buffering=0) as log,
            _progress(len(trials)) as starting,
            closing(runner.run(trials, log, starting)) as runs,
        ):
            for run in runs:
                journal.add(run)
    except (_Stopped, WattshedError) as stop:
        why = f"{stop} " if isinstance(stop, WattshedError) else ""
        note(f"{why}Stopped. The same command goes on from here.")
        return stop.exit_status
    return 0


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        for each in before:  # One is enough: a second must not cut the clearing up short.
            signal.signal(each, lambda *_: None)
        raise _Stopped(number)

    heeded = [signal.SIGINT, signal.SIGTERM]
    heeded += [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup
    before = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Trial], None]]:
    """It is redrawn only between runs, so that drawing it is never measured."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
    from rich.progress import TimeRemainingColumn as Remaining

    columns = BarColumn(), MofNCompleteColumn(), Remaining(), TextColumn("{task.description}")
    on_terminal = sys.stderr.isatty()
    with Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        disable=not on_terminal,
        speed_estimate_period=float("inf"),
    ) as bar:
        task, started = bar.add_task("", total=total), iter(range(total))

        def starting(trial: Trial) -> None:
            done, what = next(started), f"{trial.workload} at {show_setting(trial.setting)}"
            bar.update(task, completed=done, description=what, refresh=True)
            if not on_terminal:
                note(f"[{done + 1}/{total}] {what}")

        yield starting


def _finish(
    results: Results, folder: str, home: Home, as_json: bool, already_said: list[str]
) -> None:
    if as_json:
        print_json(msgspec.to_builtins(results))
    elif results.points:
        print_table(*point_table(results.points), right=FIGURES)
        print()
        for advice in results.recommendations:
            print(printable(f"{advice.workload}: {advice.text}" if advice.kernel else advice.text))
    sys.stdout.flush()
    for text in results.notes[len(already_said) :]:
        note(text)
    outputs.write_results(folder, results)
    note(f"Wrote {os.path.join(folder, outputs.REPORT)}, with results.json and results.csv.")
    try:
        saved = results.complete and outputs.save_profile(folder, results, home)
        if saved and outputs.is_own_queue(home):
            note("The queue now has this command's profile, for jobs from this directory.")
        elif saved:
            note(f"To have the queue use it, submit with: --profile {saved}")
    except (WattshedError, OSError) as error:
        warn(f"the queue did not get this command's profile: {error}")

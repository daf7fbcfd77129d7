"""`wattshed measure`: `time`, for joules."""

import argparse
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import msgspec

from wattshed.cli.output import check_outputs, note, paths_in, print_json, warn
from wattshed.cli.parsing import Parser
from wattshed.hardware.probe import Probe
from wattshed.hardware.visible import CUDA_ORDER, named_gpus, order_in_doubt, visible_gpus
from wattshed.metering.command import Ended, Trace, measure_command, measure_idle
from wattshed.metering.sampler import Sampler
from wattshed.metering.window import Result, Window, warnings_about
from wattshed.model.errors import BadInputError
from wattshed.model.measurements.energy import known_sum
from wattshed.model.measurements.readings import GpuReading, Reading
from wattshed.model.units import UNKNOWN, format_energy, format_power, parse_duration
from wattshed.report.table import render_fields, render_table


def configure(parser: Parser) -> None:
    parser.describe(
        _run,
        "wattshed measure -- python train.py",
        "wattshed measure --idle 5s --csv watts.csv -- python train.py",
        usage="[options] [--] COMMAND...",
    )
    parser.add_devices("count", "those visible")
    idle = "first measure the idle draw for so long, and also report the energy above it"
    parser.add("--idle", "DURATION", idle, parse_duration)
    parser.add_output("--csv", "write the watts over time")
    parser.add_json()
    parser.add_command("the command to run, with its arguments")


def _run(arguments: argparse.Namespace) -> int:
    if not (command := arguments.command):
        raise BadInputError("give a command to measure: wattshed measure -- python train.py")
    check_outputs({"--csv": arguments.csv}, paths_in(command), prints=arguments.json)
    with closing(Probe()) as probe:
        sampler = Sampler(probe.survey)
        first = sampler.sample()
        gpus, environment = _choose_gpus(first, arguments.device)
        with _trace_file(arguments.csv, Window(first, gpus).columns) as trace:
            idle = measure_idle(sampler, gpus, arguments.idle) if arguments.idle else None
            ended = measure_command(
                command, environment, sampler, gpus, output_to_stderr=arguments.json, trace=trace
            )
    exit_code = ended.status if ended.status >= 0 else 128 - ended.status
    warnings = _warnings(first, ended)
    if arguments.json:
        print_json({"exit_code": exit_code, **_as_json(ended.result, idle), "warnings": warnings})
    else:
        note(_as_text(ended.result, idle, gpus))
    for warning in warnings:
        warn(warning)
    if ended.status == -signal.SIGINT and not arguments.json:
        # A shell leaves its loop only if the command itself died of Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return exit_code


def _choose_gpus(
    first: Reading, names: Sequence[str] | None
) -> tuple[list[GpuReading], dict[str, str]]:
    environment = dict(os.environ)
    if names is not None:
        return named_gpus(first.gpus, names), environment
    if order_in_doubt(first.gpus, environment):
        environment[CUDA_ORDER] = "PCI_BUS_ID"
        note(f"Setting {CUDA_ORDER}=PCI_BUS_ID, so that the GPUs used are the ones measured.")
    return visible_gpus(first.gpus, environment), environment


@contextmanager
def _trace_file(path: str | None, columns: list[str]) -> Iterator[Trace | None]:
    if path is None:
        yield None
        return
    file = open(path, "w")  # noqa: SIM115 - a full disk must not end the command, so see below

    def write(seconds: float, watts: dict[str, float]) -> None:
        cells = (f"{watts[column]:.1f}" if column in watts else "" for column in columns)
        with suppress(OSError):
            print(f"{seconds:.3f}", *cells, sep=",", file=file)

    try:
        print("seconds", *(f"{column}_w" for column in columns), sep=",", file=file)
        yield write
    finally:
        try:
            file.close()
        except OSError as error:
            warn(f"the trace in {path} is incomplete: {error.strerror}.")


def _warnings(first: Reading, ended: Ended) -> list[str]:
    warnings = [first.driver_fault or "", *warnings_about(ended.result)]
    warnings += [hint for hint in first.hints if not hint.startswith("GPU ")]
    if set(ended.result.energy_source.values()) <= {None, "estimated"}:
        warnings.append("no energy sensor could be read, so this is an estimate from CPU time.")
    return list(filter(None, warnings))


def _idle_w(idle: Result) -> dict[str, float | None]:
    return {part.id: None if part.source == "estimated" else part.power_w for part in idle.devices}


def _above_idle_j(result: Result, idle: Result) -> float | None:
    idle_w = known_sum(watts for key, watts in _idle_w(idle).items() if key != "platform")
    if result.energy_j is None or idle_w is None:
        return None
    return result.energy_j - idle_w * result.seconds


def _as_json(result: Result, idle: Result | None) -> dict[str, object]:
    fields = msgspec.to_builtins(result)
    for device in fields["devices"]:
        device["idle_w"] = idle and _idle_w(idle).get(device["id"])
    return {**fields, "energy_above_idle_j": idle and _above_idle_j(result, idle)}


def _as_text(result: Result, idle: Result | None, gpus: Sequence[GpuReading]) -> str:
    indices = {gpu.id: f"gpu{gpu.index} " for gpu in gpus}
    header = ["DEVICE", "ENERGY", "POWER", "PEAK", *(["IDLE"] if idle else []), "SOURCE"]
    rows = [
        [
            indices.get(part.id, "") + part.name,
            format_energy(part.energy_j),
            format_power(part.power_w),
            format_power(part.peak_w),
            *([format_power(_idle_w(idle).get(part.id))] if idle else []),
            (part.source or UNKNOWN) + (", not in the total" if part.kind == "platform" else ""),
        ]
        for part in result.devices
    ]
    estimated = "estimated" in result.energy_source.values()
    totals = [
        ("time", f"{result.seconds:.2f} s"),
        ("energy", format_energy(result.energy_j) + (" (includes an estimate)" * estimated)),
        ("above idle", format_energy(_above_idle_j(result, idle)) if idle else None),
        ("mean power", format_power(result.power_w)),
        ("energy x time", None if result.edp is None else f"{result.edp:.4g} J s"),
    ]
    return f"\n{render_table(header, rows, right=header[1:-1])}\n\n{render_fields(totals)}"

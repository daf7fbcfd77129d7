"""The `wattshed` command: find the subcommand, run it, and turn errors into exit statuses."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from wattshed import __version__
from wattshed.cli.output import note
from wattshed.cli.parsing import Parser
from wattshed.host.commands import run_command, uncollected
from wattshed.model.errors import BadInputError, WattshedError, suggestion
from wattshed.model.text import quoted

# Each command's "module:function" in this package, and its line of help. The function fills in a
# `Parser`. The module is imported only when the command runs.
COMMANDS: dict[str, tuple[str, str]] = {
    "submit": ("queue.submit:configure_submit", "queue a command, and print its job's id"),
    "run": ("queue.submit:configure_run", "queue a file of jobs, and show them to their end"),
    "shell": ("queue.submit:configure_shell", "hold GPUs for a shell or a notebook"),
    "ls": ("queue.watch:configure_ls", "list the jobs"),
    "show": ("queue.watch:configure_show", "show all about one job"),
    "logs": ("queue.results:configure_logs", "print the output of jobs"),
    "results": ("queue.results:configure_results", "compare jobs by the metrics that they printed"),
    "wait": ("queue.watch:configure_wait", "wait for jobs, and succeed only if they all did"),
    "plan": ("queue.watch:configure_plan", "show the coming schedule as a timeline"),
    "explain": ("queue.watch:configure_explain", "say why a job waits, or runs where it does"),
    "cancel": ("queue.change:configure_cancel", "end jobs, with every process that they started"),
    "retry": ("queue.change:configure_retry", "run failed, cancelled or lost jobs again"),
    "requeue": ("queue.change:configure_requeue", "stop running jobs, and queue them again"),
    "edit": ("queue.change:configure_edit", "change the options of jobs that have not ended"),
    "hold": ("queue.change:configure_hold", "keep queued jobs back, or suspend one"),
    "release": ("queue.change:configure_release", "let held or suspended jobs go on"),
    "devices": ("queue.watch:configure_devices", "list the devices, and what is on them"),
    "top": ("queue.live:configure_top", "a live view of devices, watts, jobs and deadlines"),
    "web": ("queue.live:configure_web", "the live view in a browser, and Prometheus metrics"),
    "report": (
        "queue.report:configure",
        "kWh, cost and CO2 by job, group, user or node, with charts",
    ),
    "drain": ("queue.admin:configure_drain", "start no more jobs on a node or device"),
    "resume": (
        "queue.admin:configure_resume",
        "put a drained or quarantined device back in service",
    ),
    "reserve": ("queue.reserve:configure", "set GPUs aside for some users between two times"),
    "doctor": ("queue.admin:configure_doctor", "say what is wrong, and what to do about it"),
    "prune": (
        "queue.admin:configure_prune",
        "delete old jobs and their logs, keeping their energy",
    ),
    "daemon": ("queue.daemon:configure", "start, stop or install the daemon"),
    "cluster": ("queue.cluster:configure", "make one queue of several machines"),
    "slurm": ("queue.slurm:configure", "write sbatch, srun and Slurm's other commands"),
    "measure": ("tools.measure:configure", "run a command, and report its time and energy"),
    "power": ("tools.power:configure", "allow power control, find the best setting, or restore"),
    "predict": ("tools.predict:configure", "predict a model's time, energy and memory on any GPU"),
    "occupancy": (
        "tools.occupancy:configure",
        "work out a kernel's occupancy, or read a profile's",
    ),
    "load": ("tools.load:configure", "measure an inference server's latency and energy"),
    "serve": (
        "tools.serve:configure",
        "serve the same traffic with less energy, or serve an ONNX file",
    ),
    "simulate": ("tools.simulate:configure", "run a workload on a virtual cluster"),
    "completion": ("completion:configure", "print a shell's completion script"),
}
# Words that people try, and that spelling alone would send to the wrong command or to none.
_MEANT = {
    **{action: f"power {action}" for action in ("setup", "sweep", "restore")},
    **dict.fromkeys(("list", "ps", "queue", "status"), "ls"),
    **dict.fromkeys(("kill", "rm", "stop"), "cancel"),
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)), _fail)


def _fail(error: WattshedError) -> int:
    note(f"wattshed: {error}")
    return error.exit_status


def build_parser(name: str) -> Parser:
    target, summary = COMMANDS[name]
    module, function = target.split(":")
    parser = Parser(summary, prog=f"wattshed {name}")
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
    # Imports make no garbage, and looking for some among them is a sixth of `measure`'s start-up.
    with uncollected():
        arguments = build_parser(words[0]).parse_args(words[1:])
        gc.freeze()
    return arguments.run(arguments) or 0


def _overview() -> str:
    width = max(map(len, COMMANDS))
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

"""Starts a script where it can do no harm, and waits for its step. No torch here."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Sequence

import msgspec
from msgspec import Struct

import wattshed
from wattshed.host.programs import python_command
from wattshed.model.errors import BadInputError, WattshedError
from wattshed.model.text import printable, quoted, shorten
from wattshed.model.units import format_duration
from wattshed.predict.graph import Graph

_TAIL_LINES, _TAIL_WIDTH = 5, 200
_LAUNCHERS = re.compile(r"torchrun|accelerate|deepspeed|mpirun|srun|torch\.distributed\..*")
_WORKAROUND = "To predict without running it, give the model itself: file.py:factory."
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "PYTHONUNBUFFERED": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# The script's Python may have no wattshed. Ours comes last on its path, and only while we load.
_START = """
import sys
ours = sys.argv.pop(1).splitlines()
sys.path += ours
from wattshed.predict.script.tracer import main
sys.path.reverse()
for folder in ours:
    sys.path.remove(folder)
sys.path.reverse()
main(*sys.argv[1:])
"""


class Traced(Struct, frozen=True, omit_defaults=True):
    """What comes back: a step, or else why there is none. `doubts` are about `steps`."""

    graph: Graph | None = None
    accumulate: int = 1
    steps: int | None = None
    warnings: list[str] = []
    doubts: list[str] = []
    problem: str | None = None
    unprotected: str | None = None


def trace_script(
    command: Sequence[str], time_limit_s: float, before_ampere: bool = False
) -> tuple[Graph, Traced]:
    python, words = _as_python(command)
    ours = "\n".join(os.path.dirname(module.__path__[0]) for module in (wattshed, msgspec))
    with tempfile.TemporaryFile() as answer:
        descriptor = str(answer.fileno())
        inside = [*python, "-c", _START, ours, descriptor, str(int(before_ampere)), *words]
        sandbox = python_command("wattshed.predict.script.sandbox", descriptor, *_folders(words))
        status, tail = _run([*sandbox, "--", *inside], answer.fileno(), time_limit_s)
        answer.seek(0)
        traced = msgspec.json.decode(answer.read() or b"{}", type=Traced)
    if traced.graph:
        return traced.graph, traced
    if traced.unprotected:
        raise WattshedError(
            "the script was not run, since it could not be kept from changing files and reaching "
            f"the network ({traced.unprotected}). That needs Linux 5.12 with user namespaces, "
            f"which Docker and Ubuntu's AppArmor forbid by default. {_WORKAROUND}"
        )
    if status is None:
        problem = (
            f"it took no two optimizer steps in {format_duration(time_limit_s)}. "
            "Give it less data to prepare, or raise --time-limit."
        )
    else:
        problem = traced.problem or f"its Python ended with status {status}. {_WORKAROUND}"
    raise BadInputError(f"the script cannot be traced: {problem}{tail}")


def _run(command: list[str], descriptor: int, time_limit_s: float) -> tuple[int | None, str]:
    """Its exit status, or None if time ran out, and the end of what it printed."""
    lines: deque[bytes] = deque(maxlen=_TAIL_LINES)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | _VARIABLES,
        pass_fds=[descriptor],
        start_new_session=True,
    ) as process:
        reader = threading.Thread(target=lines.extend, args=[process.stdout])
        reader.start()
        try:
            status = process.wait(time_limit_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.kill()
            reader.join()
    shown = (line.decode(errors="replace").strip().rpartition("\r")[2] for line in lines)
    tail = "".join(f"\n  {printable(shorten(line, _TAIL_WIDTH))}" for line in shown if line)
    return status, f"\nThe last that it printed:{tail}" if tail else ""


def _as_python(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """The interpreter with its own options, and then a file or -m and a module, with arguments."""
    program, *words = command
    started = words[1] if words[1:] and words[0] == "-m" else os.path.basename(program)
    if _LAUNCHERS.fullmatch(started):
        raise BadInputError(
            "predict traces one process on one GPU. Leave the launcher out: -- python train.py"
        )
    path = shutil.which(program)
    if program.endswith(".py") and not path:
        program, path, words = "python", sys.executable, list(command)
    if not path:
        raise BadInputError(f"there is no program {quoted(program)}.")
    if not re.fullmatch(r"python[\d.]*t?", os.path.basename(program)):
        return _as_python([_interpreter_of(path), path, *words])
    options: list[str] = []
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c", "-"):
        count = 2 if words[0] in ("-W", "-X") else 1
        options, words = options + words[:count], words[count:]
    if not words or words in (["-m"], ["-c"]) or words[0] == "-":
        raise BadInputError("name the script, as in: wattshed predict -- python train.py")
    if words[0] not in ("-m", "-c") and not os.path.exists(words[0]):
        raise BadInputError(f"there is no script {quoted(words[0])}.")
    return [path, *options], words


def _interpreter_of(path: str) -> str:
    with open(path, "rb") as file:
        found = re.match(rb"#!\s*(?:\S*env\s+)?(\S*python[\d.]*)\s", file.readline(256))
    if not found:
        raise BadInputError(
            f"{quoted(os.path.basename(path))} is not Python. Give the Python command that it "
            "runs, as in: wattshed predict -- python train.py"
        )
    return os.fsdecode(found[1])


def _folders(words: Sequence[str]) -> list[str]:
    """Where a script is likely to write."""
    usual = [".", "~", tempfile.gettempdir(), "/tmp", "/var/tmp"]
    variables = [os.environ.get(name, ".") for name in ("HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME")]
    named = [word.rpartition("=")[2] for word in words if "/" in word]
    folders = set(map(_nearest_folder, (*usual, *variables, *named))) - {"/"}
    return [folder for folder in folders if not folder.startswith(("/proc", "/sys", "/dev"))]


def _nearest_folder(path: str) -> str:
    path = os.path.realpath(os.path.expanduser(path))
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path

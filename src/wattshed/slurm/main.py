"""Run one of the commands, and turn errors into Slurm's exit statuses."""

import gc
import sys
from functools import partial
from importlib import import_module

from wattshed import __version__
from wattshed.host.commands import run_command, uncollected
from wattshed.model.errors import WattshedError
from wattshed.model.text import printable
from wattshed.slurm.getopt import HelpWantedError, UsageError

COMMANDS = ("sbatch", "srun", "squeue", "scancel", "sacct", "sinfo", "scontrol", "salloc")
# The release of Slurm that the commands are compared with. Clients read it from --version.
SLURM_VERSION = "22.05.8"
_QUEUEING = ("sbatch", "srun", "salloc")


def main(name: str) -> int:
    return run_command(partial(_dispatch, name, sys.argv[1:]), partial(_fail, name))


def _dispatch(name: str, words: list[str]) -> int:
    """Each command is a function of its name, in a module of its name."""
    if words in (["-V"], ["--version"]):
        print(f"slurm {SLURM_VERSION}")
        remark(f"These are the commands of wattshed {__version__}.")
        return 0
    with uncollected():
        module = import_module(f"wattshed.slurm.commands.{'srun' if name == 'salloc' else name}")
        gc.freeze()
    try:
        return getattr(module, name)(words) or 0
    except HelpWantedError as wanted:
        print(f"{name}, from wattshed. See docs/reference/slurm.md. It takes:\n{wanted}")
        return 0


def _fail(name: str, error: WattshedError) -> int:
    remark(f"{name}: error: {error}")
    return 255 if isinstance(error, UsageError) and name in _QUEUEING else 1


def remark(message: str) -> None:
    """Clients take anything on standard output for a result."""
    if sys.stderr:
        print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    remark(f"wattshed: warning: {message}")

"""Writing the commands into a folder."""

import os
import shutil
import sys
from pathlib import Path

from wattshed.host.files import read_or_empty, write_atomically
from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted
from wattshed.slurm.main import COMMANDS

_MARK = "# Written by: wattshed slurm install"
_MOST_INTERPRETER_BYTES = 250  # The kernel reads 256 bytes of a `#!` line.


def install(folder: Path) -> None:
    """All of them or, if that would replace or hide another program, none."""
    python = sys.executable
    if len(python.split()) > 1 or len(os.fsencode(python)) > _MOST_INTERPRETER_BYTES:
        raise BadInputError(
            f"{quoted(python)} cannot stand in a #! line. Install wattshed at a shorter path, "
            "with no spaces."
        )
    for name in COMMANDS:
        if os.path.lexists(folder / name) and not _is_ours(folder / name):
            raise BadInputError(f"{folder / name} is not wattshed's. Name another folder.")
        if (found := shutil.which(name)) and not _is_ours(Path(found)):
            raise BadInputError(
                f"{found} is not wattshed's, and ours would hide it. If that Slurm is no longer "
                "in use, uninstall it or take it off PATH first."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name in COMMANDS:
        lines = f"#!{python} -EP", _MARK, "from wattshed.slurm.main import main", ""
        text = "\n".join(lines) + f'\nraise SystemExit(main("{name}"))\n'
        write_atomically(str(folder / name), os.fsencode(text))
        (folder / name).chmod(0o755)


def _is_ours(path: Path) -> bool:
    return path.is_file() and _MARK.encode() in read_or_empty(str(path), 1024)

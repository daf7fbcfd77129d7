"""Where a command writes: results to standard output, remarks to standard error, and files."""

import json
import os
import re
import stat
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

from wattshed.model.errors import BadInputError
from wattshed.model.text import printable, quoted

STANDARD_OUTPUT = "-"


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None, allow_nan=False))


def print_result(as_json: bool, value: object, text: str) -> None:
    if as_json:
        print_json(value)
    else:
        print(text)


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str]
) -> None:
    """For a table that a page shows too. In a terminal, headings are capitals, units apart."""
    from wattshed.report.table import render_table

    def capitals(heading: str) -> str:
        words, bracket, unit = heading.partition("(")
        return words.upper() + bracket + unit

    header, right = list(map(capitals, header)), set(map(capitals, right))
    print(render_table(header, rows, right=right, width=terminal_width()))


def write_result(path: str, text: str) -> None:
    """`path` has passed `writable_file`, or stands for standard output."""
    if path == STANDARD_OUTPUT:
        sys.stdout.buffer.write(text.encode())
    else:
        with open(path, "w", encoding="utf-8", newline="") as file:
            file.write(text)
        note(f"Wrote {path}.")


def note(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def terminal_width() -> int | None:
    """The columns of standard output, or None for a pipe or file, where nothing is cut to fit."""
    try:
        return os.get_terminal_size().columns or None
    except OSError:
        return None


def writable_file(path: str) -> str:
    """Checked now, and not after minutes of work."""
    if path == STANDARD_OUTPUT:
        raise BadInputError("give a file, since standard output is in use.")
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder):
        cause = f"there is no folder {quoted(folder)}"
    elif os.path.isdir(path or "."):
        cause = "it is a folder"
    elif not os.access(path if os.path.exists(path) else folder, os.W_OK):
        cause = "permission is denied"
    else:
        return path
    raise BadInputError(f"{quoted(path)} cannot be written: {cause}.")


def check_outputs(
    outputs: Mapping[str, str | None], inputs: Iterable[str | None], *, prints: bool = True
) -> None:
    """Refuse an output, given by its option, that is an input or another output by any name.

    `prints` says that the command also writes to standard output, which may be a file.
    """
    written = {"standard output": "/dev/stdout"} if prints else {}
    if not (asked := {option: path for option, path in outputs.items() if path}):
        return
    read = {_identity(path): path for path in inputs if path}
    writers: dict[object, str] = {}
    for option, path in (written | asked).items():
        if (file := _identity(path)) is None:
            continue
        if file in read and option in asked:
            raise BadInputError(
                f"{option} would overwrite {printable(read[file])}, which this command uses. "
                "Give it another name."
            )
        if (first := writers.setdefault(file, option)) != option:
            raise BadInputError(f"{first} and {option} need a file each. Both are {quoted(path)}.")


def paths_in(command: Sequence[str]) -> set[str]:
    """Whatever may name a file of a user's command, also in `--data=x` or a shell's script."""
    parts = (part for word in command for part in re.split(r"""[\s=,;&|<>()'"]+""", word))
    return {"/dev/stdin", *command, *(word.partition("=")[2] for word in command), *parts}


def _identity(path: str) -> tuple[int, int] | str | None:
    """Equal for all names of one file, made yet or not. None for a pipe, device or folder."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return os.path.realpath(path)
    except (OSError, ValueError):
        return None
    return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None

"""From a command and its options to job specifications, checked as the user who submits them.

A draft is the JSON form of a `JobSpec`. Plain dictionaries keep msgspec, whose import would add
half again to its cost, off the path of `submit`.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from wattshed.config.grid import expand_grid, fill
from wattshed.config.home import MAX_REQUEST_BYTES
from wattshed.config.options import Fields, packed, read_name, read_options
from wattshed.host.git import git_state
from wattshed.model.errors import BadInputError, located
from wattshed.model.text import legible, quoted, shorten, unpack

_MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # The kernel's MAX_ARG_STRLEN.
_INTERPRETERS = r"python[\d.]*|bash|sh|torchrun|julia|Rscript"


class Bulk:
    """One submission's size so far. A grid or `[defaults]` multiplies a command or a profile."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, size_bytes: int) -> None:
        self._bytes += size_bytes
        if self._bytes > MAX_REQUEST_BYTES:
            raise BadInputError(
                f"the jobs come to more than the limit of {MAX_REQUEST_BYTES >> 20} MiB. "
                "Submit fewer at once."
            )


class Drafter:
    """Makes drafts in one environment, asking git and the file system each question once."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        given = os.environ if environment is None else environment
        self.environment = read_variables(given)
        self._umask = _umask()
        self._git: dict[bytes, dict[str, str | None] | None] = {}
        self._programs: set[tuple[str, bytes, str]] = set()

    def draft(
        self,
        command: object,
        options: Mapping[str, object],
        spell: Callable[[str], str] = str,
        bulk: Bulk | None = None,
    ) -> list[Fields]:
        """One draft for each point of the `grid` option, or a single one without it."""
        options = dict(options)
        words = _read_command(command)
        with located(spell("env")):
            variables = read_variables(options.pop("env", None) or {})
        with located(spell("directory")):
            directory = _read_directory(options.pop("directory", None))
        if os.path.realpath(unpack(self.environment.get("PWD", ""))) != directory:
            variables.setdefault("PWD", packed(directory))
        grid = options.pop("grid", None)
        fields = read_options(options, spell)
        with located(spell("grid")):
            points = expand_grid(grid, [*words, *variables.values()])
        if grid and "name" in fields and "group" not in fields:
            fields |= _as_group(str(fields["name"]))
        if fields.get("max_running") and not grid and "group" not in fields:
            raise BadInputError(f"{spell('max_running')} needs {spell('group')} or a grid.")
        fields.setdefault("name", _default_name(words))
        fields |= {"directory": packed(directory), "umask": self._umask}
        fields["git"] = self._git_state(directory)
        drafts, shared_bytes, bulk = [], len(repr(fields)), bulk or Bulk()
        for point in points:
            drafts.append(draft := _at_point(fields, words, variables, point))
            self._check(draft, directory, spell)
            bulk.add(shared_bytes + len(repr(draft["command"])) + len(repr(draft["variables"])))
        return drafts

    def _git_state(self, directory: bytes) -> dict[str, str | None] | None:
        if directory not in self._git:
            self._git[directory] = git_state(directory, os.environb)
        return self._git[directory]

    def _check(self, draft: Fields, directory: bytes, spell: Callable[[str], str]) -> None:
        command, variables = draft["command"], draft["variables"]
        assert isinstance(command, list) and isinstance(variables, dict)
        if any(len(unpack(word)) > _MAX_ARGUMENT_BYTES for word in command):
            raise BadInputError("an argument is longer than the system's limit of 128 KiB.")
        search_path = variables.get("PATH", self.environment.get("PATH", os.defpath))
        if (command[0], directory, search_path) not in self._programs:
            _check_program(command[0], directory, search_path)
            self._programs.add((command[0], directory, search_path))
        if "output" in draft:
            with located(spell("output")):
                draft["output"] = read_output(str(draft["output"]), directory)


def read_variables(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise BadInputError('should be a table, as in {SEED = "1"}.')
    variables = {packed(name): packed(_plain(value)) for name, value in given.items()}
    for name in variables:
        if "=" in name or not name:
            raise BadInputError(f"{quoted(name)} cannot be a variable's name.")
    return variables


def read_output(output: str, directory: bytes) -> str:
    path = os.path.normpath(os.path.join(directory, expanded(unpack(output))))
    folder = os.path.dirname(path)
    if os.path.isdir(path):
        raise BadInputError(f"{quoted(os.fsdecode(path))} is a folder. Name a file in it.")
    if not os.path.isdir(folder):
        raise BadInputError(f"the folder {quoted(os.fsdecode(folder))} does not exist.")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise BadInputError(f"you may not write {quoted(os.fsdecode(path))}.")
    return packed(path)


def expanded(path: bytes) -> bytes:
    """Given bytes, `expanduser` fails on a user's name that is not ASCII."""
    return os.fsencode(os.path.expanduser(os.fsdecode(path)))


def _plain(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


def _read_command(command: object) -> list[str]:
    with located("command"):
        if isinstance(command, str):
            import shlex

            if len(command) > _MAX_ARGUMENT_BYTES:  # shlex takes time by the square of a word.
                raise BadInputError("as one string, the limit is 128 KiB. Give a list of words.")
            try:
                command = shlex.split(command.replace("\\\n", ""))
            except ValueError as error:
                raise BadInputError(f"{quoted(command)} cannot be split: {error}.") from None
        if command is not None and not isinstance(command, list | tuple):
            raise BadInputError(f"{quoted(command)} should be a list of words, or a string.")
        words = [packed(_plain(word)) for word in command or ()]
    if not words:
        raise BadInputError("there is no command to run.")
    return words


def _read_directory(given: object) -> bytes:
    try:
        chosen = os.getcwdb() if given is None else unpack(packed(given))
        directory = os.path.abspath(expanded(chosen))
    except FileNotFoundError:
        raise BadInputError("the current directory no longer exists.") from None
    if not os.path.isdir(directory):
        raise BadInputError(f"{quoted(os.fsdecode(directory))} is not a directory.")
    if not os.access(directory, os.X_OK):
        raise BadInputError(f"you may not enter {quoted(os.fsdecode(directory))}.")
    return directory


def _check_program(program: str, directory: bytes, search_path: str) -> None:
    name = unpack(program)
    folders = [b""] if b"/" in name else unpack(search_path).split(b":")
    paths = [os.path.join(directory, folder, name) for folder in folders]
    found = [path for path in paths if os.path.isfile(path)]
    if any(os.access(path, os.X_OK) for path in found):
        return
    shown = quoted(legible(program))
    if found:
        raise BadInputError(f"the command {shown} is not executable. Try: chmod +x {shown}")
    if re.search(r"[\s|&;<>]", program):
        hint = f" To run it in a shell, use: sh -c {shown}"
    elif "=" in program:
        hint = f" To set a variable, put env before {shown}."
    elif os.path.isfile(os.path.join(directory, name)):
        hint = f' Put its interpreter or "./" before {shown}.'
    else:
        hint = ""
    raise BadInputError(f"the command {shown} was not found.{hint}")


def _default_name(words: Sequence[str]) -> str:
    """The program's name, or its script's where the program is an interpreter."""
    name = os.path.basename(words[0])
    if re.fullmatch(_INTERPRETERS, name) and "-c" not in words[1:3]:
        scripts = (word for word in words[1:] if re.search(r"\.(py|sh|jl|R)$", word))
        name = words[2] if words[1:2] == ["-m"] and words[2:] else next(scripts, name)
    return shorten(legible(os.path.basename(name)), 60).strip() or "job"


def _as_group(name: str) -> Fields:
    """A named grid is a group of that name, where the name can be one."""
    try:
        return {} if "{" in name else read_options({"group": name})
    except BadInputError:
        return {}


def _at_point(
    fields: Fields, words: list[str], variables: dict[str, str], point: dict[str, str]
) -> Fields:
    draft = fields | {
        "command": [fill(word, point) for word in words],
        "variables": {name: fill(value, point) for name, value in variables.items()},
    }
    if point:
        name = fill(str(fields["name"]), point)
        if name == fields["name"]:
            name += f"[{','.join(f'{key}={value}' for key, value in point.items())}]"
        draft["name"] = read_name(shorten(legible(name), 200))
        draft |= {key: fill(str(draft[key]), point) for key in ("output", "on_end") if key in draft}
    return draft


def _umask() -> int:
    # Reading it with os.umask would change it for a moment, under the caller's other threads.
    with open("/proc/self/status", "rb") as status:
        return next((int(line.split()[1], 8) for line in status if line[:6] == b"Umask:"), 0o022)

"""The table of a job's options, with a reader for each.

The command line, jobs files, service files, `Client` and the daemon's `edit` all go by it. A new
option is a row here, a field of `JobSpec`, and the code that uses the field.
"""

import os
import re
import time
from collections.abc import Callable, Mapping
from functools import partial

from wattshed.config.jobs.grid import read_axes
from wattshed.config.jobs.placeholders import check_placeholders, fill_in, texts_of
from wattshed.config.values import (
    packed,
    packed_word,
    read_duration,
    read_events,
    read_positive_duration,
)
from wattshed.model.errors import BadInputError, located, suggestion
from wattshed.model.jobs.signals import read_signal_name
from wattshed.model.text import quoted
from wattshed.model.units import parse_percent, parse_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Fields = dict[str, "Any"]
Reader = Callable[[object], object]
GOALS = ("balanced", "time", "energy")
# The latest point at which `edit` may change an option. To `retry`, a job is waiting.
NEVER, WAITING, RUNNING = range(3)
_MAX_COUNT = 1_000_000
_MAX_NAME = 200


class Option:
    """`read` checks what the user gave and returns the field's value. A switch has no `metavar`."""

    field: str | None  # Of `JobSpec`; by default the name. With None, `read` returns several.
    flags: str  # By default from the name. Each is also a key: `--job-name` is `job_name`.
    repeats = False  # Given several times on a command line, it is read as a list.
    negates = False  # It has a `--no-` form.
    merges = False  # Its entries add to those of `[defaults]`, or of the job that is edited.
    fills = False  # A grid's values replace its placeholders.
    is_path = False  # In a service file, it is relative to the file.
    edit = WAITING
    owner_only = False  # It runs code as the job's owner, so an admin may not edit it.
    shell = True  # `wattshed shell` takes it.
    replica = True  # `[managed]` in a service file takes it.

    def __init__(
        self, name: str, read: Reader, metavar: str | None, text: str, **traits: object
    ) -> None:
        self.name, self.read, self.metavar, self.text = name, read, metavar, text
        self.field, self.flags = name, "--" + name.replace("_", "-")
        for trait, value in traits.items():
            assert hasattr(self, trait), trait
            setattr(self, trait, value)

    @property
    def keys(self) -> list[str]:
        return [self.name, *(flag[2:].replace("-", "_") for flag in self.flags.split())]


def read_name(value: object) -> str:
    name = str(value) if type(value) is int else value
    if not isinstance(name, str) or not name.strip():
        raise BadInputError(f"{quoted(value)} is not a name.")
    if len(name) > _MAX_NAME:
        raise BadInputError(f"{quoted(name)} is longer than the limit of {_MAX_NAME} characters.")
    return name.encode(errors="replace").decode()


def _group(value: object) -> str:
    name = read_name(value).strip()  # As the word that selects it will be.
    if re.fullmatch(r"[\d-]+|@|-.*|.*,.*", name, re.DOTALL):
        raise BadInputError(f'{quoted(name)} would be read as job ids. Try "sweep-1".')
    return name


def _integer(least: int, most: int = _MAX_COUNT) -> Callable[[object], int]:
    def read(value: object) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,18}", text := str(value).strip()):
            raise BadInputError(f"{quoted(value)} is not a whole number.")
        if not least <= int(text) <= most:
            raise BadInputError(f"{text} is not between {least:,} and {most:,}.")
        return int(text)

    return read


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise BadInputError(f"{quoted(value)} should be true or false, without quotes.")
    return value


def _words(value: object) -> list[str]:
    words = []
    for item in value if isinstance(value, list | tuple | range) else [value]:
        if type(item) is not int and not isinstance(item, str):
            raise BadInputError(f"{quoted(item)} should be a name or a number.")
        words += [word.strip() for word in str(item).encode(errors="replace").decode().split(",")]
    if not all(words):
        raise BadInputError(f"{quoted(value)} has an empty entry.")
    return words


def _names(most: int) -> Callable[[object], list[str]]:
    def read(value: object) -> list[str]:
        if len(names := _words(value)) > most:
            raise BadInputError(f"{len(names):,} entries is more than the limit of {most:,}.")
        return [read_name(name) for name in names]

    return read


def _instant(value: object, is_start: bool = False) -> float:
    from wattshed.model.deadlines import parse_deadline

    text = f"{read_duration(value):f}s" if hasattr(value, "total_seconds") else str(value)
    # TOML's own time of day prints as "18:00:00", which alone would read as 18 hours.
    if hasattr(value, "hour") and not hasattr(value, "year"):
        text = text[:5]
    return parse_deadline(re.sub(r"(?<=:\d\d)\.\d+", "", text), time.time(), is_start)


def _signal(value: object) -> Fields:
    name, _, before = str(value).partition("@")
    return {"name": read_signal_name(name), "before_s": read_duration(before or "1m")}


def _goal(value: object) -> str:
    if (goal := str(value).lower()) not in GOALS:
        raise BadInputError(f"{quoted(value)} is not one of {', '.join(GOALS)}.")
    return goal


def _size(value: object) -> int:
    return parse_size(str(value))


def _percent(value: object) -> float:
    return parse_percent(str(value))


def _pattern(value: object) -> str:
    from wattshed.model.jobs.progress_pattern import compile_pattern

    if not isinstance(value, str):
        raise BadInputError(f"{quoted(value)} should be text.")
    return compile_pattern(value).pattern


def _profile(value: object) -> object:
    import msgspec

    from wattshed.config.profile_file import read_profile

    return msgspec.to_builtins(read_profile(str(value)).profile)


def _gres(value: object) -> Fields:
    match = re.fullmatch(r"gpu(?::([^:,]*[^:,\d][^:,]*|\d+(?=:)))?(?::(\d+))?", str(value))
    if not match:
        raise BadInputError(f'{quoted(value)} is not a request for GPUs. Try "gpu:a100:2".')
    fields: Fields = {"gpus": _integer(0)(match[2] or 1)}
    return fields | {"gpu_types": _names(1)(match[1])} if match[1] else fields


def _assignment(text: object) -> tuple[str, str]:
    name, equals, value = str(text).partition("=")
    if not equals:
        raise BadInputError(
            f"{quoted(name)} alone passes nothing new: a job has the environment that it was "
            f"submitted in. To set it, write {quoted(f'{name}=VALUE')}."
        )
    if re.search(r"[\s,$]", name):
        raise BadInputError(f'{quoted(name)} cannot be a variable\'s name. Try "SEED=1".')
    if name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        raise BadInputError(f"the queue sets {name}. To choose GPUs, use --device or --gpus.")
    if second := re.match(r"[^=]*?[, ]([A-Z_][A-Z0-9_]*)=", value):
        raise BadInputError(
            f"{quoted(second[1])} looks like a second variable. Give each its own --env. If it is "
            f"part of the value, start the command with: env {quoted(f'{name}=...')}"
        )
    return name, value


def _variables(value: object) -> dict[str, str]:
    if isinstance(value, list):
        value = dict(map(_assignment, value))
    if not isinstance(given := value or {}, Mapping):
        raise BadInputError('should be a table, as in {SEED = "1"}.')
    variables = {packed(name): packed_word(text) for name, text in given.items()}
    for name, text in variables.items():
        if "=" in name or not name:
            raise BadInputError(f"{quoted(name)} cannot be a variable's name.")
        # No shell reads `PATH = "$HOME/bin:$PATH"`, so the job would get that very text.
        found = "$" in text and re.search(rf"\$\{{?(HOME|PWD|{re.escape(name)})\b", text)
        if found and text != os.environ.get(name):
            raise BadInputError(
                f"{quoted(name)} holds {quoted('$' + found[1])}, which is not expanded. "
                "Write the value out, or set it in the command: bash -c 'NAME=... COMMAND'"
            )
    return variables


# fmt: off
SECTIONS = {
    "what": (
        Option("name", read_name, "NAME", "a name to show (default: the script's)",
               flags="--name --job-name", fills=True, edit=RUNNING),
        Option("group", _group, "GROUP", "a name for several jobs together",
               fills=True, replica=False),
        Option("grid", read_axes, "KEY=A,B", "a job for each {KEY}; 0..3 is a range",
               repeats=True, edit=NEVER, shell=False, replica=False),
        Option("max_running", _integer(1), "N", "run at most N of the group at once",
               shell=False, replica=False),
        Option("env", _variables, "KEY=VALUE", "set a variable; repeat it for more",
               field="variables", repeats=True, merges=True, fills=True, owner_only=True),
        Option("directory", packed, "FOLDER", "run there (default: where you stand)",
               flags="--chdir", fills=True, is_path=True, edit=NEVER),
        Option("output", packed, "PATH", "write the log here; {id} is the job's id",
               fills=True, edit=NEVER, shell=False),
        Option("error", packed, "PATH", "write errors here, apart from --output",
               fills=True, edit=NEVER, shell=False),
        Option("append", _flag, None, "add to those two files, and do not empty them",
               edit=NEVER, shell=False),
        Option("live_code", _flag, None, "run the code as it is at the start, not as now",
               negates=True, shell=False),
        Option("progress", _pattern, "REGEX", "its groups find the count and the total",
               field="progress_pattern", shell=False),
    ),
    "where": (
        Option("gpus", _integer(0), "N", "how many GPUs (default 1; 0 for none)"),
        Option("gpu_type", _names(200), "TYPES", "only these types, as in A100,V100",
               field="gpu_types", repeats=True),
        Option("gpu_mem", _size, "SIZE", "only GPUs with this much memory", field="gpu_mem_bytes"),
        Option("device", _names(1000), "DEVICES", "only these GPUs, by index or UUID",
               field="devices", repeats=True),
        Option("same_type", _flag, None, "all of the job's GPUs of one type"),
        Option("cpus", _integer(1), "N", "reserve N of the host's CPUs",
               flags="--cpus --cpus-per-task"),
        Option("mem", _size, "SIZE", "host memory to reserve; past it, it is killed",
               field="mem_bytes"),
        Option("node", read_name, "NAME", "only on this machine"),
        Option("nodes", _integer(1), "N", "span N machines, each with what the rest asks",
               shell=False),
        Option("share", _flag, None, "may share its GPU with another job that may", negates=True),
        Option("reservation", read_name, "NAME", "run on the GPUs of this reservation"),
        Option("gres", _gres, "SPEC", "as in Slurm: gpu:a100:2", field=None),
    ),
    "when": (
        Option("begin", partial(_instant, is_start=True), "WHEN", "start no sooner than this",
               field="begin_s", shell=False, replica=False),
        Option("deadline", _instant, "WHEN", 'as in 6h, 18:00 or "fri 9am"',
               field="deadline_s", edit=RUNNING),
        Option("expect", read_positive_duration, "DURATION", "your guess of the run time",
               field="expect_s", edit=RUNNING),
        Option("steps", _integer(1, 10**18), "N", "the total of a count that the job prints",
               edit=RUNNING, shell=False),
        Option("priority", _integer(-_MAX_COUNT), "N", "higher goes first (default 0)",
               edit=RUNNING),
        Option("after", _words, "JOBS", "start once these have succeeded",
               repeats=True, edit=NEVER),
        Option("after_any", _words, "JOBS", "start once these have ended, however",
               repeats=True, edit=NEVER),
        Option("after_failure", _words, "JOBS", "start only if each of these fails",
               repeats=True, edit=NEVER),
    ),
    "ending": (
        Option("time_limit", read_positive_duration, "DURATION", "stop after this long",
               field="time_limit_s", flags="--time-limit --time", edit=RUNNING),
        Option("signal", _signal, "NAME@DURATION", "warn it this long before its time limit"),
        Option("grace", read_duration, "DURATION", "from TERM to KILL (30s; restartable 5m)",
               field="grace_s"),
        Option("retries", _integer(0, 1000), "N", "run again after a failure, up to N times",
               edit=RUNNING, shell=False),
        Option("restartable", _flag, None, "may be stopped and started again",
               edit=RUNNING, shell=False),
        Option("suspend", _flag, None, "may be suspended (the default, where allowed)",
               negates=True, edit=RUNNING),
        Option("service", _flag, None, "has no end; restartable jobs yield to it",
               edit=NEVER, shell=False, replica=False),
        Option("notify", read_events, "EVENTS", "tell you of these, as in failed,ended; or none",
               repeats=True, edit=RUNNING, owner_only=True),
        Option("on_end", packed, "COMMAND", "a shell command to run when the job ends",
               fills=True, edit=RUNNING, owner_only=True),
    ),
    "energy": (
        Option("goal", _goal, "GOAL", "balanced, time or energy", edit=RUNNING),
        Option("max_slowdown", _percent, "PERCENT", "what power limits may cost", edit=RUNNING),
        Option("trial", _flag, None, "may be timed briefly on each type, and killed", shell=False),
        Option("profile", _profile, "FILE", "a first estimate of speed and power",
               is_path=True, shell=False),
    ),
}
# fmt: on
BY_KEY = {key: option for section in SECTIONS.values() for option in section for key in option.keys}
BY_FIELD = {option.field: option for option in BY_KEY.values() if option.field}


def flag_of(name: str) -> str:
    return BY_KEY[name].flags.partition(" ")[0]


def read_options(given: Mapping[str, object], spell: Callable[[str], str] = str) -> Fields:
    """Check options by key, and return their fields. `spell` names an option in an error."""
    fields: Fields = {}
    for key, value in given.items():
        if value is None:
            continue
        if (option := BY_KEY.get(key)) is None:
            raise BadInputError(f"{quoted(key)} is not an option.{suggestion(key, BY_KEY)}")
        with located(spell(key)):
            read: Any = {option.field: option.read(value)} if option.field else option.read(value)
            if any(fields.get(field, each) != each for field, each in read.items()):
                raise BadInputError("contradicts another option that sets the same thing.")
        fields.update(read)
    return fields


def read_changes(given: Mapping[str, object], spell: Callable[[str], str] = str) -> Fields:
    """Like `read_options`, but "none" gives None, which restores a field's default."""
    nones = (key for key, value in given.items() if value in ("none", ["none"]) and key in BY_KEY)
    cleared = {key: field for key in nones if (field := BY_KEY[key].field)}
    fields = read_options({key: given[key] for key in given if key not in cleared}, spell)
    for field, value in fields.items():
        if (option := BY_FIELD[field]).fills:  # A queued job no longer has its grid's values.
            with located(spell(option.name)):
                check_placeholders(texts_of(value), ())
            fields[field] = fill_in(value, {})
    return fields | dict.fromkeys(cleared.values())


def with_changes(fields: Fields, changes: Mapping[str, object]) -> Fields:
    """A job's fields after an edit, or `[defaults]` under a job's own."""
    changed = {**fields, **changes}
    for field, entries in changes.items():
        if BY_FIELD[field].merges and isinstance(entries, dict):
            changed[field] = fields.get(field, {}) | entries
    return changed

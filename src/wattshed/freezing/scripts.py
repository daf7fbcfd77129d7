"""The scripts that a command leads to, as far as their text shows without running them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from wattshed.freezing.scan import ENVIRONMENT_MARKS, MAKEFILES, PROGRAMS
from wattshed.host.files import read_or_empty

_INSTALLED = (
    r"^/((usr/(local/)?)?(s?bin|lib\w*|share)|etc|proc|sys|dev(?!/shm))/|/(site|dist)-packages(/|$)"
)
_CHANGES_FOLDER = r"(?:\bcd|\bpushd|--project|--directory| -C)[ =]+([^\s;&|)]+)"
_MOST_WORDS = 5000
_MOST_SCRIPTS = 30
_MOST_CHARACTERS = 1 << 18


def text_of(path: str) -> str | None:
    return os.fsdecode(read_or_empty(path, _MOST_CHARACTERS)) if os.path.isfile(path) else None


class Scripts:
    def __init__(
        self,
        directory: str,
        commands: Iterable[Sequence[str]],
        read: Callable[[str], str | None] = text_of,
    ) -> None:
        commands = list(commands)
        # The user's files that the commands name, also in `--config=a.yaml` and inside `sh -c`.
        self.named = _named_files(directory, (word for each in commands for word in each))
        # By path, with the commands under "". In a shell's, the plainest variables are filled in.
        self.texts = {"": "\n".join(map(" ".join, commands))[:_MOST_CHARACTERS]}
        # Where they work, and where they tell Python to look for modules.
        self.folders, self.imported = [directory], list[str]()
        self._read, self._waiting = read, [""]
        self._add(p for p in self.named if p.endswith(PROGRAMS) or "." not in os.path.basename(p))
        for script in self._waiting:
            here = os.path.dirname(script) or directory
            names = self._in_python(script) if script.endswith(".py") else self._in_shell(script)
            folders = dict.fromkeys([here, *self.folders, *self.imported])
            found = islice(dict.fromkeys(names), 100)
            self._add(os.path.join(folder, name) for name in found for folder in folders)

    def shell_texts(self) -> list[str]:
        return [text for path, text in self.texts.items() if not path.endswith(".py")]

    def _add(self, paths: Iterable[str]) -> None:
        for path in paths:
            if len(self.texts) > _MOST_SCRIPTS:
                return
            if (text := self._read(path)) is None or "\0" in text or is_installed(path):
                continue
            if (path := os.path.realpath(path)) not in self.texts and not is_installed(path):
                self.texts[path] = text
                self._waiting.append(path)

    def _in_python(self, script: str) -> list[str]:
        text, here = self.texts[script], os.path.dirname(script)
        for call in re.findall(r"(?:sys\.path\b|addsitedir)(.*(?:\(\n.*)?)", text):
            place = "/".join(re.findall(r"""['"]([^'"]+)['"]""", call))
            if "__file__" in call:
                ups = call.count("dirname") + call.count(".parent") + call.count("pardir")
                ups += sum(map(int, re.findall(r"parents\[(\d)", call)))
                self._look_in([os.path.normpath(f"{script}{'/..' * ups}/{place}")])
            elif place:  # It may be joined to a variable that holds one of these.
                starts = *self.folders, here, os.path.dirname(here)
                self._look_in(os.path.join(start, place) for start in starts)
        modules = re.findall(r"(?m)^[ \t]*(?:from|import) \.*([\w.]+)", text)
        # A linked folder with no `__init__.py` is found only by the modules taken from it.
        for folder, names in re.findall(r"(?m)^[ \t]*from (\w+) import \(?\s*([\w, ]+)", text):
            if os.path.islink(f"{here}/{folder}"):
                modules += [f"{folder}.{name}" for name in re.findall(r"\w+", names)]
        return [*_files_of(modules), *re.findall(r"""['"]([\w./-]+\.(?:py|sh))['"]""", text)]

    def _in_shell(self, script: str) -> list[str]:
        directory = self.folders[0]
        text = self.texts[script] = _filled_in(self.texts[script], script, directory)
        for folder in re.findall(_CHANGES_FOLDER, text):
            if os.path.isdir(path := os.path.join(self.folders[-1], folder)):
                self.folders.append(os.path.realpath(path))
        places = re.findall(r"[^:]+", ":".join(re.findall(r"PYTHONPATH=([^\s;]+)", text)))
        self._look_in(os.path.join(folder, p) for folder in self.folders for p in places)
        words = re.findall(r"[^\s=;&|()<>]+", text)
        programs = [word for word in words if word.endswith(PROGRAMS)]
        programs += MAKEFILES if "make" in words else ()
        return [*programs, *_files_of(re.findall(r"-m ([\w.]+)", text))]

    def _look_in(self, folders: Iterable[str]) -> None:
        self.imported += map(os.path.realpath, filter(os.path.isdir, folders))


def is_installed(path: str) -> bool:
    """Part of the system, or of a Python environment's `bin` or `etc/profile.d`."""
    prefix = re.sub(r"/(bin|condabin|etc/.*)/[^/]*$", "", path)
    in_environment = any(os.path.exists(f"{prefix}/{mark}") for mark in ENVIRONMENT_MARKS)
    return in_environment or bool(re.search(_INSTALLED, path))


def real_parent(path: str) -> str:
    """The path with every link resolved but its last part."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _named_files(directory: str, words: Iterable[str]) -> list[str]:
    whole = dict.fromkeys(words)
    parts = dict.fromkeys(re.findall(r"[^\s=;&|'\"()]+", " ".join(whole)[: 1 << 20]))
    paths = (os.path.join(directory, word) for word in islice(whole | parts, _MOST_WORDS))
    found = {real_parent(path) for path in paths if os.path.isfile(path)}
    return sorted(path for path in found if not is_installed(path))


def _files_of(modules: list[str]) -> Iterator[str]:
    for module in modules:
        yield from (module.replace(".", "/") + end for end in (".py", "/__init__.py"))


def _filled_in(text: str, script: str, directory: str) -> str:
    text = re.sub(r"""(?m)^\s*#.*|["']""", "", text)
    if "$" not in text and "~" not in text:
        return text
    text = re.sub(r"\$\(dirname \$\{?(0|BASH_SOURCE)[^)]*\)", "${HERE}", text)
    text = re.sub(r"\$\(cd (\S+) *(&&|;) *pwd\)|\$\(realpath (\S+)\)", r"\1\3", text)
    text = re.sub(r"(?<![^\s=:])~(?=/)", "${HOME}", text).replace("$(pwd)", "${PWD}")
    known = {"HOME": os.path.expanduser("~"), "USER": os.environ.get("USER", "")}
    known |= {"HERE": os.path.dirname(script), "PWD": directory, "SLURM_SUBMIT_DIR": directory}
    lines = []
    for line in re.split(r"[\n;]", text):
        lines.append(re.sub(r"\$\{?(\w+)\}?", lambda use: known.get(use[1], use[0]), line))
        known.update(re.findall(r"\b(\w+)=(\S{1,500})", lines[-1]))
    return "\n".join(lines)

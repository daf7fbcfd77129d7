"""Keeps the tools that a job calls to its port, its GPUs, its folder and its code.

They are usually called from deep inside a script. So a job that may call one gets a folder in front
of its PYTHONPATH or PATH: `launcher_site/` for DeepSpeed and accelerate, or one of `wrappers/`.
"""

import os
import re
from contextlib import suppress

from wattshed.host.files import read_or_empty
from wattshed.host.identity import Identity, acting_as
from wattshed.model.text import unpack
from wattshed.node.messages import Order

_HERE = os.fsencode(os.path.dirname(__file__))
_CALL = re.compile(rb"\bdeepspeed\b|\baccelerate(?:[ -]|\.commands\.)+launch\b")
_SEPARATOR = re.compile(rb"[\s;&|]+")
_MOST_WORDS, _MOST_BYTES = 20, 1 << 18


def with_tool_folders(
    order: Order, environment: dict[bytes, bytes], user: Identity | None, may_copy: bool
) -> dict[bytes, bytes]:
    """It touches the user's paths, and so may block."""
    path = environment.get(b"PATH", b"").split(b":")

    def is_on_path(*names: bytes) -> bool:
        return any(os.path.isfile(os.path.join(folder, name)) for folder in path for name in names)

    with acting_as(user):
        text, modules = _text_of(order), []
        if _CALL.search(text) or is_on_path(b"deepspeed", b"accelerate"):
            modules.append(b"launcher_site")
        if may_copy or b"hydra" in text or _has_hydra(unpack(order.directory), path):
            modules.append(b"wrappers/hydra")
        wrapped = [b"apptainer", b"singularity", b"docker", *[b"uv"] * may_copy]
        programs = [b"wrappers/" + name for name in wrapped if is_on_path(name)]
    return _in_front(_in_front(environment, b"PYTHONPATH", modules), b"PATH", programs)


def _in_front(environment: dict[bytes, bytes], name: bytes, own: list[bytes]) -> dict[bytes, bytes]:
    if not own:
        return environment
    folders, old = [os.path.join(_HERE, each) for each in own], environment.get(name)
    folders += [each for each in old.split(b":") if each not in folders] if old else []
    return environment | {name: b":".join(folders)}


def _has_hydra(directory: bytes, path: list[bytes]) -> bool:
    """In the project's environment, or in that of the first Python on the PATH."""
    first = [os.path.dirname(each) for each in path if os.path.exists(each + b"/python3")][:1]
    for prefix in (directory + b"/.venv", *first):
        with suppress(OSError):  # A glob would compile its pattern in every supervisor.
            pythons = (name for name in os.listdir(prefix + b"/lib") if name.startswith(b"python3"))
            if any(os.path.exists(b"%b/lib/%b/site-packages/hydra" % (prefix, n)) for n in pythons):
                return True
    return False


def _text_of(order: Order) -> bytes:
    """Its command, and the files that the command names."""
    directory, words = unpack(order.directory), list(map(unpack, order.command))
    files = (os.path.join(directory, part) for word in words[:_MOST_WORDS] for part in _parts(word))
    return b"\n".join([b" ".join(words), *map(_script_at, dict.fromkeys(files))])


def _parts(word: bytes) -> list[bytes]:
    """It may be a line for `sh -c`."""
    return list(dict.fromkeys([word, *_SEPARATOR.split(word, _MOST_WORDS)]))


def _script_at(path: bytes) -> bytes:
    with suppress(OSError):
        if os.path.isfile(path) and 0 < os.path.getsize(path) <= _MOST_BYTES:
            return read_or_empty(path, _MOST_BYTES)
    return b""

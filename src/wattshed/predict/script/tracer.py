"""Runs the script, in its own Python and inside the sandbox, and answers with a `Traced`."""

import errno
import os
import re
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import msgspec

from wattshed.model.errors import BadInputError
from wattshed.model.text import printable
from wattshed.predict.capture.errors import cause_of
from wattshed.predict.capture.fused import before_ampere
from wattshed.predict.capture.libraries import patch_torchvision
from wattshed.predict.script import stand_ins
from wattshed.predict.script.running import Traced
from wattshed.predict.script.step_count import is_users
from wattshed.predict.script.watcher import Watcher

_OFFLINE_WORDS = ("offline", "name resolution", "network is unreachable", "couldn't connect")
_OFFLINE = (
    "It has no network here, and no sockets for worker processes. Run it once for real, so that "
    "what it downloads is on disk, and turn off workers that prepare data."
)
_OF_FILES: dict[object, str] = {
    errno.EROFS: "Here it can write only under its own folder, your home, /tmp and folders named "
    "in its arguments. Point its output to one of those.",
    errno.EXDEV: "Here it cannot rename a folder that was there before. Point its output to a "
    "new one.",
}
_IN_A_THREAD = "Only its main thread can use the GPU here. Turn off the thread that prefetches."
_OTHER = "If it runs on a real GPU, give predict the model itself instead: file.py:factory."
_NO_STEP = (
    "it ended without a step of a torch.optim optimizer. For inference, or an update written by "
    "hand, give predict the model itself: file.py:factory."
)


def main(descriptor: str, is_older: str, *words: str) -> NoReturn:
    answer = partial(_answer, int(descriptor))
    patch_torchvision()
    watcher = Watcher(answer)
    stand_ins.install(watcher.warnings)
    threading.excepthook = partial(_thread_failed, answer)
    try:
        with before_ampere(is_older == "1"), watcher.cuda, watcher.recorder:
            _run(words)
    except SystemExit as ending:
        if ending.code:
            answer(Traced(problem=f"it exited with {printable(repr(ending.code))}."))
    except BaseException as error:
        answer(Traced(problem=_explained(error)))
    answer(watcher.so_far or Traced(problem=_NO_STEP))


def _run(words: Sequence[str]) -> None:
    """As the interpreter would have."""
    if words[0] == "-m":
        sys.argv = list(words[1:])
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = list(words)
        sys.path[: sys.path[0] == ""] = [os.path.dirname(os.path.realpath(words[0]))]
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")


def _answer(descriptor: int, traced: Traced) -> NoReturn:
    """The script's own handlers would go on to save checkpoints, so none is run."""
    with open(descriptor, "wb") as file:
        file.write(msgspec.json.encode(traced))
    os._exit(0)


def _thread_failed(answer: Callable[[Traced], NoReturn], failure: threading.ExceptHookArgs) -> None:
    """The main thread would wait for its batches until time ran out."""
    if failure.exc_value and re.search("CUDA|NVIDIA", str(failure.exc_value)):
        answer(Traced(problem=_explained(failure.exc_value, _IN_A_THREAD)))
    threading.__excepthook__(failure)


def _explained(error: BaseException, otherwise: str = _OTHER) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    place = f"{os.path.relpath(frames[-1].filename)}, line {frames[-1].lineno}: " if frames else ""
    story = "".join(traceback.format_exception(error)).lower()
    if isinstance(error, BadInputError | SyntaxError | ImportError | FileNotFoundError):
        advice = ""
    elif any(words in story for words in _OFFLINE_WORDS):
        advice = _OFFLINE
    else:
        advice = _OF_FILES.get(getattr(error, "errno", None), otherwise)
    return f"{printable(place)}{cause_of(error).rstrip('.')}. {advice}".rstrip()

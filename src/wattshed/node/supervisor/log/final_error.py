"""The error that ended a job, from the last of its output, and what that error means."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from wattshed.model.jobs.attempt import Cause

_MOST_LINES, _LINE_CHARACTERS = 1000, 2000
# An error's own text may run on for this many lines. With more after it, the job had gone on.
_MOST_LINES_AFTER = 8
_KILLED = 128

_SIGNS: dict[Cause, re.Pattern[str]] = {
    "gpu_memory": re.compile(
        r"(?:CUDA|HIP)(?: error:)? out of memory|cuda\.OutOfMemoryError"
        r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory"
        r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|cupy\.cuda\.memory\.OutOfMemoryError"
        r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor|\.ResourceExhaustedError"
    ),
    "port_in_use": re.compile(r"EADDRINUSE|[Aa]ddress already in use"),
}
_RANK = re.compile(r"\[(?:rank|default)(\d+)\]: ?")
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):$")
# Python reports these tracebacks and carries on.
_IGNORED = re.compile(r"Exception ignored |Exception in thread |Error in atexit|--- Logging error")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(?::|$)")
# A launcher's way to say that what it started has failed.
_WRAPPER = re.compile(r"[\w.]*\.(?:ChildFailedError|CalledProcessError)\b")
_ROOT_CAUSE = re.compile(r"Root Cause \(first observed failure\):.{0,400}?rank +: (\d+)", re.DOTALL)
_ROOT_SIGNAL = re.compile(r"traceback : (Signal \d+ \(\w+\))")
_ABORT = re.compile(r" *what\(\): +(.+)")
_ERROR_LINE = re.compile(
    r"^[\w.]*(?:Error|Exception): |(?:^|: )(?i:error|fatal)\b[^:]{0,40}: |: Assertion .* failed"
    r"|: (?:(?:command )?not found|No such file or directory|Permission denied|unbound variable)$"
    r"|(?i:syntax error)|^(?:Segmentation fault|Bus error|Illegal instruction)|^\w*make.*: \*\*\* "
)
# What programs print as they end, whatever ended them.
_NOISE = re.compile(
    r"\s|$|\[wattshed: |wandb:|\[?[WIE]\d{3,4} |frame #|[-=]{20}|Aborted|.*: line \d+: +\d+ Aborted"
    r"|.*(?:Warning\b|WARN|[Ss]hut(?:ting )?down|Finished server process|\d%\|)"
)


class _Error(NamedTuple):
    text: str
    line: int
    rank: str | None
    is_abort: bool = False


def final_error(output: str, exit_code: int) -> str | None:
    """One line, in the error's own words, or None unless the output ends in one."""
    lines = [line[:_LINE_CHARACTERS].rstrip() for line in output.splitlines()[-_MOST_LINES:]]
    plain = [_RANK.sub("", line, count=1) for line in lines]
    ignored: set[int] = set()
    errors = list(_errors(lines, plain, ignored))
    telling = [i for i, line in enumerate(plain) if i not in ignored and not _NOISE.match(line)]
    last = errors[-1] if errors else None
    after = [i for i in telling if last is None or i > last.line]
    if last and _WRAPPER.match(last.text) and len(after) <= _MOST_LINES_AFTER:
        return _wrapped(errors, "\n".join(plain[last.line :]), telling)
    if after and (_ERROR_LINE.search(line := plain[after[-1]]) or cause_of(line)):
        return line if exit_code <= _KILLED or not cause_of(line) else None
    if last is None or (exit_code > _KILLED and not last.is_abort and after):
        return None
    # Python's own status for an exception is 1. Any other was chosen by code that caught it.
    most_after = _MOST_LINES_AFTER if exit_code == 1 or last.is_abort else 0
    return last.text if len(after) <= most_after and exit_code != _KILLED + 9 else None


def cause_of(error: str | None) -> Cause | None:
    return next((cause for cause, sign in _SIGNS.items() if sign.search(error or "")), None)


def _errors(lines: list[str], plain: list[str], ignored: set[int]) -> Iterator[_Error]:
    """The last line of each traceback, and each C++ exception that nothing caught.

    The lines of the tracebacks that did not end their program are added to `ignored`.
    """
    is_fatal: dict[str | None, bool] = {}  # By rank, while a traceback of its is being printed.
    for index, line in enumerate(plain):
        rank = found[1] if (found := _RANK.match(lines[index])) else None
        if _IGNORED.match(line):
            is_fatal[rank] = False
            ignored.add(index)
        elif _TRACEBACK.search(line):
            is_fatal[rank] = index - 1 not in ignored or not _IGNORED.match(plain[index - 1])
            ignored.add(index)
        elif abort := _ABORT.match(line):
            yield _Error(abort[1], index, rank, is_abort=True)
        elif rank in is_fatal and _EXCEPTION.match(line):
            if is_fatal.pop(rank):
                yield _Error(line, index, rank)
            else:
                ignored.add(index)


def _wrapped(errors: list[_Error], report: str, telling: list[int]) -> str:
    """The error of the process that a launcher says has failed, or else the launcher's own."""
    root = _ROOT_CAUSE.search(report)
    signal = _ROOT_SIGNAL.search(report.partition("Root Cause")[2])
    first_wrapper = errors[-1]
    inner = errors[:-1]
    while inner and _WRAPPER.match(inner[-1].text):
        first_wrapper = inner.pop()
    own = [each for each in inner if root and each.rank == root[1]]
    if own and not signal:
        return own[-1].text
    last = inner[-1] if inner else None
    if last and (last.is_abort or not signal):
        between = [index for index in telling if last.line < index < first_wrapper.line]
        if len(between) <= _MOST_LINES_AFTER:
            return last.text
    return f"{errors[-1].text} {signal[1]}" if signal else errors[-1].text

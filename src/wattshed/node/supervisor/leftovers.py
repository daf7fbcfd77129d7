"""Whether the processes that a job's command left behind are its work, and how that work ended.

A process is *busy* while it computes or moves data, and *active* while it is busy or writes
anything. A monitor is active for ever and never busy, but so, for a while, is some real work.
"""

import re
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from wattshed.host.processes import Process, arguments_of, bytes_moved, decode_status
from wattshed.model.measurements.sample import Progress
from wattshed.model.text import printable, shorten
from wattshed.model.units import format_duration

LOOK_S = 1.0
_WINDOW_S = 5.0
# A process is idle once it has not been active for as long as it had been, within these bounds.
# The longer one is also how long leftovers may be active while none of them is busy.
_QUIET_S, _LONGEST_QUIET_S = 20.0, 600.0
# Shares of a core. A monitor's loop starts short programs, so those count only when they are many.
_ACTIVE_CPU, _BUSY_CPU, _BUSY_CHILDREN_CPU = 0.005, 0.02, 0.3
_BUSY_BYTES_PER_S = 256 << 10
# One that has used this much CPU time and then falls silent has hung, and is no idle helper.
_WORK_CPU_S = 30.0
# A command that used less than this only started the others.
_LEAST_WORK_CPU_S = 2.0
# Helpers often end badly this soon after a parent that they served for longer.
_SETTLE_S = 5.0
_DISMISSALS = {
    128 + each for each in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGTERM)
}
# These only watch or wait, whatever they cost.
_HELPER = re.compile(
    r"(?:\S*/)?(?:python[\d.]* (?:-m |\S*/))?"
    r"(?:sleep|tail|watch|h?top|(?:vm|io|mp|pid|d|gpu)stat|sar|(?:nvidia|rocm|amd)-smi|nvi?top|dcgmi"
    r"|tensorboard(?:\.main)?|\S*tensorboard_data_server\S*|(?:ssh|gpg)-agent|dbus-\w+|Xvfb)(?: |$)"
)
# These wait for a container, whose work cannot be seen from here.
_CONTAINER_CLIENT = re.compile(r"(?:^|/)docker (?:\S+ )*?(?:run|wait) ")
# In a script, this is a pause before the next step. A shorter one needs no allowance.
_PAUSE = re.compile(r"(?:\S*/)?sleep (?:[1-9]\ds?|[12]\d\ds?|300s?|[1-5]m)")
_MOST_NAMED, _NAME_CHARACTERS = 8, 80


@dataclass
class _Leftover:
    process: Process
    command: str
    first_cpu_s: float
    # As of the start of the window: CPU time, its own part of that, and bytes read and written.
    counts: tuple[float, float, int, int]
    active_at_s: float = 0.0
    orphaned_at_s: float = 0.0
    was_busy: bool = False

    @property
    def is_helper(self) -> bool:
        return bool(_HELPER.match(self.command))

    @property
    def used_cpu_s(self) -> float:
        """Since the command ended."""
        return self.process.cpu_s - self.first_cpu_s

    def is_idle(self, now_s: float) -> bool:
        return now_s - self.active_at_s > min(max(self.active_at_s, _QUIET_S), _LONGEST_QUIET_S)


class Leftovers:
    """Times are seconds since the command ended, without those for which the job was paused."""

    def __init__(
        self, note: Callable[[str], None], cpu_s: Callable[[], float], most_s: float | None
    ) -> None:
        """`cpu_s` gives the whole job's CPU time.

        `most_s` is for a command that failed: the ranks of a crashed training spin for ever.
        """
        # A wait status and a reason, once some of the job's work is known to be undone.
        self.failure: tuple[int, str] | None = None
        self._note = note
        self._cpu_s = cpu_s
        self._most_s = most_s
        self._alive: dict[tuple[int, int], _Leftover] = {}
        self._progress: Progress | None = None
        self._looks = 0
        self._window_from_s = self._busy_at_s = self._active_at_s = 0.0

    def are_at_work(
        self, processes: Iterable[Process], now_s: float, uses_gpu: bool, progress: Progress | None
    ) -> bool:
        """Call it every `LOOK_S`, with those alive. When it says no, it has logged their names."""
        self._survey(processes, now_s)
        earlier, self._progress = self._progress, progress
        self._looks += 1
        if self._looks == 1 or not self._alive:  # What was just forked has its parent's name.
            return bool(self._alive)
        workers = [each for each in self._alive.values() if not each.is_helper]
        if self._looks == 2 and workers:
            self._note(f"its command has ended. The job lasts while these work: {_named(workers)}")
        has_container = any(_CONTAINER_CLIENT.search(each.command) for each in workers)
        if uses_gpu or has_container or progress != earlier:
            self._busy_at_s = self._active_at_s = now_s
        if (seconds := now_s - self._window_from_s) >= _WINDOW_S:
            self._window_from_s = now_s
            for each in workers:
                self._measure(each, seconds, now_s)
        if why := self._why_end(workers, now_s):
            self._note(f"ended what it left behind, {why}: {_named([*self._alive.values()])}")
            if self._hold_the_work(workers, now_s):
                self._fail(signal.SIGTERM, "was ended unfinished, as it did next to nothing")
        return not why

    def ended(self, process: Process, status: int, now_s: float) -> None:
        """One has ended, and nobody but the supervisor was there to hear how."""
        known = self._alive.pop((process.pid, process.start_ticks), None)
        code, signal_name = decode_status(status)
        was_orphan = known is not None and known.process.parent == process.parent
        alone_s = now_s - known.orphaned_at_s if known and was_orphan else 0.0
        if alone_s < _SETTLE_S:
            is_new = process.age_s - alone_s < _SETTLE_S
            counts = is_new and code not in {*_DISMISSALS, 128 + signal.SIGKILL}
        else:
            counts = code not in _DISMISSALS or bool(known and known.was_busy)
        if code and counts and not (known and known.is_helper):
            how = f"was killed by {signal_name}" if signal_name else f"ended with exit code {code}"
            self._note(f"{_named([known]) if known else f'pid {process.pid}'} {how}")
            self._fail(status, how)

    def _fail(self, status: int, how: str) -> None:
        self.failure = self.failure or (status, f"a process that it left running {how}")

    def _why_end(self, workers: list[_Leftover], now_s: float) -> str | None:
        is_quiet = now_s - self._active_at_s > _QUIET_S and all(w.is_idle(now_s) for w in workers)
        if is_quiet or not workers:
            return "which was idle"
        if now_s - self._busy_at_s > _LONGEST_QUIET_S:
            return f"which did next to nothing for {format_duration(_LONGEST_QUIET_S)}"
        if self._most_s is not None and now_s > self._most_s:
            return "since its command had failed"
        return None

    def _hold_the_work(self, workers: list[_Leftover], now_s: float) -> bool:
        """Whether some are not plainly idle, and all that ended by itself did less than they."""
        doubtful = [w for w in workers if w.used_cpu_s > _WORK_CPU_S or not w.is_idle(now_s)]
        used_s = max(sum(each.used_cpu_s for each in doubtful), _LEAST_WORK_CPU_S)
        ended_cpu_s = self._cpu_s() - sum(each.process.cpu_s for each in self._alive.values())
        return bool(doubtful) and used_s > ended_cpu_s

    def _survey(self, processes: Iterable[Process], now_s: float) -> None:
        earlier, self._alive = self._alive, {}
        for process in processes:
            key = process.pid, process.start_ticks
            command = b" ".join(arguments_of(process.pid)).decode(errors="replace")
            each = earlier.get(key) or _Leftover(process, command, process.cpu_s, _counts(process))
            if process.parent != each.process.parent:
                each.orphaned_at_s = now_s
            each.process, each.command = process, command or each.command
            self._alive[key] = each
            if key not in earlier and self._looks and not each.is_helper:
                each.counts = 0.0, 0.0, 0, 0  # Count all that it has used.
                self._active_at_s = now_s
        by_pid = {each.process.pid: each for each in self._alive.values()}
        for each in self._alive.values():
            if _PAUSE.fullmatch(each.command) and (script := by_pid.get(each.process.parent)):
                script.active_at_s = now_s

    def _measure(self, each: _Leftover, seconds: float, now_s: float) -> None:
        before, each.counts = each.counts, _counts(each.process)
        cpu, own_cpu, read, written = (
            (new - old) / seconds for new, old in zip(each.counts, before, strict=True)
        )
        is_busy = own_cpu >= _BUSY_CPU or cpu >= _BUSY_CHILDREN_CPU
        if is_busy := is_busy or read + written >= _BUSY_BYTES_PER_S:
            each.was_busy, self._busy_at_s = True, now_s
        if is_busy or written or own_cpu >= _ACTIVE_CPU or each.process.waits_for_disk:
            each.active_at_s = self._active_at_s = now_s


def _counts(process: Process) -> tuple[float, float, int, int]:
    return process.cpu_s, process.own_cpu_s, *bytes_moved(process.pid)


def _named(leftovers: list[_Leftover]) -> str:
    names = [
        f"{printable(shorten(each.command, _NAME_CHARACTERS))} (pid {each.process.pid})"
        for each in sorted(leftovers, key=lambda each: each.process.pid)[:_MOST_NAMED]
    ]
    more = len(leftovers) - len(names)
    return ", ".join(names) + (f" and {more} more" if more else "")

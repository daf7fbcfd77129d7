"""The process that owns one attempt: it starts the command, obeys the agent, and sees it end.

It needs no daemon, and never loads a vendor's library. Its own thread touches no path that the
user chose, so a cancel and the time limit hold whatever becomes of a file system.
"""

import math
import os
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from wattshed.host.identity import Identity
from wattshed.host.processes import Process, decode_status, living
from wattshed.model.jobs.attempt import Outcome, Usage
from wattshed.model.machines.setting import FOUND
from wattshed.model.measurements.sample import Sample
from wattshed.model.text import pack, printable, shorten
from wattshed.node.enclosure.kinds import create_enclosure
from wattshed.node.ending import end_job
from wattshed.node.folder import AttemptFolder
from wattshed.node.frozen_code import FrozenCode
from wattshed.node.messages import (
    Attach,
    Claim,
    Command,
    Deliver,
    ExitRecord,
    Halt,
    Order,
    StartError,
    Status,
    Steer,
)
from wattshed.node.supervisor.clock import SteadyClock
from wattshed.node.supervisor.command import check_directory, start_command
from wattshed.node.supervisor.connections import Channel, Connections, DaemonRestarter
from wattshed.node.supervisor.launchers import with_tool_folders
from wattshed.node.supervisor.leftovers import LOOK_S, Leftovers
from wattshed.node.supervisor.log.final_error import cause_of, final_error
from wattshed.node.supervisor.log.log import Log
from wattshed.node.supervisor.log.writer import open_log
from wattshed.node.supervisor.loop import Loop
from wattshed.node.supervisor.memory_watch import MemoryWatch
from wattshed.node.supervisor.output import Output
from wattshed.node.supervisor.pausing import Pause
from wattshed.node.supervisor.progress.stated import ProgressFile
from wattshed.node.supervisor.sampling.observer import Observer
from wattshed.node.supervisor.stopping import Stop, deliver
from wattshed.node.supervisor.streams import open_files
from wattshed.node.supervisor.suspension import Suspension

T = TypeVar("T")
_ERROR_CHARACTERS = 300
_ATTACH_TIMEOUT_S = 20.0
# How long a job that has been stopped still waits for a file system.
_STUCK_AFTER_S = 5.0


class _StoppedError(Exception):
    """The attempt was stopped while it waited for something else."""


class Supervisor:
    def __init__(
        self, folder: AttemptFolder, order: Order, claim: Claim, user: Identity | None
    ) -> None:
        self._folder = folder
        self._order = order
        self._user = user
        self._enclosure = enclosure = create_enclosure(folder, order)
        self._clock = clock = SteadyClock()
        self._code = FrozenCode(folder, order, user)
        self._progress_file = ProgressFile(folder.progress, user, clock)
        self._pause = Pause(enclosure)
        self._memory = MemoryWatch(enclosure, order.limits.memory_bytes)
        self._suspension = Suspension(folder, order, enclosure, self._memory)
        self._observer = None
        if order.meter_folder:
            self._observer = Observer(order.meter_folder, order, enclosure, clock, self._suspension)
        self._stop = Stop(order, enclosure)
        self._restarter = DaemonRestarter(folder)
        self._loop = Loop()
        self.connections = Connections(self._loop, claim, self._obey)
        self._loop.before_poll += self._keep_time_limit, self._pause.lift_if_lapsed
        # For all that may block. A command can ask to die with the thread that started it.
        self._thread = ThreadPoolExecutor(1)
        self._attached: Channel | None = None
        self._steerer: Channel | None = None
        self._steer = Steer(order.time_limit_s)
        self._started_s = time.monotonic()
        self._is_running = False

    def serve(self, listener: socket.socket, first: Channel, early: list[Command]) -> None:
        """Take commands and signals from now on. `early` came from `first` with the order."""
        signal.set_wakeup_fd(self._loop.wakeup_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # systemd stops the jobs' scope with SIGURG.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGURG):
            signal.signal(number, lambda *_: self._stop.request("shutdown"))
        self.connections.listen(listener)
        self.connections.adopt(first)
        self._obey(first, early)

    def run(self, environment: dict[bytes, bytes]) -> ExitRecord:
        """Run the command to its end."""
        output, usage, progress = None, Usage(), None
        try:
            log = Log(self._call(open_log, self._order, self._user), self._thread)
            output = Output(log, self._loop, self._order, self._progress_file, self._clock)
            self._start(environment, output)
            outcome = self._wait_for_end(output)
        except StartError as error:
            outcome = Outcome(0.0, error.exit_code, cause="not_started", detail=str(error))
            if output:
                output.note(str(error))
        except _StoppedError:
            self._end_processes(with_grace=False)
            outcome = Outcome(0.0, stopped=self._stop.reason)
        outcome = self._memory.finish(outcome)
        outcome = replace(outcome, ended_at_s=time.time(), seconds=self._clock.seconds())
        if output and self._observer:
            usage, progress = self._observer.finish(), output.progress.finish()
        self._enclosure.remove()
        # A job is not done until what it wrote in a copy is in the real folder, and its log whole.
        try:
            if self._code.has_syncer:
                outcome = replace(outcome, code_notes=self._call(self._code.finish))
            if output:
                with suppress(OSError):
                    self._await(output.close())
        except _StoppedError:
            outcome = replace(outcome, stopped=self._stop.reason)
        return ExitRecord(outcome, self._memory.add_peak(usage), progress)

    def _start(self, environment: dict[bytes, bytes], output: Output) -> None:
        may_copy = self._code.has_syncer
        environment = self._call(with_tool_folders, self._order, environment, self._user, may_copy)
        order, environment = self._call(self._code.redirect, self._order, environment)
        if self._code.is_copied:
            self.connections.claim = claim = replace(self.connections.claim, is_copied=True)
            with suppress(OSError):
                self._folder.write_claim(claim)
            self.connections.broadcast(claim)
        try:
            self._call(check_directory, order, self._user)
        except StartError as error:
            if order.needs_directory:
                raise
            output.note(f"{error}. It runs in an empty folder instead, which is then removed")
            order = replace(order, directory=pack(os.fsencode(self._folder.own)))
            environment = environment | {b"PWD": os.fsencode(self._folder.own)}
        streams = self._await_streams() if order.interactive else output.open_streams(self._user)
        if order.stream_paths:
            files = self._call(open_files, order, self._user, self._folder.own)
            streams = output.divert(streams, files, self._user, self._thread)
        if self._stop.reason:
            raise _StoppedError
        if self._observer:
            self._observer.prepare()
        self._started_s = time.monotonic()
        port = self.connections.claim.port
        spawn = partial(start_command, order, environment, streams, self._user, port)
        self._call(self._enclosure.start, spawn)
        if order.interactive and os.isatty(streams[0]):
            self._suspension.terminal = output.shell = os.dup(streams[0])
        for stream in set(streams):
            os.close(stream)
        if self._observer:
            self._observer.start(output, self._sampled)
            self._memory.start()

    def _wait_for_end(self, output: Output) -> Outcome:
        """Wait for the command and for what it leaves behind, and then end whatever is left."""
        self._is_running = True
        self._loop.before_poll += (
            self._stop.keep_to_allocation,
            partial(self._check_running_job, output),
        )
        self._keep_pause()
        self._wait_until(self._enclosure.command_has_ended)
        failure = None if self._order.interactive else self._await_leftovers(output)
        stopped, self._is_running = self._stop.reason, False
        self._end_processes(with_grace=True)
        output.drain()
        status = self._enclosure.status
        detail = self._observer.strays.intrusion if self._observer and stopped == "stray" else None
        if status is None:  # The command was one of wattshed's own background programs.
            return Outcome(0.0, stopped=stopped)
        if not status and failure:
            status, detail = failure
        code, signal_name = decode_status(status)
        if code and not stopped and (broken := self._suspension.failure):
            return Outcome(0.0, code, signal_name, cause="suspension", detail=broken)
        error = final_error(output.log.tail(), code) if code and not stopped else None
        shown = error and printable(shorten(error, _ERROR_CHARACTERS))[:_ERROR_CHARACTERS]
        return Outcome(0.0, code, signal_name, stopped, cause_of(error), detail, shown)

    def _check_running_job(self, output: Output) -> None:
        """Act on what the observer and the agent have said since the last poll."""
        if not self._is_running:
            return
        if self._observer:
            strays = self._observer.strays
            while strays.notes:
                output.note(strays.notes.popleft())
            if strays.intrusion:
                self._stop.request("stray")
        output.show_notice(self._steer.notice)
        has_agent = self._steerer and self._steerer.open
        self._restarter.check(is_stranded=self._suspension.is_away and not has_agent)

    def _await_leftovers(self, output: Output) -> tuple[int, str] | None:
        """Returns their failure, if they have one."""
        enclosure, observer, from_s = self._enclosure, self._observer, self._run_s()
        most_s = self._order.grace_s if enclosure.status else None
        leftovers = Leftovers(output.note, lambda: enclosure.usage().cpu_s, most_s)

        def ended(process: Process, status: int) -> None:
            leftovers.ended(process, status, self._run_s() - from_s)

        while not self._stop.reason:
            alive = living(enclosure.processes)
            if not enclosure.reap(ended):  # Second, or one that ended meanwhile would go unheard.
                break
            signs = (observer.uses_gpu, observer.progress) if observer else (False, None)
            if not leftovers.are_at_work(alive, self._run_s() - from_s, *signs):
                break
            self._wait_until(lambda: not enclosure.reap(ended), LOOK_S)
        return leftovers.failure

    def _await_streams(self) -> list[int]:
        self._wait_until(lambda: self._attached, _ATTACH_TIMEOUT_S)
        if self._attached is None:
            self._stop.request("cancel")
        return self._attached.descriptors if self._attached else []

    def _end_processes(self, with_grace: bool) -> None:
        pause = partial(self._loop.run_until, lambda: not self._enclosure.reap())
        self._loop.run_until(self._suspension.close)
        is_off_its_gpu = self._suspension.is_away and bool(self._order.gpus)
        grace_s = self._stop.grace_s(is_off_its_gpu) if with_grace else None
        end_job(self._folder, self._enclosure, grace_s, self._order.interactive, pause)
        self._enclosure.reap()

    def _call(self, work: Callable[..., T], *arguments: object) -> T:
        return self._await(self._thread.submit(work, *arguments))

    def _await(self, result: Future[T]) -> T:
        result.add_done_callback(self._loop.wake)
        self._wait_until(result.done)
        if not wait([result], _STUCK_AFTER_S).done:
            result.cancel()  # It may be waiting its turn, and must not start the command later.
            raise _StoppedError
        return result.result()

    def _wait_until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> None:
        """Or until there is a reason to stop."""
        self._loop.run_until(lambda: condition() or self._stop.reason, timeout_s)

    def _obey(self, channel: Channel, commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, Halt):
                self._stop.request(command.reason)
            elif isinstance(command, Steer):
                self._steerer, self._steer = channel, command
                self._keep_pause()
            elif isinstance(command, Deliver) and self._is_running:
                deliver(command.signal, self._enclosure)
            elif isinstance(command, Attach) and len(channel.descriptors) == 3:
                self._attached = self._attached or channel
        if not channel.open:
            if channel is self._attached:
                self._stop.request("cancel")
            if channel is self._steerer:
                self._steer = self._steer.at(FOUND.under(self._steer.ceiling_w))
        if self._observer:
            self._observer.steer(self._steer)

    def _keep_pause(self) -> None:
        if not self._steer.paused:
            self._pause.lift()
        elif self._is_running and not self._stop.reason:
            self._pause.hold()

    def _keep_time_limit(self) -> float | None:
        return self._stop.keep_time_limit(self._steer.time_limit_s, self._run_s())

    def _run_s(self) -> float:
        away_s = self._pause.total_s + self._suspension.total_s
        return time.monotonic() - self._started_s - away_s

    def _sampled(self, sample: Sample) -> None:
        """Called on the observer's thread."""
        sample = replace(sample, usage=self._memory.add_peak(sample.usage), run_s=self._run_s())
        self.connections.broadcast_soon(status := Status(sample))
        self._folder.write_status(status)

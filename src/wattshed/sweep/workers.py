"""The two kinds of work, behind one interface: the user's command, and a framework's kernels."""

import select
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Protocol

import msgspec

from wattshed.host.messages import receive_message, send_message
from wattshed.host.programs import python_command
from wattshed.model.text import unpack
from wattshed.sweep.children import Child, RunFailedError
from wattshed.sweep.kernels.catalogue import Answer, Order
from wattshed.sweep.records import Sweep, Workload
from wattshed.sweep.watch import Observed, Watch

_WARM_UP_S = 0.05


class Worker(Protocol):
    """Works with one thread count. Any of its calls can raise `RunFailedError`."""

    @property
    def is_running(self) -> bool:
        """Whether a process of ours may be on the GPU."""

    def prepare(self, workload: Workload) -> None: ...

    def settle(self, seconds: float) -> None: ...

    def run(self, watch: Watch) -> tuple[Observed, int]:
        """What was observed, and how many times the work was done in it."""

    def close(self) -> None: ...


class CommandWorker:
    is_running = False

    def __init__(
        self, sweep: Sweep, environment: Mapping[str, str], threads: int | None, log: IO[bytes]
    ) -> None:
        command = [unpack(word) for word in sweep.command]
        self._new_child = partial(Child, command, environment, threads, log)
        self._child: Child | None = None

    def prepare(self, workload: Workload) -> None:
        pass

    def settle(self, seconds: float) -> None:
        time.sleep(seconds)

    def run(self, watch: Watch) -> tuple[Observed, int]:
        observed = watch.observe(self._start)
        failure = self._child and self._child.failure()
        self.close()
        if failure:
            raise RunFailedError(failure)
        return observed, 1

    def close(self) -> None:
        if self._child is not None:
            self._child.end()
            self._child = None

    def _start(self) -> Callable[[float], bool]:
        self._child = self._new_child()
        return self._child.has_ended


class KernelWorker:
    """One framework's process. If it dies, the next run starts another."""

    def __init__(
        self, sweep: Sweep, environment: Mapping[str, str], threads: int | None, log: IO[bytes]
    ) -> None:
        self._sweep, self._environment, self._threads, self._log = sweep, environment, threads, log
        self._process: tuple[Child, socket.socket] | None = None
        self._prepared: Workload | None = None
        self._refused: dict[Workload, RunFailedError] = {}

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def prepare(self, workload: Workload) -> None:
        if workload in self._refused:
            raise self._refused[workload]
        if workload == self._prepared:
            return
        self._prepared = None
        try:
            self._process = self._process or self._start(workload.framework or "")
            self._send(Order(workload.kernel, workload.precision, self._sweep.scale))
            self._receive()
        except RunFailedError as error:
            self._refused[workload] = error
            raise
        self._prepared = workload

    def settle(self, seconds: float) -> None:
        """The kernel runs meanwhile, so that the window opens on a warm device."""
        self._send(Order(seconds=max(seconds, _WARM_UP_S)))
        self._receive()

    def run(self, watch: Watch) -> tuple[Observed, int]:
        def start() -> Callable[[float], bool]:
            connection = self._send(Order(seconds=self._sweep.duration_s or 0.0))
            return lambda timeout_s: bool(select.select([connection], [], [], timeout_s)[0])

        return watch.observe(start), self._receive().calls

    def close(self) -> None:
        if self._process is not None:
            child, connection = self._process
            self._process = self._prepared = None
            connection.close()
            child.end()

    def _start(self, framework: str) -> tuple[Child, socket.socket]:
        device = "gpu" if self._sweep.gpus else "cpu"
        command = python_command("wattshed.sweep.kernels.process", framework, device)
        ours, theirs = socket.socketpair()
        with theirs:
            return Child(
                command, self._environment, self._threads, self._log, theirs.fileno()
            ), ours

    def _send(self, order: Order) -> socket.socket:
        assert self._process is not None
        connection = self._process[1]
        try:
            send_message(connection, msgspec.json.encode(order))
        except OSError:
            raise self._died() from None
        return connection

    def _receive(self) -> Answer:
        assert self._process is not None
        try:
            answer = msgspec.json.decode(receive_message(self._process[1], None), type=Answer)
        except (OSError, EOFError):
            raise self._died() from None
        if answer.error:
            raise RunFailedError(answer.error)
        return answer

    def _died(self) -> RunFailedError:
        failure = self._process and self._process[0].failure()
        self.close()
        return RunFailedError(f"the framework's process ended ({failure})")

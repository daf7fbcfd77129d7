"""`wattshed.measure`: the energy of a block of Python."""

import os
import resource
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, Self, TypeVar, cast, overload

from wattshed.hardware.cuda import cards_in, start_cuda
from wattshed.hardware.survey import Surveyor
from wattshed.hardware.visible import (
    CUDA_ORDER,
    CUDA_VISIBLE,
    named_gpus,
    order_in_doubt,
    visible_gpus,
)
from wattshed.metering.sampler import Sampler
from wattshed.metering.window import PERIOD_S, TRACE_PERIOD_S, Part, Result, Window, warnings_about
from wattshed.model.errors import WattshedError
from wattshed.model.measurements.energy import Source
from wattshed.model.measurements.readings import Reading

Function = TypeVar("Function", bound=Callable[..., Any])
Devices = Sequence[int | str]

_ORDER_WARNING = (
    "this machine's GPUs differ, so the numbers in CUDA_VISIBLE_DEVICES may not mean the cards "
    "that are measured. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs."
)


class Measurement:
    """A context manager and a decorator. Its figures are those of the last block or call to end."""

    seconds: float
    energy_j: float | None
    gpu_energy_j: float | None
    cpu_energy_j: float | None
    energy_source: dict[str, Source | None]
    power_w: float | None
    peak_w: float | None
    edp: float | None
    devices: tuple[Part, ...]
    #: With `trace`, the seconds since the start and each device's watts, ten times a second.
    trace: list[tuple[float, dict[str, float]]]

    def __init__(self, devices: Devices | None = None, trace: bool = False) -> None:
        if isinstance(devices, int | str):
            devices = str(devices).split(",")
        self._devices = None if devices is None else [str(one) for one in devices]
        self._keeps_trace = trace
        self._result: Result | None = None
        self.trace = []

    def __enter__(self) -> Self:
        _open.set((*_open.get(), (self, _Recording(self._devices, self._keeps_trace))))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        recording = next(one for owner, one in reversed(_open.get()) if owner is self)
        _open.set(tuple(pair for pair in _open.get() if pair[1] is not recording))
        self._result, self.trace = recording.finish(wait=kind is None), recording.trace
        if kind is None:
            for message in (*recording.warnings, *warnings_about(self._result)):
                warnings.warn(f"wattshed.measure: {message}", RuntimeWarning, stacklevel=2)

    def __call__(self, function: Function) -> Function:
        """The decorated function has this object as its `measurement`."""
        from inspect import iscoroutinefunction

        def measured(*arguments: object, **options: object) -> object:
            with self:
                return function(*arguments, **options)

        async def awaited(*arguments: object, **options: object) -> object:
            with self:
                return await function(*arguments, **options)

        wrapper = wraps(function)(awaited if iscoroutinefunction(function) else measured)
        vars(wrapper)["measurement"] = self
        return cast(Function, wrapper)

    def __repr__(self) -> str:
        if self._result is None:
            return "<Measurement, not ended>"
        sources = ", ".join(f"{part}: {how}" for part, how in self.energy_source.items() if how)
        return f"<Measurement {self.seconds:.3g} s, {self.energy_j:.4g} J ({sources})>"

    def __getattr__(self, name: str) -> Any:
        if name not in Result.__struct_fields__:
            raise AttributeError(f"a measurement has no {name!r}")
        if self._result is None:
            raise WattshedError("a measurement has figures only once its block or call has ended.")
        return getattr(self._result, name)


@overload
def measure(function: Function, /) -> Function: ...
@overload
def measure(*, devices: Devices | None = None, trace: bool = False) -> Measurement: ...
def measure(
    function: Function | None = None, /, *, devices: Devices | None = None, trace: bool = False
) -> Function | Measurement:
    """Measure the time and energy of a `with` block, or of each call of a decorated function.

    It covers the CPUs, and the GPUs that this process can see or that `devices` names by index or
    id. At both ends it waits for the work that PyTorch, JAX or TensorFlow has queued.
    """
    measurement = Measurement(devices, trace)
    return measurement if function is None else measurement(function)


def cuda_device_ids(number: int, uuid: str) -> list[str]:
    """For `devices`: the card that PyTorch knows by these. Not every UUID is a card's id."""
    listed = Sampler(_surveyor(os.getpid()).survey).sample().gpus
    found = [gpu for gpu in listed if gpu.id.endswith(uuid)]
    return [gpu.id for gpu in found or visible_gpus(listed, os.environ)[number:][:1]]


class _Recording:
    """One open window, and the thread that samples it."""

    def __init__(self, devices: list[str] | None, keeps_trace: bool) -> None:
        self.trace: list[tuple[float, dict[str, float]]] = []
        self._keeps_trace = keeps_trace
        self._sampler = Sampler(_surveyor(os.getpid()).survey)
        listed = self._sampler.sample().gpus
        variables = dict(os.environ)
        if devices is None and order_in_doubt(listed, variables):
            ids = _ids_by_number(len(listed), variables.get(CUDA_ORDER, "FASTEST_FIRST"))
            words = map(str.strip, variables[CUDA_VISIBLE].split(","))
            variables[CUDA_VISIBLE] = ",".join(ids.get(word, word) for word in words)
        gpus = visible_gpus(listed, variables) if devices is None else named_gpus(listed, devices)
        in_doubt = devices is None and order_in_doubt(listed, variables)
        self.warnings = [_ORDER_WARNING] if in_doubt else []
        wait_for_devices()
        self._window = Window(self._sampler.sample(full=False), gpus)
        self._start_s, self._start_cpu_s = time.perf_counter(), _cpu_s()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="wattshed.measure", daemon=True)
        self._thread.start()

    def finish(self, wait: bool) -> Result:
        try:
            if wait:
                wait_for_devices()
            seconds, cpu_s = time.perf_counter() - self._start_s, _cpu_s() - self._start_cpu_s
        finally:
            self._ending.set()
            self._thread.join()
        self._add(self._sampler.sample(full=False))
        return self._window.result(seconds, cpu_s)

    def _watch(self) -> None:
        period_s = TRACE_PERIOD_S if self._keeps_trace else PERIOD_S
        while not self._ending.wait(self._sampler.period_s(period_s)):
            self._add(self._sampler.sample_power())

    def _add(self, reading: Reading) -> None:
        watts = self._window.add(reading)
        if self._keeps_trace:
            self.trace.append((time.perf_counter() - self._start_s, watts))


# Kept for each thread and task, so that one object can be entered again while it is open.
_open: ContextVar[tuple[tuple[Measurement, _Recording], ...]] = ContextVar("open", default=())


@cache
def _surveyor(pid: int) -> Surveyor:
    """In this process, since it may have threads and cannot safely fork. One for each `pid`."""
    return Surveyor()


@cache
def _ids_by_number(count: int, order: str) -> dict[str, str]:
    """The card that each number means to CUDA, as far as its driver answers."""
    cards = cards_in(start_cuda("list", count, {CUDA_ORDER: order}).communicate()[0])
    return {str(number): f"GPU-{card.uuid}" for number, card in enumerate(cards)}


def _cpu_s() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def wait_for_devices() -> None:
    """Until the work that PyTorch, JAX or TensorFlow has queued is done.

    Only a framework that is loaded and has started is asked. Starting one would claim GPU memory,
    and would fix settings that the program may still mean to change.
    """
    for name, wait in (("torch", _torch), ("jax", _jax), ("tensorflow", _tensorflow)):
        if (module := sys.modules.get(name)) is not None:
            wait(module)


def _torch(torch: Any) -> None:
    if torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(device):  # To wait on an unused one would open it.
                torch.cuda.synchronize(device)


def _jax(jax: Any) -> None:
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    if started is None or started():
        for array in jax.live_arrays():
            if not array.is_deleted():
                array.block_until_ready()
        jax.effects_barrier()


def _tensorflow(tensorflow: Any) -> None:
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    if getattr(context, "_initialized", False) and tensorflow.executing_eagerly():
        tensorflow.test.experimental.sync_devices()

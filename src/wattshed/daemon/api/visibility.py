"""Keeping new jobs to the GPUs that their submitter's own programs would see."""

from collections.abc import Mapping

from msgspec.structs import replace

from wattshed.daemon.api.context import Call
from wattshed.daemon.api.devices import device_labels
from wattshed.hardware.visible import hidden_gpus, outside_allocation
from wattshed.model.jobs.spec import JobSpec
from wattshed.model.text import quoted
from wattshed.node.agent.orders import without_queues_own

# How people, and Slurm, ask for no GPU. Any other value that shows none is a mistake.
_NO_GPU = ("", "-1", "NoDevFiles")


class Visibility:
    """The variables speak of the submitter's own machine, so other nodes stay open to a job."""

    def __init__(self, call: Call, environment: Mapping[str, str]) -> None:
        own, node = without_queues_own(environment), call.nodes.get(call.caller.node)
        devices = call.state.cluster.devices
        gpus = node.reading.gpus if node else ()
        given = outside_allocation(gpus, own)
        here = [gpu.id for gpu in gpus if gpu.id in devices]
        self._hidden = tuple(sorted(hidden_gpus(gpus, given).intersection(here)))
        shown = device_labels(call.state.cluster, [id for id in here if id not in self._hidden])
        asks_for_none = any(value.strip() in _NO_GPU for value in given.values())
        self._is_for_cpu = bool(self._hidden) and not shown and asks_for_none
        said = " ".join(f"{name}={quoted(own[name])}" for name in given)
        self._note = f"With {said}, jobs may use {', '.join(shown) or 'no GPU'} here."
        self._notes = call.notes

    def bound(self, spec: JobSpec) -> JobSpec:
        if self._hidden and spec.gpus != 0 and self._note not in self._notes:
            self._notes.append(self._note)
        asks = spec.gpus or spec.gpu_types or spec.gpu_mem_bytes or spec.devices
        gpus = 0 if self._is_for_cpu and not asks else spec.gpus
        if (self._hidden, gpus) == (spec.hidden_gpus, spec.gpus):
            return spec
        return replace(spec, hidden_gpus=self._hidden, gpus=gpus)

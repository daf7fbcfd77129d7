"""Before Ampere, some attention has no fused kernel, and takes memory by the square of its length.
A step that has such attention is traced again for those GPUs."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from wattshed.model.machines.gpu_specs import GpuSpec
from wattshed.predict.forecast import Forecast
from wattshed.predict.graph import Graph


def is_older(gpu: GpuSpec) -> bool:
    return gpu.capability < (8, 0)


def forecast_by_age(
    graph: Graph, gpus: Sequence[GpuSpec], forecast: Callable[[list[GpuSpec], bool], Forecast]
) -> Forecast:
    """`graph` is as on Ampere. `forecast` is told whether it must trace again for these GPUs."""
    differs, groups = _needs_ampere(graph), dict[bool, list[GpuSpec]]()
    for gpu in gpus:
        groups.setdefault(differs and is_older(gpu), []).append(gpu)
    parts = [forecast(some, again) for again, some in sorted(groups.items())]
    by_gpu = {one.gpu: one for part in parts for one in part}
    return replace(parts[0], predictions=[by_gpu[gpu.name] for gpu in gpus])


def _needs_ampere(graph: Graph) -> bool:
    return any(
        graph.precision == "bf16" or each.inputs[0].shape[1] != each.inputs[1].shape[1]
        for each in (node.operator for node in graph.nodes)
        if each.kind == "attention" and "backward" not in each.traits
    )

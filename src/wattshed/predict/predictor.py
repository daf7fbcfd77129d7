"""From a graph to a prediction for each GPU."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from wattshed.model.machines.gpu_specs import GpuSpec
from wattshed.model.text import quoted
from wattshed.predict.calibration import read_calibration
from wattshed.predict.coverage import ELSEWHERE, LAUNCH_BOUND, Interval, regime_of, setting_of
from wattshed.predict.forecast import Forecast, OccupancySource, OperatorCost, Prediction
from wattshed.predict.graph import Graph
from wattshed.predict.launch_shapes import kernel_occupancies
from wattshed.predict.memory import BatchLimits, Footprint, footprint_of
from wattshed.predict.occupancy_network import OCCUPANCY_MIDDLE, OCCUPANCY_SCALE, encode_graph
from wattshed.predict.operator_network import OperatorNetwork, encode_step, join_steps
from wattshed.predict.roofline import Floats, Work, costs_of
from wattshed.predict.weights import Weights, load_weights

_COSTLIEST = 5


class Timing(NamedTuple):
    """One step on one GPU. `node_s` covers all the calls of each node."""

    step_s: float
    host_share: float
    power_w: float
    node_s: Floats


class Predictor:
    """The shipped weights, with this machine's calibration if it has one."""

    def __init__(self) -> None:
        self._weights = load_weights()
        self._calibration = read_calibration()
        self.memory = self._weights.memory
        if self._calibration:
            self.memory = replace(self.memory, measured_bytes=self._calibration.contexts)

    def forecast(
        self, graph: Graph, gpus: Sequence[GpuSpec], marked: Graph | None, notes: list[str]
    ) -> Forecast:
        """`marked` is the same step at its marker batch, which gives the largest that fits."""
        work, footprint = Work.of(graph), footprint_of(graph)
        limits = BatchLimits(marked, self.memory) if marked else None
        predictions = [
            self._prediction(graph, work, footprint, gpu, timing, limits)
            for gpu, timing in zip(gpus, self._timings(graph, work, gpus), strict=True)
        ]
        if graph.prompt:
            firsts = self._timings(graph, Work.of(graph.prompt.graph), gpus)
            predictions = [
                replace(one, tokens_per_s=graph.batch / one.step_s, first_token_s=first.step_s)
                for one, first in zip(predictions, firsts, strict=True)
            ]
        return Forecast(
            batch=graph.batch,
            precision=graph.precision,
            train=graph.train,
            parameters=graph.parameters,
            flops=sum(node.calls * node.operator.flops for node in graph.nodes),
            warnings=[*notes, *_warnings(graph)],
            predictions=predictions,
            kv_cache_bytes=graph.prompt.cache_bytes if graph.prompt else None,
            calibrated=self._calibration is not None,
        )

    def _timings(self, graph: Graph, work: Work, gpus: Sequence[GpuSpec]) -> list[Timing]:
        factor = self._calibration.host_factor(graph.train) if self._calibration else 1.0
        weights = self._weights
        return timings_of(work, gpus, weights.operator_networks, weights.vocabulary, factor)

    def _prediction(
        self,
        graph: Graph,
        work: Work,
        footprint: Footprint,
        gpu: GpuSpec,
        timing: Timing,
        limits: BatchLimits | None,
    ) -> Prediction:
        coverage = self._weights.coverage
        outside = list(coverage.outside(graph, gpu, timing.node_s / timing.node_s.sum()))
        regime = regime_of(graph, gpu, timing.host_share)
        if outside and regime != LAUNCH_BOUND:
            regime = ELSEWHERE
        if gpu.product not in coverage.powered_products:
            outside.append("Power was not measured on this GPU: it is scaled from its limit.")
        energy_j = timing.step_s * timing.power_w
        memory_bytes = self.memory.peak_bytes(footprint, gpu)
        least_bytes, most_bytes = (round(memory_bytes * end) for end in coverage.memory_range)
        occupancy, source = _occupancy(graph, work, gpu, timing, self._weights)
        below, above = coverage.occupancy_ranges[source]
        return Prediction(
            gpu=gpu.name,
            step_s=timing.step_s,
            step_range_s=_range(timing.step_s, coverage.time_ranges, regime),
            energy_j=energy_j,
            energy_range_j=_range(energy_j, coverage.energy_ranges, regime),
            power_w=timing.power_w,
            memory_bytes=round(memory_bytes),
            memory_range_bytes=(least_bytes, most_bytes),
            fits=self.memory.needed_bytes(footprint, gpu) <= gpu.memory_bytes,
            largest_batch=limits.largest(gpu) if limits else None,
            occupancy=occupancy,
            occupancy_range=(max(occupancy + below, 0.0), min(occupancy + above, 1.0)),
            occupancy_source=source,
            launch_bound=regime == LAUNCH_BOUND,
            outside=outside,
            operators=_costliest(graph, timing.node_s),
        )


@torch.no_grad()
def timings_of(
    work: Work,
    gpus: Sequence[GpuSpec],
    networks: Sequence[OperatorNetwork],
    vocabulary: Sequence[str],
    host_factor: float = 1.0,
) -> list[Timing]:
    """The geometric mean of what the networks say."""
    steps = join_steps([encode_step(work, gpu, vocabulary) for gpu in gpus])
    node_s, host_s, step_s, power_share = (
        torch.stack(column).double().log().mean(0).exp().numpy()
        for column in zip(*(network(steps, host_factor) for network in networks), strict=True)
    )
    return [
        Timing(float(step), float(host / step), float(share * gpu.tdp_w), nodes)
        for gpu, step, host, share, nodes in zip(
            gpus, step_s, host_s, power_share, np.split(node_s, len(gpus)), strict=True
        )
    ]


def launch_shape_occupancy(work: Work, gpu: GpuSpec, timing: Timing) -> float:
    """The mean over the whole step, with 0 while the GPU waits for the host."""
    occupancies = kernel_occupancies(work, costs_of(work, gpu), gpu)
    return float(timing.node_s @ occupancies / timing.step_s)


def _occupancy(
    graph: Graph, work: Work, gpu: GpuSpec, timing: Timing, weights: Weights
) -> tuple[float, OccupancySource]:
    coverage = weights.coverage
    if setting_of(graph, gpu) in coverage.occupied_settings and coverage.occupied.covers(graph):
        encoded = encode_graph(graph, gpu)
        mean = np.mean([network(encoded).item() for network in weights.occupancy_networks])
        return float(np.clip(OCCUPANCY_MIDDLE + OCCUPANCY_SCALE * mean, 0.001, 1)), "network"
    return launch_shape_occupancy(work, gpu, timing), "launch_shapes"


def _warnings(graph: Graph) -> Iterator[str]:
    unknown = {node.operator.name for node in graph.nodes if node.operator.kind == "unknown"}
    for name in sorted(unknown):
        yield f"the operator {quoted(name)} is unknown. Its time is estimated from bytes moved."


def _range(value: float, ranges: dict[str, Interval], regime: str) -> Interval:
    least, most = ranges.get(regime, ranges[ELSEWHERE])
    return value * least, value * most


def _costliest(graph: Graph, node_s: Floats) -> list[OperatorCost]:
    return [
        OperatorCost(
            operator=(node := graph.nodes[index]).operator.name,
            inputs=[tensor.shape for tensor in node.operator.inputs[:3]],
            place=node.place,
            calls=node.calls,
            time_s=float(node_s[index]),
            time_share=float(node_s[index] / node_s.sum()),
        )
        for index in np.argsort(-node_s)[:_COSTLIEST]
    ]

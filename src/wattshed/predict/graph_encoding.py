"""A graph as DNN-occu's network reads it: like operators merged, and the GPU on every node."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wattshed.model.gpu_specs import GpuSpec
from wattshed.predict.features import node_features
from wattshed.predict.graph import CONVOLUTIONS, Graph
from wattshed.predict.launch_shapes import kernel_occupancies
from wattshed.predict.roofline import Costs, Floats, Work, costs_of, host_s_of, step_s_of

# Attention costs the square of this. The nodes left out are those that take the least time.
MAX_NODES = 32
EDGE_FEATURES = 4


class Graphs(NamedTuple):
    """Graphs padded to one size. `sources` and `targets` count nodes through all of them."""

    nodes: Tensor
    log_shares: Tensor
    edges: Tensor
    sources: Tensor
    targets: Tensor


def encode_graph(graph: Graph, gpu: GpuSpec) -> Graphs:
    work = Work.of(graph)
    costs = costs_of(work, gpu)
    shares = work.calls * costs.kernel_s / (work.calls @ costs.kernel_s)
    occupancies = kernel_occupancies(work, costs, gpu)
    features = np.column_stack(
        [
            node_features(work, costs, gpu),
            2 * occupancies - 1,
            np.tile(_of_step(work, costs, gpu, shares, occupancies), (len(shares), 1)),
        ]
    )
    group_of = _groups(work, costs, shares)
    members = (group_of == np.arange(MAX_NODES)[:, None]) * shares
    group_shares = members.sum(1)
    means = members @ features / np.maximum(group_shares, 1e-300)[:, None]

    is_backward = work.has("backward")
    edges = {
        (group_of[edge.source], group_of[edge.target]): edge
        for edge in sorted(graph.edges, key=lambda edge: edge.tensor_bytes)
        if max(group_of[edge.source], group_of[edge.target]) < MAX_NODES
    }
    backward = is_backward[[edge.target for edge in edges.values()]]
    size = np.log1p([edge.tensor_bytes for edge in edges.values()]) / 4 - 4
    bandwidth = np.full(len(edges), np.log(gpu.bandwidth_bytes_per_s / 1e12))
    return Graphs(
        torch.tensor(means).float()[None],
        torch.tensor(group_shares).log().float()[None],
        torch.tensor(np.column_stack([backward, ~backward, size, bandwidth])).float(),
        *torch.tensor(list(edges), dtype=torch.int64).view(-1, 2).unbind(1),
    )


def join_graphs(graphs: Sequence[Graphs]) -> Graphs:
    numbered = [
        one._replace(sources=one.sources + i * MAX_NODES, targets=one.targets + i * MAX_NODES)
        for i, one in enumerate(graphs)
    ]
    return Graphs(*map(torch.cat, zip(*numbered, strict=True)))


def _groups(work: Work, costs: Costs, shares: Floats) -> NDArray[np.int64]:
    """Numbers the sets of like nodes, from the one that takes the most time."""
    balance = np.round(np.log(costs.compute_s / costs.memory_s).clip(-2, 2))
    likeness = np.column_stack([work.kinds, work.traits, balance + 0.0, costs.waves < 2])
    _, group_of = np.unique(likeness, axis=0, return_inverse=True)
    group_of = group_of.ravel()
    return np.argsort(np.argsort(-np.bincount(group_of, shares), kind="stable"))[group_of]


def _of_step(work: Work, costs: Costs, gpu: GpuSpec, shares: Floats, occupancies: Floats) -> Floats:
    step_s, busy_s = step_s_of(work, costs), work.calls @ costs.kernel_s
    moved = work.calls @ (work.read_bytes + work.written_bytes)
    values = [
        np.log(step_s / 0.03) / 2,
        np.log(host_s_of(work) / busy_s).clip(-4, 4),
        4 * busy_s / step_s - 3,
        8 * shares @ occupancies - 4,
        4 * shares @ work.is_a(*CONVOLUTIONS, "matmul") - 2,
        np.log(work.calls @ work.flops / moved / 30),
        np.log(work.read_bytes[0] / step_s / 1e8 + 0.1),  # What the loader must supply.
        np.log(gpu.fp32_flop_per_s / 3e13),
        np.log(gpu.memory_bytes / 3e10),
        np.log(gpu.sm_count / 100),
    ]
    return np.array(values)

"""DNN-occu's network: a node-edge encoder, two Graphormer layers and a Set Transformer decoder.

It departs from the paper in size, since there are few labels to learn from, and in two ways: a node
keeps its own state beside its messages, and pooling starts from each node's share of the time.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from wattshed.predict.graph_encoding import EDGE_FEATURES, Graphs

# The network is fitted to occupancy less the first, over the second.
OCCUPANCY_MIDDLE, OCCUPANCY_SCALE = 0.25, 0.1
_HEADS = 2
_SEEDS = 2


class GraphNetwork(nn.Module):
    def __init__(self, features: int, width: int, outputs: int = 1) -> None:
        super().__init__()
        self.features, self.width = features, width
        self.encoder = _NodeEdgeEncoder(features, width)
        self.graphormer = nn.ModuleList([_GraphormerLayer(width), _GraphormerLayer(width)])
        self.before_pooling = _feed_forward(width)
        self.seeds = nn.Parameter(torch.randn(1, _SEEDS, width) * 0.1)
        self.pooling = _AttentionBlock(width)
        self.decoder = _AttentionBlock(width)
        self.head = nn.Sequential(
            nn.Linear(_SEEDS * width, width), nn.SiLU(), nn.Linear(width, outputs)
        )

    def forward(self, graphs: Graphs) -> Tensor:
        state = self.encoder(graphs)
        by_time = graphs.log_shares[:, None, None]
        present = by_time.isfinite()
        for layer in self.graphormer:
            state = layer(state, present)
        seeds = self.seeds.expand(len(state), -1, -1)
        pooled = self.pooling(seeds, state + self.before_pooling(state), by_time)
        result: Tensor = self.head(self.decoder(pooled, pooled, None).flatten(1))
        return result


class _NodeEdgeEncoder(nn.Module):
    """ANEE: an edge, scaled by attention between its ends, gates the message along it."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.node = nn.Linear(features, width)
        self.attention = nn.Linear(2 * width, 1)
        self.edge = nn.Linear(EDGE_FEATURES, width)
        self.message = nn.Linear(width, width)

    def forward(self, graphs: Graphs) -> Tensor:
        nodes = functional.leaky_relu(self.node(graphs.nodes.flatten(0, 1)))
        source, target = (nodes.index_select(0, end) for end in (graphs.sources, graphs.targets))
        edges = (self.attention(torch.cat([source, target], 1)) * self.edge(graphs.edges)).sigmoid()
        messages = self.message(edges).softmax(1) * source
        received = torch.zeros_like(nodes).index_add(0, graphs.targets, messages)
        return (nodes + functional.leaky_relu(received)).view(*graphs.nodes.shape[:2], -1)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, asking: Tensor, asked: Tensor, bias: Tensor | None) -> Tensor:
        parts = (self.query(asking), *self.key_value(asked).chunk(2, 2))
        query, key, value = (part.unflatten(2, (_HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, bias)
        result: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return result


class _GraphormerLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = _Attention(width)
        self.feed_forward = _feed_forward(width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])

    def forward(self, state: Tensor, present: Tensor) -> Tensor:
        normal = self.norms[0](state)
        state = state + self.attention(normal, normal, present)
        result: Tensor = state + self.feed_forward(self.norms[1](state))
        return result


class _AttentionBlock(nn.Module):
    """The Set Transformer's MAB."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = _Attention(width)
        self.feed_forward = _feed_forward(width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])

    def forward(self, asking: Tensor, asked: Tensor, bias: Tensor | None) -> Tensor:
        state = self.norms[0](asking + self.attention(asking, asked, bias))
        result: Tensor = self.norms[1](state + self.feed_forward(state))
        return result


def _feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

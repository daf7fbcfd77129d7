"""The trained predictor, and the safetensors file that holds it."""

import os
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import msgspec
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from wattshed.predict.coverage import Coverage
from wattshed.predict.memory import MemoryModel
from wattshed.predict.occupancy_network import OccupancyNetwork
from wattshed.predict.operator_network import OperatorNetwork

FORMAT = "wattshed-predictor/1"
SHIPPED = str(files("wattshed.predict") / "weights.safetensors")


@dataclass(frozen=True)
class Weights:
    """Each list is an ensemble: one network for each fold that was held out in training."""

    operator_networks: list[OperatorNetwork]
    occupancy_networks: list[OccupancyNetwork]
    vocabulary: list[str]
    memory: MemoryModel
    coverage: Coverage


class _Header(msgspec.Struct):
    """An ensemble's shape is its members, their features and their width."""

    operator_shape: tuple[int, int, int]
    occupancy_shape: tuple[int, int, int]
    vocabulary: list[str]
    memory: MemoryModel
    coverage: Coverage = msgspec.field(name="experience")


def save_weights(weights: Weights, path: str | os.PathLike[str]) -> None:
    operator, occupancy = weights.operator_networks, weights.occupancy_networks
    header = _Header(
        (len(operator), operator[0].read.in_features, operator[0].read.out_features),
        (len(occupancy), occupancy[0].features, occupancy[0].width),
        weights.vocabulary,
        weights.memory,
        weights.coverage,
    )
    metadata = {FORMAT: msgspec.json.encode(header, order="deterministic").decode()}
    save_file(_all_of(weights).state_dict(), path, metadata)


@cache
def load_weights() -> Weights:
    with safe_open(SHIPPED, "pt") as file:
        header = msgspec.json.decode(file.metadata()[FORMAT], type=_Header)
    members, features, width = header.operator_shape
    operator = [OperatorNetwork(features, len(header.vocabulary), width) for _ in range(members)]
    members, features, width = header.occupancy_shape
    occupancy = [OccupancyNetwork(features, width) for _ in range(members)]
    weights = Weights(operator, occupancy, header.vocabulary, header.memory, header.coverage)
    _all_of(weights).float().requires_grad_(False).load_state_dict(load_file(SHIPPED))
    return weights


def _all_of(weights: Weights) -> nn.Module:
    return nn.ModuleDict(
        {
            "operator": nn.ModuleList(weights.operator_networks),
            "occupancy": nn.ModuleList(weights.occupancy_networks),
        }
    )

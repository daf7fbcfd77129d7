"""GPUMemNet's synthetic CNNs and MLPs, rebuilt from their lists of layers."""

import ast
import re
from collections.abc import Iterator
from functools import partial
from math import isqrt

import torch
from torch import nn

from benchmarks.prediction.labels import Label, cached_graph, gpu_named, rows_of
from benchmarks.reference import shared_path
from wattshed.predict.capture.step import capture_step
from wattshed.predict.capture.weightless import build_weightless
from wattshed.predict.graph import Graph

# Its type, the elements that it gives for one sample, and its parameters.
Layer = tuple[str, int, int]

CNNS, MLPS = "GPUMemNet CNNs", "GPUMemNet MLPs"

_GROWTH = 32
_MLP_STRIDE = 8  # The MLPs are near copies of each other, and would drown the CNNs.


def cnns() -> Iterator[Label]:
    """The runs that ended and list their layers."""
    for row in rows_of(shared_path("data", "gpumemnet", "cnn_data_step1.csv.gz")):
        if row["Status"] == "SUCCESSFUL" and row["Activations-Params"] != "[]":
            yield _label(CNNS, row)


def crashes() -> Iterator[Label]:
    """The runs that ran out of memory."""
    for row in rows_of(shared_path("data", "gpumemnet", "cnn_data_step1.csv.gz")):
        if row["Status"] != "SUCCESSFUL" and row["Activations-Params"] != "[]":
            yield _label("GPUMemNet crashes", row)


def mlps() -> Iterator[Label]:
    for file in ("mlp_data_step1.csv.gz", "mlp_data_step2.csv.gz"):
        for row in rows_of(shared_path("data", "gpumemnet", file))[::_MLP_STRIDE]:
            if row["Activations-Params"] != "[]":
                yield _label(MLPS, row)


def _label(table: str, row: dict[str, str]) -> Label:
    occupancy = float(row["Avg SMOCC"])
    return Label(
        table=table,
        name=row["Filename"],
        family=_setting(row, "arch"),
        gpu=gpu_named("A100 SXM4 40GB"),
        graph=cached_graph(("gpumemnet", row["Filename"]), partial(_graph, row)),
        memory_bytes=float(row["Max GPU Memory (MiB)"]) * 2**20,
        occupancy=occupancy if occupancy > 0 else None,
    )


def _setting(row: dict[str, str], name: str) -> str:
    return re.search(rf"{name}:([a-z\d]+)", row["Filename"])[1]


def _graph(row: dict[str, str]) -> Graph:
    layers: list[Layer] = ast.literal_eval(row["Activations-Params"])
    if "input_size" in row["Filename"]:
        side = int(_setting(row, "input_size"))
        shape = (int(_setting(row, "input_channels")), side, side)
        model = build_weightless(partial(_cnn, layers, shape[0], side, _setting(row, "arch")))
    else:
        shape = (int(_setting(row, "input")),)
        model = build_weightless(partial(_mlp, layers, shape[0]))
    inputs = torch.empty(int(row["Batch Size"]), *shape, device="meta")
    return capture_step(model, inputs, precision="fp32", train=True, optimizer="adam")


def _mlp(layers: list[Layer], width: int) -> nn.Module:
    model = nn.Sequential()
    for kind, elements, _ in layers:
        model.append(nn.Linear(width, elements) if kind == "linear" else _other(kind, elements))
        width = elements
    return model


def _other(kind: str, channels: int) -> nn.Module:
    special = {
        "batchnorm2d": partial(nn.BatchNorm2d, channels),
        "batch_normalization": partial(nn.BatchNorm1d, channels),
        "dropout": nn.Dropout,
        "Softmax": partial(nn.Softmax, 1),
    }
    return (special.get(kind) or getattr(nn, kind))()


def _cnn(layers: list[Layer], channels: int, side: int, shape: str) -> nn.Module:
    head = next(index for index, layer in enumerate(layers) if layer[0] == "adaptive_avg_pool2d")
    starts = [index for index, layer in enumerate(layers[:head]) if layer[0] == "conv2d"]
    units = [layers[start:end] for start, end in zip(starts, [*starts[1:], head], strict=False)]
    body = {"residual": _residual, "dense": _dense}.get(shape, _plain)(units, channels, side)
    width, classes = layers[head][1], layers[head + 1][1]
    pool = (nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(*body, *pool, nn.Linear(width, classes), nn.Softmax(1))


def _unit(unit: list[Layer], channels: int, side: int, kernel: int) -> tuple[nn.Module, int, int]:
    """A convolution with what follows it, and the channels and side of what it gives."""
    _, elements, parameters = unit[0]
    filters, rest = divmod(parameters, channels * kernel**2 + 1)
    assert rest == 0, unit
    new_side = isqrt(elements // filters)
    convolution = nn.Conv2d(channels, filters, kernel, 1 + (new_side < side), kernel // 2)
    others = (_other(kind, filters) for kind, *_ in unit[1:])
    return nn.Sequential(convolution, *others), filters, new_side


def _plain(units: list[list[Layer]], channels: int, side: int) -> Iterator[nn.Module]:
    for unit in units:
        module, channels, side = _unit(unit, channels, side, 3)
        yield module


def _residual(units: list[list[Layer]], channels: int, side: int) -> Iterator[nn.Module]:
    while units:
        shortcut: nn.Module = nn.Identity()
        if all(kind in ("conv2d", "batchnorm2d") for kind, *_ in units[0]):
            shortcut, _, _ = _unit(units.pop(0), channels, side, 1)
        first, channels, side = _unit(units.pop(0), channels, side, 3)
        second, channels, side = _unit(units.pop(0), channels, side, 3)
        yield _Sum(shortcut, nn.Sequential(first, second))


def _dense(units: list[list[Layer]], channels: int, side: int) -> Iterator[nn.Module]:
    while units:
        if units[0][0][2] == (channels * 9 + 1) * _GROWTH:
            widths = [channels + index * _GROWTH for index in range(4)]
            yield _Concatenation([_unit(units.pop(0), width, side, 3)[0] for width in widths])
            channels += 4 * _GROWTH
        else:
            transition, channels, side = _unit(units.pop(0), channels, side, 1)
            yield nn.Sequential(transition, nn.AvgPool2d(min(side, 2)))
            side = max(side // 2, 1)


class _Sum(nn.ModuleList):
    def __init__(self, *branches: nn.Module) -> None:
        super().__init__(branches)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self[0](images) + self[1](images)


class _Concatenation(nn.ModuleList):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = [images]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)

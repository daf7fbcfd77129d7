"""The labels of single operators: NeuSight's training set, and Vidur's large matrix products."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.prediction.labels import Label, cached, gpu_named, rows_of
from benchmarks.reference import shared_path
from wattshed.predict.capture.aten import operators_of
from wattshed.predict.graph import Graph, GraphBuilder, Precision

FAMILY = "single operators"

_ROWS_PER_FILE = 1000
_VIDUR_GPUS = {"a100": "A100 SXM4 80GB", "a40": "A40", "h100": "H100"}
aten = torch.ops.aten


def kernels() -> list[Label]:
    return cached("labels", "kernels", list[Label], lambda: [*_neusight(), *_vidur()])


def _neusight() -> Iterator[Label]:
    for path in sorted(shared_path("data", "neusight", "ops-train").glob("*.csv.gz")):
        rows = rows_of(path)
        for row in rows[:: max(len(rows) // _ROWS_PER_FILE, 1) | 1]:
            yield Label(
                table="NeuSight operators",
                name=row["OPName"],
                family=FAMILY,
                gpu=gpu_named(row["Device"]),
                graph=_graph(*_neusight_call(row), "fp32"),
                rig=f"NeuSight {row['Device']}",
                tf32=False,
                step_s=float(row["Latency"]) / 1000,
            )


def _neusight_call(row: dict[str, str]) -> tuple[object, tuple[object, ...]]:
    def tensor(*columns: str) -> torch.Tensor:
        return torch.empty([int(row[column]) for column in columns], device="meta")

    name = row["OPName"]
    if name == "linear":
        return aten.addmm.default, (tensor("N"), tensor("M", "K"), tensor("N", "K").t())
    if name == "bmm":
        return aten.bmm.default, (tensor("B", "M", "K"), tensor("B", "K", "N"))
    if name == "conv":
        image = tensor("B", "Input_Channel", "Input_Size", "Input_Size")
        weight = tensor("Output_Channel", "Input_Channel", "Kernel_Szie", "Kernel_Szie")
        stride, padding = [int(row["Stride"])] * 2, [int(row["Padding"])] * 2
        settings = (stride, padding, [1, 1], False, [0, 0], 1)
        return aten.convolution.default, (image, weight, None, *settings)
    rows = tensor("B", "H")
    if name == "ln":
        return aten.native_layer_norm.default, (rows, rows.shape[1:], rows[0], rows[0], 1e-5)
    if name == "softmax":
        return aten._softmax.default, (rows, -1, False)
    if name in ("relu", "gelu", "tanh"):
        return getattr(aten, name).default, (rows,)
    if name.startswith("pow"):
        unary = name.endswith("u")
        return (
            (aten.pow.Tensor_Scalar, (rows, 2)) if unary else (aten.pow.Tensor_Tensor, (rows,) * 2)
        )
    return getattr(aten, name[:3]).Tensor, (rows, 2 if name.endswith("u") else rows)


def _vidur() -> Iterator[Label]:
    half = partial(torch.empty, dtype=torch.float16, device="meta")
    for path in sorted(shared_path("data", "vidur").glob("*.csv.gz")):
        for row in rows_of(path)[::5]:
            tokens, width = int(row["num_tokens"]), int(row["n_embd"])
            workers = int(row["num_tensor_parallel_workers"])
            inner = int(row["n_expanded_embd"]) // workers
            for name, (n, k) in {
                "attn_pre_proj": (3 * width // workers, width),
                "attn_post_proj": (width, width // workers),
                "mlp_up_proj": (inner * (1 + (row["use_gated_mlp"] == "True")), width),
                "mlp_down_proj": (width, inner),
            }.items():
                yield Label(
                    table="Vidur operators",
                    name=name,
                    family=FAMILY,
                    gpu=gpu_named(_VIDUR_GPUS[path.name.partition("-")[0]]),
                    graph=_graph(aten.mm.default, (half(tokens, k), half(n, k).t()), "fp16"),
                    rig="Vidur",
                    step_s=float(row[f"time_stats.{name}.median"]) / 1000,
                )


def _graph(function: object, args: tuple[object, ...], precision: Precision) -> Graph:
    builder = GraphBuilder()
    for operator in operators_of(function, args, function(*args)):
        builder.call(operator, "", [], [])
    return builder.graph(parameters=0, batch=1, precision=precision, train=False)

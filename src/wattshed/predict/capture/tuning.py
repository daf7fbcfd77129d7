"""LoRA, quantized weights and gradient checkpointing, applied to a model that has no data.

The layers allocate and compute what PEFT's and bitsandbytes' do, and need neither installed.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted, shorten
from wattshed.predict.capture.errors import failing_as
from wattshed.predict.capture.recorder import Recorder
from wattshed.predict.graph import Quantization

# NF4 has a scale of 4 bytes for every 64 weights.
_BYTES_PER_WEIGHT: dict[Quantization, float] = {"4bit": 0.5 + 4 / 64, "8bit": 1.0}


class Tuning(NamedTuple):
    """`lora` is the adapters' rank. With no `lora_targets`, every linear layer but the head."""

    lora: int | None = None
    lora_targets: tuple[str, ...] = ()
    quantize: Quantization | None = None
    checkpointing: bool = False


AS_IT_IS = Tuning()


def tune(model: nn.Module, tuning: Tuning, recorder: Recorder) -> None:
    if tuning.quantize:
        quantize(model, tuning.quantize)
    if tuning.lora:
        _add_adapters(model, tuning.lora, tuning.lora_targets)
    if tuning.checkpointing:
        _checkpoint(model)
    for parameter in model.parameters():
        recorder.watch(parameter)


def quantize(model: nn.Module, quantization: Quantization) -> None:
    """The head, the embeddings and stacked experts stay as they are, as in transformers."""
    head = _head(model)
    layers = [layer for _, layer in _linear_layers(model) if layer is not head]
    if not layers:
        raise BadInputError("--quantize is for linear layers, and it has none but its last.")
    _replace(model, {layer: _QuantizedLinear(layer, quantization) for layer in layers})


class _QuantizedLinear(nn.Linear):
    def __init__(self, layer: Any, quantization: Quantization) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = _sizes(layer)
        size = int(layer.weight.numel() * _BYTES_PER_WEIGHT[quantization])
        self.weight = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), False)
        vars(self.weight)["unpacked_elements"] = layer.weight.numel()
        self.bias = layer.bias
        self.quantization = quantization

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        half = input if input.element_size() == 2 else input.to(torch.get_autocast_dtype("cpu"))
        output: torch.Tensor = _QuantizedProduct.apply(half, self)  # type: ignore[no-untyped-call]
        return output.to(input.dtype)

    def unpacked(self, dtype: torch.dtype) -> torch.Tensor:
        """One kernel that writes the whole matrix in half precision."""
        return self.weight[:1].expand(self.out_features, self.in_features).to(dtype).contiguous()


class _QuantizedProduct(torch.autograd.Function):
    """The matrix is unpacked again for the gradient, instead of being kept."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, layer: _QuantizedLinear) -> torch.Tensor:
        context.layer = layer
        bias = None if layer.bias is None else layer.bias.to(rows.dtype)
        if layer.quantization == "8bit":
            context.save_for_backward(rows)
        if layer.quantization == "4bit" and rows.numel() == layer.in_features:
            # One row is multiplied by the packed weights, so only those are read.
            width = len(layer.weight) // layer.out_features // 2
            packed = layer.weight[: 2 * width * layer.out_features].view(rows.dtype)
            return functional.linear(rows[..., :width], packed.view(-1, width), bias)
        return functional.linear(rows, layer.unpacked(rows.dtype), bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.layer.unpacked(gradient.dtype), None


class _Adapted(nn.Module):
    """The adapter's weights are single precision, and its products are in the layer's own."""

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__()
        inputs, outputs = _sizes(layer)
        self.layer = layer
        self.down = nn.Parameter(torch.empty(rank, inputs, device="meta"))
        self.up = nn.Parameter(torch.empty(outputs, rank, device="meta"))

    @property
    def weight(self) -> Any:
        return self.layer.weight

    @property
    def bias(self) -> Any:
        return self.layer.bias

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.layer(input)
        kept = input.float().to(input.dtype)  # As PEFT's cast and autocast's leave it.
        low = functional.linear(kept, self.down.to(input.dtype))
        return output + functional.linear(low, self.up.to(input.dtype)) * 2.0


def _add_adapters(model: nn.Module, rank: int, targets: tuple[str, ...]) -> None:
    head, layers = _head(model), list(_linear_layers(model))
    chosen = [layer for _, layer in layers if layer is not head]
    if targets not in ((), ("all-linear",)):
        chosen = [layer for target in targets for layer in _layers_named(target, layers)]
    if not chosen:
        raise BadInputError("--lora is for linear layers, and it has none but its last.")
    model.requires_grad_(False)
    _replace(model, {layer: _Adapted(layer, rank) for layer in chosen})


def _layers_named(target: str, layers: list[tuple[str, nn.Module]]) -> list[nn.Module]:
    """As in PEFT, a target is the end of a layer's dotted name."""
    if found := [layer for name, layer in layers if f".{name}".endswith(f".{target}")]:
        return found
    names = shorten(", ".join({name.rpartition(".")[2]: None for name, _ in layers}), 200)
    raise BadInputError(
        f"--lora-targets: it has no linear layer {quoted(target)}. It has: {names or 'none'}."
    )


def _checkpoint(model: Any) -> None:
    """By the model's own switch, or else around each block in its outermost lists."""
    with failing_as("--checkpointing cannot be turned on"):
        if hasattr(model, "activation_checkpointing_enable"):
            model.activation_checkpointing_enable({"use_reentrant": False})
        elif hasattr(model, "gradient_checkpointing_enable"):  # Before transformers 5.23.
            model.gradient_checkpointing_enable({"use_reentrant": False})
        elif hasattr(model, "set_grad_checkpointing"):
            model.set_grad_checkpointing(True)
        elif blocks := list(_blocks(model)):
            for block in blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        else:
            raise BadInputError("it has no list of blocks. Call torch.utils.checkpoint in it.")


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_listed and not isinstance(child, nn.ModuleList) and list(child.children()):
            yield child
        else:
            yield from _blocks(child)


def _linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """GPT-2 has a class of its own. PyTorch's attention never calls its output layer."""
    for name, module in model.named_modules():
        kind = type(module).__name__
        is_linear = isinstance(module, nn.Linear) or kind == "Conv1D"
        if name and is_linear and kind != "NonDynamicallyQuantizableLinear":
            yield name, module


def _head(model: Any) -> nn.Module | None:
    own = getattr(model, "get_output_embeddings", lambda: None)()
    return own or next((layer for _, layer in reversed(list(_linear_layers(model)))), None)


def _sizes(layer: Any) -> tuple[int, int]:
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    inputs, outputs = layer.weight.shape
    return inputs, outputs


def _replace(model: nn.Module, new_of: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            parent._modules[name] = new_of.get(child, child) if child is not None else None

"""CUDA's automatic mixed precision, which PyTorch applies only to tensors on a GPU."""

# ruff: noqa: SIM905

from collections.abc import Callable
from typing import Any

import torch

from wattshed.predict.capture.tensors import map_tensors

_IN_HALF = frozenset(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution linear "
    "matmul rmatmul mm bmm mv addmm addmv addbmm baddbmm einsum prelu lstm gru rnn_tanh rnn_relu "
    "lstm_cell gru_cell scaled_dot_product_attention grouped_mm".split()
)
_IN_FLOAT = frozenset(
    "layer_norm group_norm rms_norm norm linalg_norm linalg_vector_norm normalize pow rpow exp "
    "expm1 log log2 log10 log1p reciprocal rsqrt softplus logsumexp cdist cosine_similarity "
    "interpolate cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss kl_div "
    "binary_cross_entropy_with_logits".split()
)
# These read half precision and write single precision in one kernel.
_ACCUMULATING = frozenset(["sum", "prod", "cumsum", "cumprod"])
_SOFTMAXES = {"softmax": torch._softmax, "log_softmax": torch._log_softmax}


class Autocast:
    """Like the real one, it casts each weight once and keeps the copy until it is cleared."""

    def __init__(self) -> None:
        self._cast_weights: dict[int, torch.Tensor] = {}

    def clear(self) -> None:
        self._cast_weights.clear()

    def call(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if name in _IN_HALF:
            args, kwargs = map_tensors(self._half, (args, kwargs))
        elif name in _IN_FLOAT:
            args, kwargs = map_tensors(_float, (args, kwargs))
        elif (name in _ACCUMULATING or name in _SOFTMAXES) and _is_untyped_half(args, kwargs):
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            if name in _SOFTMAXES and axis is not None:
                return _SOFTMAXES[name](args[0], axis, True)
            kwargs = kwargs | {"dtype": torch.float32}
        return function(*args, **kwargs)

    def _half(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in (torch.float32, torch.bfloat16):
            return tensor
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor.half()
        if id(tensor) not in self._cast_weights:
            self._cast_weights[id(tensor)] = tensor.half()
        return self._cast_weights[id(tensor)]


def _float(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _is_untyped_half(args: Any, kwargs: dict[str, Any]) -> bool:
    return 0 < len(args) < 4 and args[0].dtype == torch.float16 and kwargs.get("dtype") is None

"""Tensors that a script takes to be on a GPU, and that have only shapes.

Its data stays real until it is moved there. Parameters never have any, wherever they are.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from wattshed.predict.capture.as_on_cuda import GET_DEVICE, AsOnCuda
from wattshed.predict.capture.known_values import KnownValues
from wattshed.predict.capture.recorder import Recorder, in_backward
from wattshed.predict.capture.tensors import tensors_in
from wattshed.predict.graph import Operator

GPU = torch.device("cuda", 0)
_META = torch.device("meta")
_TENSOR: Any = torch.Tensor
_LAZY: Any = nn.UninitializedParameter
_ANSWERS = {
    GET_DEVICE: GPU,
    _TENSOR.is_cuda.__get__: True,
    _TENSOR.is_meta.__get__: False,
    torch.Tensor.get_device: 0,
}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_SET_DATA = _TENSOR.data.__set__
_MAX_GUESSED = 2**12
_SEE_REAL_DEVICE = ("torch.", "wattshed.predict.")


class _TensorType(type):
    """Such as `torch.cuda.FloatTensor`, which older scripts call, or give to `Tensor.type`."""

    def __call__(cls, *args: object) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda()

    def __repr__(cls) -> str:
        return f"torch.cuda.{cls.__name__}"


_KINDS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
TENSOR_TYPES = [
    _TensorType(f"{kind}Tensor", (), {"dtype": getattr(torch, f"{kind}Tensor").dtype})
    for kind in _KINDS
]
_TYPE_NAMES = {str(kind): vars(kind)["dtype"] for kind in TENSOR_TYPES}


class GuessedValues(KnownValues):
    """Between its models' passes a script reads losses and scores, to log them. It gets ones."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0  # How many modules are running.

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.depth or self.has(tensor):
            return super().read(tensor)
        return torch.ones(tensor.shape, dtype=tensor.dtype)

    def follow(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: object
    ) -> None:
        """So that a loss is finite, whether the script asks `isnan` or `isfinite`."""
        super().follow(function, args, kwargs, result)
        if self.depth or not isinstance(result, torch.Tensor) or result.dtype != torch.bool:
            return
        if not self.has(result) and all(t.numel() <= _MAX_GUESSED for t in tensors_in(args)):
            with suppress(RuntimeError):
                self.remember(result, self.compute(function, args, kwargs))


class ScriptRecorder(Recorder):  # type: ignore[no-untyped-call]
    """It leaves the host's tensors alone, and the single numbers that a loop keeps for its log."""

    values: GuessedValues

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        device = (kwargs or {}).get("device")
        with torch._C.DisableTorchFunction():
            if device not in (None, _META) and not any(t.is_meta for t in tensors_in(args)):
                return func(*args, **kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _kernels(self, function: OpOverload, args: Any, result: object) -> list[Operator]:
        in_loop = not self.values.depth and not in_backward()
        if in_loop and all(tensor.numel() == 1 for tensor in tensors_in((args, result))):
            return []
        return super()._kernels(function, args, result)


class FakeCuda(AsOnCuda):
    """`was_asked_for` says whether the script has put anything on the GPU."""

    def __init__(self, recorder: ScriptRecorder) -> None:
        super().__init__(recorder.values)
        self.was_asked_for = False
        self.backward_passes = 0
        self._recorder = recorder
        nn.modules.module.register_module_parameter_registration_hook(self._without_data)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ANSWERS:  # PyTorch's own Python would go on to call CUDA.
            is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith(_SEE_REAL_DEVICE)
            return _ANSWERS[func] if args[0].is_meta and not is_ours else func(*args)
        name = getattr(func, "__name__", "").strip("_")
        self.backward_passes += func is torch.autograd.backward and not in_backward()
        if name in ("to", "parse_to", "device"):  # A bare number would ask the driver for its kind.
            args = tuple(
                _named(one) if at == (name == "to") else one for at, one in enumerate(args)
            )
            kwargs = {key: _named(one) if key == "device" else one for key, one in kwargs.items()}
        if name == "pack_padded_sequence" and args[0].is_meta:
            return _packed(*args)
        if name in ("to", "cuda", "cpu") and isinstance(args[0], torch.Tensor):
            return self._moved(name, args[0], args[1:], kwargs)
        if name == "type" and (dtype := _TYPE_NAMES.get(str((*args[1:], None)[0]))):
            return self._moved("to", args[0], (GPU, dtype), {})
        if name == "pin_memory" or (func == _SET_DATA and args[0].is_meta != args[1].is_meta):
            return args[0]
        kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
        if name == "new_tensor" and args[0].is_meta:
            func, args, kwargs = (
                torch.tensor,
                args[1:],
                {"dtype": args[0].dtype, "device": GPU} | kwargs,
            )
        if name != "parse_to" and func is not torch.device and self._is_gpu(kwargs.get("device")):
            if func in _FROM_DATA:
                return self._on_gpu(func(*args, **kwargs | {"device": None}))
            kwargs = kwargs | {"device": _META}
        return self.call(name, func, args, kwargs)

    def _is_gpu(self, device: Any) -> bool:
        is_gpu = device is not None and (isinstance(device, int) or str(device).startswith("cuda"))
        self.was_asked_for |= is_gpu
        return is_gpu

    def _moved(
        self, name: str, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]
    ) -> torch.Tensor:
        kwargs = {
            key: value for key, value in kwargs.items() if key not in ("copy", "non_blocking")
        }
        device: object = name
        dtype, layout = None, kwargs.get("memory_format")
        if name == "to":
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if self._is_gpu(device) or device == _META:
            tensor = self._on_gpu(tensor)
        elif device is not None and tensor.is_meta and not self._must_stay(tensor):
            with _disable_current_modes():
                tensor = self._recorder.values.read(tensor).clone()
        return tensor.to(dtype or tensor.dtype, memory_format=layout or torch.preserve_format)

    def _must_stay(self, tensor: torch.Tensor) -> bool:
        values = self._recorder.values
        is_trained = isinstance(tensor, nn.Parameter) or tensor.requires_grad
        return is_trained or bool(values.depth and not values.has(tensor))

    def _on_gpu(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        with _disable_current_modes():
            return self._recorder.stand_in(tensor).requires_grad_(tensor.requires_grad)

    def _without_data(self, _: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            if parameter is None or parameter.is_meta:
                return None
            if nn.parameter.is_lazy(parameter):
                return _LAZY(parameter.requires_grad, _META, parameter.dtype)
            return nn.Parameter(self._recorder.stand_in(parameter), parameter.requires_grad)


def _named(device: object) -> object:
    return f"cuda:{device}" if type(device) is int else device


def _packed(
    padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's own kernel wants the sequences to have data, as their lengths have."""
    sizes = (lengths > torch.arange(int(lengths.max()))[:, None]).sum(1)
    rows = (padded.transpose(0, 1) if batch_first else padded).flatten(0, 1)
    return rows[: int(sizes.sum())].clone(), sizes

"""The kernels in PyTorch, compiled by `torch.compile`. On a CPU, that needs a C++ compiler."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from wattshed.sweep.kernels.problems import TRIAD_SCALAR, Array, Problem


def gemm(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def stencil(u: Tensor) -> Tensor:
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def triad(b: Tensor, c: Tensor) -> Tensor:
    return torch.add(b, c, alpha=TRIAD_SCALAR)


def distance(x: Tensor, y: Tensor) -> Tensor:
    return (x[:, None] - y[None]).square().sum(dim=-1).sqrt()


def montecarlo(samples: int, dtype: torch.dtype, device: str) -> Tensor:
    x, y = torch.rand(2, samples, dtype=dtype, device=device)
    inside: Tensor = x * x + y * y <= 1
    return 4 * inside.sum().to(dtype) / samples


class Framework:
    def __init__(self, on_gpu: bool) -> None:
        self._device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)

    def compile(self, problem: Problem) -> Callable[[], Tensor]:
        inputs = [torch.from_numpy(array).to(self._device) for array in problem.arrays]
        if problem.kernel == "spmv":
            # torch.compile does not take sparse tensors. This is one call into MKL or cuSPARSE.
            values, columns, x = inputs
            starts = torch.arange(0, values.numel() + 1, values.shape[1]).to(columns)
            matrix = torch.sparse_csr_tensor(starts, columns.ravel(), values.ravel(), (len(x),) * 2)
            return partial(torch.mv, matrix, x)
        kernels: dict[str, Callable[..., Tensor]] = {
            one.__name__: one for one in (gemm, stencil, triad, distance, montecarlo)
        }
        kernel = torch.compile(kernels[problem.kernel], fullgraph=True, dynamic=False)
        if problem.kernel == "montecarlo":
            return partial(kernel, problem.samples, getattr(torch, problem.dtype), self._device)
        return partial(kernel, *inputs)

    def wait(self, result: Tensor) -> None:
        if result.is_cuda:
            torch.cuda.synchronize()

    def is_on_gpu(self, result: Tensor) -> bool:
        return result.is_cuda

    def to_numpy(self, result: Tensor) -> Array:
        return result.cpu().numpy()

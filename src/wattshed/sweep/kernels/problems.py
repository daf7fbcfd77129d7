"""Each kernel's inputs, and the answer that NumPy gives."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TRIAD_SCALAR = 3.0
_NONZEROS_A_ROW = 16
_DIMENSIONS = 16
# The CPU's sizes spill out of its caches. A GPU's are this many times as large.
_GPU_SCALE = 16
# NumPy checks so many rows of a large product, which keeps the check quick.
_CHECKED_ROWS = 64
_DTYPES = {"fp32": "float32", "fp64": "float64"}
_TOLERANCES = {"fp32": 1e-4, "fp64": 1e-10}


class Problem(NamedTuple):
    """`expected` is the start of the result. The sparse matrix is given by rows of equal length."""

    kernel: str
    dtype: str
    arrays: tuple[Array, ...]
    expected: Array
    tolerance: float
    samples: int = 0

    def check(self, result: Array) -> None:
        if result.dtype != self.dtype:
            raise ValueError(f"the result is {result.dtype}, and not {self.dtype}")
        start = np.atleast_1d(result)[: len(self.expected)]
        if not np.allclose(start, self.expected, rtol=self.tolerance, atol=0):
            raise ValueError("the result does not agree with NumPy")


def make_problem(kernel: str, precision: str, scale: float, on_gpu: bool) -> Problem:
    dtype = _DTYPES[precision]
    scale *= _GPU_SCALE if on_gpu else 1
    if kernel == "montecarlo":
        # Each framework has its own generator, so agreement is within six standard deviations.
        samples = max(int(2**22 * scale), 2**12)
        deviation = math.sqrt((4 - math.pi) / math.pi / samples)
        return Problem(kernel, dtype, (), np.array([np.pi]), 6 * deviation, samples)
    chance = np.random.default_rng(0)

    def uniform(*shape: int) -> Array:
        return chance.random(shape).astype(dtype, copy=False)

    arrays, expected = _MAKERS[kernel](uniform, scale)
    return Problem(kernel, dtype, arrays, expected, _TOLERANCES[precision])


Uniform = Callable[..., Array]
Made = tuple[tuple[Array, ...], Array]


def _side(length: int, scale: float) -> int:
    return max(round(length * math.sqrt(scale) / 8) * 8, 8)


def _gemm(uniform: Uniform, scale: float) -> Made:
    side = _side(1024, scale)
    a, b = uniform(side, side), uniform(side, side)
    return (a, b), a[:_CHECKED_ROWS] @ b


def _stencil(uniform: Uniform, scale: float) -> Made:
    """One Jacobi step: each inner cell becomes the mean of itself and its four neighbours."""
    side = _side(2048, scale)
    grid = uniform(side, side)
    top = grid[: _CHECKED_ROWS + 2]
    shifts = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
    return (grid,), np.mean([np.roll(top, by, (0, 1)) for by in shifts], axis=0)[1:-1, 1:-1]


def _spmv(uniform: Uniform, scale: float) -> Made:
    band = max(int(2**14 * scale), 1)
    rows = band * _NONZEROS_A_ROW
    # One column from each band keeps a row's columns sorted and distinct.
    within = np.minimum((uniform(rows, _NONZEROS_A_ROW) * band).astype(np.int32), band - 1)
    columns = within + np.arange(0, rows, band, dtype=np.int32)
    values, x = uniform(rows, _NONZEROS_A_ROW), uniform(rows)
    return (values, columns, x), (values * x[columns]).sum(axis=1)


def _triad(uniform: Uniform, scale: float) -> Made:
    length = max(int(2**23 * scale), 8)
    b, c = uniform(length), uniform(length)
    return (b, c), b + TRIAD_SCALAR * c


def _distance(uniform: Uniform, scale: float) -> Made:
    count = _side(1024, scale)
    x, y = uniform(count, _DIMENSIONS), uniform(count, _DIMENSIONS)
    return (x, y), np.linalg.norm(x[:_CHECKED_ROWS, None] - y[None], axis=-1)


_MAKERS = {
    "gemm": _gemm,
    "stencil": _stencil,
    "spmv": _spmv,
    "triad": _triad,
    "distance": _distance,
}

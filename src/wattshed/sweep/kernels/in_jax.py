"""The kernels in JAX, compiled by `jax.jit`."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

# JAX would otherwise claim three quarters of the card as it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from wattshed.sweep.kernels.problems import TRIAD_SCALAR, Array, Problem


def gemm(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision="highest")  # A GPU would otherwise drop to TF32.


def stencil(u: Any) -> Any:
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def spmv(matrix: Any, x: Any) -> Any:
    return matrix @ x


def triad(b: Any, c: Any) -> Any:
    return b + TRIAD_SCALAR * c


def distance(x: Any, y: Any) -> Any:
    return jnp.sqrt(jnp.sum((x[:, None] - y[None]) ** 2, axis=-1))


def montecarlo(key: Any, samples: int, dtype: str) -> Any:
    x, y = jax.random.uniform(key, (2, samples), dtype)
    return 4 * jnp.sum(x * x + y * y <= 1, dtype=jnp.int32).astype(dtype) / samples


class Framework:
    def __init__(self, on_gpu: bool) -> None:
        jax.config.update("jax_enable_x64", True)
        if not on_gpu:
            jax.config.update("jax_platforms", "cpu")

    def compile(self, problem: Problem) -> Callable[[], Any]:
        if problem.kernel == "montecarlo":
            kernel = jax.jit(partial(montecarlo, samples=problem.samples, dtype=problem.dtype))
            return partial(kernel, jax.random.key(0))
        inputs: list[Any] = [jax.device_put(array) for array in problem.arrays]
        if problem.kernel == "spmv":
            values, columns, x = inputs
            starts = jnp.arange(0, values.size + 1, values.shape[1], dtype=columns.dtype)
            parts = values.ravel(), columns.ravel(), starts
            inputs = [sparse.BCSR(parts, shape=(len(x), len(x)), indices_sorted=True), x]
        kernels = {one.__name__: one for one in (gemm, stencil, spmv, triad, distance)}
        return partial(jax.jit(kernels[problem.kernel]), *inputs)

    def wait(self, result: Any) -> None:
        result.block_until_ready()

    def is_on_gpu(self, result: Any) -> bool:
        return all(device.platform == "gpu" for device in result.devices())

    def to_numpy(self, result: Any) -> Array:
        return np.asarray(result)

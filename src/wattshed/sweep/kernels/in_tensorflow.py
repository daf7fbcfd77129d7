"""The kernels in TensorFlow, compiled by `tf.function` and XLA."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from wattshed.sweep.kernels.problems import TRIAD_SCALAR, Array, Problem


def gemm(a: Any, b: Any) -> Any:
    return tf.matmul(a, b)


def stencil(u: Any) -> Any:
    return 0.2 * tf.add_n([u[1:-1, 1:-1], u[:-2, 1:-1], u[2:, 1:-1], u[1:-1, :-2], u[1:-1, 2:]])


def spmv(matrix: Any, x: Any) -> Any:
    return tf.sparse.sparse_dense_matmul(matrix, x[:, None])[:, 0]


def triad(b: Any, c: Any) -> Any:
    return b + TRIAD_SCALAR * c


def distance(x: Any, y: Any) -> Any:
    return tf.sqrt(tf.reduce_sum(tf.square(x[:, None] - y[None]), axis=-1))


def montecarlo(seed: Any, samples: int, dtype: str) -> Any:
    points = tf.random.stateless_uniform((2, samples), seed, dtype=dtype)
    inside = tf.reduce_sum(tf.square(points), axis=0) <= 1
    return 4 * tf.cast(tf.math.count_nonzero(inside), dtype) / samples


class Framework:
    def __init__(self, on_gpu: bool) -> None:
        gpus = tf.config.list_physical_devices("GPU") if on_gpu else []
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        # With soft placement, an operation that has no GPU kernel would run on the CPU unnoticed.
        tf.config.set_soft_device_placement(False)
        self._device = "/GPU:0" if gpus else "/CPU:0"

    def compile(self, problem: Problem) -> Callable[[], Any]:
        with tf.device(self._device):
            kernel, inputs = self._build(problem)

        def call() -> Any:
            with tf.device(self._device):
                return kernel(*inputs)

        return call

    def wait(self, result: Any) -> None:
        tf.test.experimental.sync_devices()

    def is_on_gpu(self, result: Any) -> bool:
        return "GPU" in result.backing_device

    def to_numpy(self, result: Any) -> Array:
        return np.asarray(result)

    def _build(self, problem: Problem) -> tuple[Any, list[Any]]:
        if problem.kernel == "montecarlo":
            kernel = partial(montecarlo, samples=problem.samples, dtype=problem.dtype)
            return tf.function(kernel, jit_compile=True), [tf.constant([0, 1], tf.int64)]
        if problem.kernel == "spmv":
            values, columns, x = problem.arrays
            rows = np.repeat(np.arange(len(x)), values.shape[1])
            places = np.stack([rows, columns.ravel()], axis=1)
            matrix = tf.SparseTensor(places, values.ravel(), (len(x), len(x)))
            return tf.function(spmv), [matrix, tf.identity(x)]  # XLA has no sparse tensors.
        kernels = {one.__name__: one for one in (gemm, stencil, triad, distance)}
        inputs = [tf.identity(array) for array in problem.arrays]
        return tf.function(kernels[problem.kernel], jit_compile=True), inputs

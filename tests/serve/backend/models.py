"""Small ONNX models, and a back end that serves one."""

import subprocess
from contextlib import contextmanager

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from tests.queue_driver import COMMAND
from tests.standin.running import started

_HEADER = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3]>\n'


def write_model(path, graph, **weights):
    """`graph` is in ONNX's textual syntax."""
    model = onnx.parser.parse_model(_HEADER + graph)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, path)
    return str(path)


def perceptron(path, inputs=4, hidden=16):
    """From `x`, float[N, inputs], to `scores`, float[N, 3], and `label`, int64[N]."""
    random = np.random.default_rng(0)
    graph = f"""net (float[N, {inputs}] x) => (float[N, 3] scores, int64[N] label) {{
        a = MatMul(x, first)
        b = Relu(a)
        scores = MatMul(b, second)
        label = ArgMax<axis = 1, keepdims = 0>(scores)
    }}"""
    first, second = (random.normal(size=s).astype("f") for s in [(inputs, hidden), (hidden, 3)])
    return write_model(path, graph, first=first, second=second)


@contextmanager
def backend(path, *options, **popen):
    """The URL of a back end that serves this file, and its process."""
    command = [*COMMAND, "serve", str(path), "--listen", "127.0.0.1:0"]
    with started([*command, *options], stdin=subprocess.DEVNULL, **popen) as child:
        url = child.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:")
        yield url, child

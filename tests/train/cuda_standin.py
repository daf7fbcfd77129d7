"""The part of `torch.cuda` that the graphs engine uses, on a CPU.

Like a real graph, a replay repeats the captured operators on the very same tensors and runs no
Python. Every wait and replay goes in a log.
"""

import warnings
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from wattshed.train.engines.graphs import Graphs


class Stream:
    def __init__(self, cuda):
        self._cuda = cuda

    def wait_stream(self, other):
        self._cuda.log.append(("wait", self, other))


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = operator(*args, **kwargs or {})
        self._calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self._cuda.log.append(("replay", self._cuda.current_stream()))
        for operator, args, kwargs, captured in self._calls:
            fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(captured), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class Cuda:
    get_rng_state = staticmethod(torch.get_rng_state)

    def __init__(self):
        self.log = []
        self.main = Stream(self)
        self._current = self.main
        self._watcher = None

    def Stream(self):
        return Stream(self)

    def CUDAGraph(self):
        return Graph(self)

    def current_stream(self):
        return self._current

    @contextmanager
    def stream(self, stream):
        outer, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = outer

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        with self.stream(stream), graph:
            yield

    def get_sync_debug_mode(self):
        return 0

    def set_sync_debug_mode(self, mode):
        if mode == "error":
            warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=2)
            self._watcher = Graph(self).__enter__()
        else:
            self._watcher.__exit__(None, None, None)


def graphs_on(cuda):
    return type("GraphsOnStandIn", (Graphs,), {"cuda": cuda})

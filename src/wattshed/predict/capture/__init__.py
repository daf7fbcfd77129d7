"""Models in, graphs out, with no weights allocated and no GPU.

`sources` finds a model by its name. A PyTorch module runs in `step` on tensors that have shapes and
no data, under two interceptors: `as_on_cuda`, above autograd, makes the choices that CUDA would,
and `recorder`, below it, writes down each operator. `onnx_file` reads a graph that is already one.
"""

"""Models in, graphs out, with no weights allocated and no GPU.

`sources` finds a model by its name, in the `libraries` or the user's `factories`, and builds it
`weightless`. A PyTorch module runs in `step` on tensors that have shapes and no data, under two
interceptors. `as_on_cuda`, above autograd, makes the choices that CUDA would (see also `fused`).
`recorder`, below it, writes down each operator (`aten`, `shapes`, `known_values`). `tuning`,
`updates` and `generation` add adapters, the optimizer and a cache. `onnx_file` reads a graph that
is already one (`onnx_operators`, `onnx_shapes`). `errors` words what other people's code raises.
"""

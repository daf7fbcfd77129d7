"""Inference serving: measuring a server, and serving the same traffic with less energy.

`load` is the generator, `gateway` the proxy, `routing` its decisions, and `backend` the built-in
ONNX server. `http` is the server layer under the gateway and the back end.
"""

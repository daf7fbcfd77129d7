"""The built-in back end: one ONNX file behind the Open Inference Protocol, with dynamic batching.

    serve_model("model.onnx", "127.0.0.1", 8000, on_listening=print)    # until TERM, INT or HUP

    python -m wattshed.serve.backend model.onnx --listen 127.0.0.1:0    # prints its URL first

The model is named after its file, without `.onnx`, unless `name` is given. `on_listening` gets a
`Serving`, with the URL, once requests can be sent.
"""

from wattshed.model.errors import MissingExtraError

try:
    from wattshed.serve.backend.service import MAX_BATCH, Serving, serve_model
except ModuleNotFoundError as error:
    raise MissingExtraError("serve", error.name or "onnxruntime") from None

__all__ = ["MAX_BATCH", "Serving", "serve_model"]

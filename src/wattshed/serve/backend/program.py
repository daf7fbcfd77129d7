"""Loading a model, and serving it on the Open Inference Protocol's routes and some of Triton's."""

import logging
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec
import numpy as np

from wattshed import __version__
from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted
from wattshed.serve.addresses import Address
from wattshed.serve.backend import messages
from wattshed.serve.backend.batcher import Batcher, Outcome, QueuedRequest, Stacker
from wattshed.serve.backend.messages import MAX_BODY_BYTES, VERSION, Inference, TooLargeError
from wattshed.serve.backend.model import Device, OnnxModel, RunError
from wattshed.serve.http import Limits, Request, Server, run, stop_signal
from wattshed.serve.http.request import RETRY, require_key
from wattshed.serve.tensors import TensorSpec

MAX_BATCH = 32

_GRACE_S = 30

log = logging.getLogger(__name__)

_PLATFORM = "onnxruntime_onnx"
_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/[a-z]+)?")
_JSON_LENGTH = b"inference-header-content-length"


class Serving(NamedTuple):
    url: str
    name: str
    device: str  # "cpu" or "cuda"


def serve_model(
    path: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    name: str | None = None,
    device: Device = "auto",
    max_batch: int = MAX_BATCH,
    key: bytes | None = None,
    on_listening: Callable[[Serving], object] = lambda serving: None,
) -> None:
    """Call it on the main thread. After a signal, requests that have arrived are still answered."""
    model_name = os.path.splitext(os.path.basename(path))[0] if name is None else name
    model = OnnxModel(path, device)
    if not model_name or "/" in model_name or not model_name.isprintable():
        raise BadInputError(f"{quoted(model_name)} cannot be a model's name in a URL.")
    for output in model.left_out:
        log.warning("the output %s is not a plain tensor, and is left out.", quoted(output))
    if model.why_not_batched and max_batch > 1:
        log.warning("the model runs one request at a time: %s.", model.why_not_batched)
    np.seterr(all="ignore")  # A number too large for its type is infinite, as anywhere else.

    async def serve() -> None:
        stop = stop_signal()
        routes = Routes(model, model_name, max_batch if model.can_batch else 1)
        screen = partial(require_key, key) if key else None
        server = Server(routes.handle, Limits(max_body_bytes=MAX_BODY_BYTES), screen)
        try:
            bound = await server.listen(host, port)
            url = f"http://{Address(host, bound)}"
            on_listening(Serving(url, model_name, "cuda" if model.on_gpu else "cpu"))
            await stop.wait()
            await server.drain(_GRACE_S)
        finally:
            routes.close()

    run(serve())


class Routes:
    def __init__(self, model: OnnxModel, name: str, max_batch: int) -> None:
        self._model, self._name, self.max_batch = model, name, max_batch
        self._stacker = Stacker(model)
        self._batcher = Batcher(self._stacker, max_batch)
        self._answered_rows = 0
        self._infer_path = f"/v2/models/{quote(name)}/infer".encode()
        self._server_pages: dict[str, Callable[[], object]] = {
            "/v2": self._server_metadata,
            "/v2/health/live": lambda: {"live": True},
            "/v2/health/ready": lambda: {"ready": True},
        }
        self._model_pages: dict[str | None, Callable[[], object]] = {
            None: self._metadata,
            "/ready": lambda: {"name": name, "ready": True},
            "/config": self._config,
            "/stats": self._statistics,
        }

    def handle(self, request: Request) -> None:
        if request.path == self._infer_path and request.method == b"POST":
            self._infer(request)
            return
        path = request.path.decode("latin-1").rstrip("/")
        match = _MODEL_PATH.fullmatch(path)
        page = self._model_pages.get(match[3]) if match else self._server_pages.get(path)
        if match and (unquote(match[1]), match[2] or VERSION) != (self._name, VERSION):
            asked = quoted(unquote(match[1])) + (f" version {quoted(match[2])}" if match[2] else "")
            request.fail(
                404, f"There is no model {asked}. This server has {quoted(self._name)} version 1."
            )
        elif match and match[3] == "/infer":
            if request.method == b"POST":
                self._infer(request)
            else:
                request.fail(405, "This route takes POST.", b"allow: POST\r\n")
        elif path == "/v2/repository/index" and request.method == b"POST":
            index = [{"name": self._name, "version": VERSION, "state": "READY"}]
            request.respond(200, msgspec.json.encode(index))
        elif page is None:
            request.fail(404, f"There is no such route. Try {self._infer_path.decode()}.")
        elif request.method in (b"GET", b"HEAD"):
            request.respond(200, msgspec.json.encode(page()))
        else:
            request.fail(405, "This route takes GET.", b"allow: GET, HEAD\r\n")

    def close(self) -> None:
        self._batcher.close()

    def _infer(self, request: Request) -> None:
        if self._batcher.full:
            request.fail(503, "Too many requests are waiting.", RETRY)
            return
        coding = request.headers.get(b"content-encoding", b"identity").lower()
        if coding not in (b"identity", b"gzip", b"deflate"):
            request.fail(415, "The only Content-Encodings understood are gzip and deflate.")
            return
        try:
            body = request.body if coding == b"identity" else messages.decompressed(request.body)
            inference = messages.read_request(self._model, body, request.headers.get(_JSON_LENGTH))
        except BadInputError as error:
            request.fail(413 if isinstance(error, TooLargeError) else 400, str(error))
            return
        queued = QueuedRequest(
            inference.feeds, partial(self._answer, request, inference), len(body)
        )
        request.on_gone = partial(self._batcher.cancel, queued)
        self._batcher.submit(queued)

    def _answer(self, request: Request, inference: Inference, outcome: Outcome) -> None:
        if isinstance(outcome, RunError):
            request.fail(400 if outcome.refused else 500, f"The model failed: {outcome}")
            return
        try:
            body, json_bytes = messages.write_response(self._model, self._name, inference, outcome)
        except Exception as error:  # The rest of its batch is still to be answered.
            request.fail(500, f"The model's output cannot be sent: {error!r}.")
            return
        self._answered_rows += len(outcome[0]) if self.max_batch > 1 else 1
        if json_bytes is None:
            request.respond(200, body)
        else:
            length = b"%s: %d\r\n" % (_JSON_LENGTH, json_bytes)
            request.respond(200, body, b"application/octet-stream", length)

    def _server_metadata(self) -> object:
        extensions = ["binary_tensor_data", "model_configuration"]
        return {"name": "wattshed", "version": __version__, "extensions": extensions}

    def _metadata(self) -> object:
        return {
            "name": self._name,
            "versions": [VERSION],
            "platform": _PLATFORM,
            "inputs": list(self._model.inputs.values()),
            "outputs": list(self._model.outputs.values()),
        }

    def _config(self) -> object:
        """Triton leaves the batch axis out of `dims`, and writes "no batches" as a size of 0."""
        batches = self.max_batch > 1

        def entry(spec: TensorSpec) -> dict[str, Any]:
            datatype = "STRING" if spec.datatype == "BYTES" else spec.datatype
            return {
                "name": spec.name,
                "data_type": f"TYPE_{datatype}",
                "dims": spec.shape[batches:],
            }

        return {
            "name": self._name,
            "platform": _PLATFORM,
            "backend": "onnxruntime",
            "max_batch_size": self.max_batch if batches else 0,
            "input": list(map(entry, self._model.inputs.values())),
            "output": list(map(entry, self._model.outputs.values())),
            **({"dynamic_batching": {"max_queue_delay_microseconds": 0}} if batches else {}),
        }

    def _statistics(self) -> object:
        counts = {
            "inference_count": self._answered_rows,
            "execution_count": self._stacker.executions,
        }
        return {"model_stats": [{"name": self._name, "version": VERSION, **counts}]}

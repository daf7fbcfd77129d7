"""`wattshed serve`: the gateway for a service file, or the built-in back end for an ONNX file."""

from __future__ import annotations

import argparse
import os
import time
from contextlib import suppress

from wattshed.cli.output import note, warn
from wattshed.cli.parsing import Parser, whole_number
from wattshed.model.errors import BadInputError
from wattshed.model.text import counted
from wattshed.model.units import format_energy, format_request_energy
from wattshed.serve.addresses import DEFAULT_LISTEN, KEY_VARIABLE, is_loopback, parse_listen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from wattshed.serve.backend import Serving

# Each option for an ONNX file, by the argument of `serve_model` that it fills.
_MODEL_OPTIONS = {"name": "--name", "device": "--provider", "max_batch": "--max-batch"}
_MOST_ROWS = 4096
_OTHER_MODELS = (".gguf", ".safetensors", ".pt", ".pth", ".bin", ".plan", ".engine")


def configure(parser: Parser) -> None:
    parser.description = (
        "Serve the same traffic with less energy: an HTTP gateway for the OpenAI API and the Open\n"
        "Inference Protocol, in front of your servers. It does not speak gRPC; only `load` does.\n"
        "Given an ONNX file, it serves that model itself. Its first line of output is its URL."
    )
    add = parser.add
    add("file", "SERVICE.toml|MODEL.onnx", "the replicas to front, or the model to run")
    listen = "port 0 is any free one (default: the file's, or 127.0.0.1:8000)"
    add("--listen", "HOST:PORT", listen, parse_listen)
    parser.start_section("for an ONNX file")
    add("--name", "NAME", "the model's name in URLs (default: the file's)")
    provider = "what ONNX Runtime runs it on (default: auto, CUDA where there is any)"
    parser.add_choice("--provider", ("auto", "cpu", "cuda"), provider, dest="device")
    batch = "the most to run at once; 1 turns batching off (default: 32)"
    add("--max-batch", "ROWS", batch, whole_number(1, _MOST_ROWS))
    parser.describe(
        _run,
        "wattshed serve service.toml",
        "wattshed serve model.onnx --listen 127.0.0.1:9001",
    )


def _run(arguments: argparse.Namespace) -> None:
    ending = os.path.splitext(arguments.file)[1].lower()
    if ending == ".onnx":
        _serve_model(arguments)
    elif ending in _OTHER_MODELS:
        raise BadInputError(
            f"{arguments.file}: only ONNX models are served directly. For any other, name its "
            "server in a service file."
        )
    else:
        _serve_service(arguments)


def _serve_model(arguments: argparse.Namespace) -> None:
    from wattshed.serve.backend import serve_model

    host, port = arguments.listen or DEFAULT_LISTEN
    api_key = os.fsencode(os.environ.get(KEY_VARIABLE, ""))

    def announce(serving: Serving) -> None:
        print(serving.url, flush=True)
        note(f"{serving.name} runs on {serving.device}, at /v2/models/{serving.name}/infer")
        if not (api_key or is_loopback(host)):
            warn("other machines can reach this model, with no key.")

    given = {key: value for key in _MODEL_OPTIONS if (value := getattr(arguments, key)) is not None}
    serve_model(arguments.file, host, port, key=api_key, on_listening=announce, **given)


def _serve_service(arguments: argparse.Namespace) -> None:
    from wattshed.serve.gateway.program import serve_until_signalled
    from wattshed.serve.gateway.service_file import read_service

    for key, option in _MODEL_OPTIONS.items():
        if getattr(arguments, key) is not None:
            raise BadInputError(f"{option} is only for an ONNX file.")
    service = read_service(arguments.file, arguments.listen)
    totals = serve_until_signalled(service, _say, lambda url: print(url, flush=True))
    summary = f"stopped after {counted(totals.statuses.total(), 'request')}"
    if totals.energy_j is not None:
        summary += f" and {format_energy(totals.energy_j)} ({totals.energy_source})"
        if totals.metered_answers:
            each_j = totals.energy_j / totals.metered_answers
            summary += f", {format_request_energy(each_j)} a request"
    _say(f"{summary}.")


def _say(message: str) -> None:
    with suppress(OSError):  # Replicas must still be stopped when the terminal has gone.
        note(f"{time.strftime('%H:%M:%S')} {message}")

"""The back end by itself, as a replica's command. Its first line of output is its URL."""

import argparse
import sys

from wattshed.model.errors import WattshedError
from wattshed.model.text import printable
from wattshed.serve.addresses import parse_listen
from wattshed.serve.backend import MAX_BATCH, serve_model


def main() -> int:
    parser = argparse.ArgumentParser("python -m wattshed.serve.backend", allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL.onnx")
    parser.add_argument("--listen", default="127.0.0.1:8000", metavar="HOST:PORT")
    parser.add_argument("--name")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--max-batch", type=int, default=MAX_BATCH, metavar="ROWS")
    given = parser.parse_args()
    try:
        serve_model(
            given.model,
            *parse_listen(given.listen),
            name=given.name,
            device=given.device,
            max_batch=given.max_batch,
            on_listening=lambda serving: print(serving.url, flush=True),
        )
    except WattshedError as error:
        print(f"wattshed: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())

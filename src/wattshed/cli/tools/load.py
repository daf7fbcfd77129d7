"""`wattshed load`: its options, and what it prints."""

from __future__ import annotations

import argparse
import os
import re
import sys

import msgspec

from wattshed.cli.output import check_outputs, note, print_json, print_table, write_result
from wattshed.cli.parsing import Once, Parser
from wattshed.config.values import read_positive_duration
from wattshed.host.commands import INTERRUPTED
from wattshed.model.errors import BadInputError, located
from wattshed.model.text import printable, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from wattshed.serve.load.sweep import LoadOptions
    from wattshed.serve.load_result import LoadResult

_MAX_RATES, _MAX_URLS = 100, 64
_TIMEOUT_S, _TOKENS_TIMEOUT_S = 60.0, 300.0


def configure(parser: Parser) -> None:
    add = parser.add
    add("urls", "URL", "the server, or each replica, to compare their counts", nargs="+")
    add("--model", "NAME", "the model, as the server names it", action=Once, required=True)
    protocol = "Open Inference over HTTP (the default) or gRPC, or OpenAI's API"
    parser.add_choice("--protocol", ("oip", "grpc", "openai"), protocol)
    rate = "requests a second, such as 100,200 (default: find the highest that holds)"
    parser.add_list("--rate", "RATES", rate, _rates, default=[])
    duration = "how long each rate is held (default: 10s)"
    add("--duration", "DURATION", duration, read_positive_duration)
    slo = 'the latency to hold, such as "p99=50ms", or "ttft_p99=1s,itl_p99=50ms"'
    parser.add_list("--slo", "BOUNDS", slo)
    arrivals = "at random, or evenly spaced (default: poisson)"
    parser.add_choice("--arrivals", ("poisson", "constant"), arrivals)
    add("--trace", "FILE", "replay these arrival times and token counts", action=Once)
    add("--body", "FILE", "requests as JSON, sent in turn (default: made up)", action=Once)
    add("--header", "'NAME: VALUE'", "one more header", action="append", default=[])
    timeout = "when a request counts as failed (default: 1m, or 5m for openai)"
    add("--timeout", "DURATION", timeout, read_positive_duration)
    parser.add_devices("count", "all")
    parser.add_seed("the random arrivals", default=0)
    parser.add_html()
    parser.add_json()
    parser.describe(
        _run,
        "wattshed load localhost:8000 --model resnet --slo p99=50ms --html load.html",
        "wattshed load localhost:8000 --model resnet --rate 100,200 --json > load.json",
        "wattshed load localhost:8000/v1 --model llama --trace chat.csv --rate 5 --duration 2m",
    )


def _run(arguments: argparse.Namespace) -> int:
    # It comes first, since it says what to install if the extra is missing.
    import wattshed.serve.http  # noqa: F401
    from wattshed.serve.load.html_report import render_report
    from wattshed.serve.load.sweep import measure_load

    check_outputs({"--html": arguments.html}, [arguments.trace, arguments.body])
    options = _options(arguments)
    result = measure_load(options, note)
    if arguments.json:
        print_json(msgspec.to_builtins(result))
    elif result.points:
        _print_result(result)
    sys.stdout.flush()
    for text in result.notes:
        note(text)
    if arguments.html is not None and result.points:
        write_result(arguments.html, render_report(result))
    if not result.complete:
        return INTERRUPTED
    return 0 if any(point.ok for point in result.points) else 1


def _options(arguments: argparse.Namespace) -> LoadOptions:
    from wattshed.serve.load.schedule import request_count
    from wattshed.serve.load.sweep import DURATION_S, LoadOptions
    from wattshed.serve.load.targets import parse_headers, parse_url
    from wattshed.serve.load.trace import read_trace
    from wattshed.serve.load.workload import read_bodies
    from wattshed.serve.slo import parse_slo

    targets = tuple(map(parse_url, arguments.urls))
    if len(targets) > _MAX_URLS or len({(t.authority, t.prefix) for t in targets}) < len(targets):
        raise BadInputError(f"give each replica's URL once, and at most {_MAX_URLS} of them.")
    if not (arguments.model and arguments.model.isprintable()):
        raise BadInputError(f"--model: {quoted(arguments.model)} is not a name.")
    if arguments.trace is not None and arguments.arrivals:
        raise BadInputError("--trace gives the arrivals, so leave out --arrivals.")
    if len(arguments.rate) > _MAX_RATES:
        raise BadInputError(f"--rate: there are more than the limit of {_MAX_RATES} rates.")
    for rate in arguments.rate:
        request_count(rate, arguments.duration or DURATION_S)
    with located("--slo"):
        slo = None if arguments.slo is None else parse_slo(arguments.slo)
    protocol = arguments.protocol or targets[0].implied or "oip"
    return LoadOptions(
        targets=targets,
        model=arguments.model,
        protocol=protocol,
        headers=parse_headers(arguments.header, os.environ),
        bodies=None if arguments.body is None else read_bodies(arguments.body),
        arrivals=(arguments.arrivals or "poisson")
        if arguments.trace is None
        else read_trace(arguments.trace),
        rates=tuple(arguments.rate),
        duration_s=arguments.duration,
        timeout_s=arguments.timeout or (_TOKENS_TIMEOUT_S if protocol == "openai" else _TIMEOUT_S),
        slo=slo,
        devices=arguments.device and tuple(arguments.device),
        seed=arguments.seed,
    )


def _rates(text: str) -> tuple[float, ...]:
    words = [word.strip().removesuffix("/s") for word in text.split(",") if word.strip()]
    for word in words or [text]:
        if re.fullmatch(r"0\d\d", word):
            raise BadInputError(
                f"in {quoted(text)}, commas part the rates. Write 10000 for 10,000."
            )
        if not re.fullmatch(r"\d{1,9}(\.\d{0,9})?|\.\d{1,9}", word) or not float(word):
            raise BadInputError(f'{quoted(word)} is not a rate above 0. Try "100,200" or "0.5".')
    return tuple(map(float, words))


def _print_result(result: LoadResult) -> None:
    from wattshed.serve.load import answers
    from wattshed.serve.load.answers import VERDICT, point_table

    header, rows = point_table(result.points)
    print_table(header, rows, right=set(header) - {VERDICT})
    print()
    said = answers.capacity_text(result), answers.cost_text(result), answers.packing_text(result)
    for text in filter(None, (*said, answers.limit_of(result).text)):
        print(printable(text))

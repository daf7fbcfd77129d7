"""Requests in OpenAI's API: from a file, or made up to given lengths."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

from wattshed.model.errors import BadInputError
from wattshed.model.text import counted
from wattshed.serve.load.bodies import Body, encoded
from wattshed.serve.load.trace import Trace
from wattshed.serve.load.workload import Workload, in_turn

PROMPT_TOKENS = OUTPUT_TOKENS = 128

_CHAT, _EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
_ROUTES = {"messages": _CHAT, "prompt": "/v1/completions", "input": _EMBEDDINGS}
_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
# Each is one token to the common tokenizers, and all are one length, so that a prompt is a slice.
_WORDS = (
    "time year work life part case week fact home hand room area book word side kind head city "
    "name team idea body back face door food road tree rain wind fire ship star bird song game"
)
_WORD_BYTES = 5
_PLACE = "PROMPT"


def from_bodies(model: str, bodies: Sequence[Body]) -> Workload:
    kinds = [_kind_of(body) for body in bodies]
    for body, kind in zip(bodies, kinds, strict=True):
        if kind != kinds[0]:
            raise BadInputError(
                f'{body.place} differs from the first in its route or its "stream".'
            )
    path, streams = kinds[0]

    def workload(added: dict[str, Any], plainer: Workload | None = None) -> Workload:
        raw = [encoded({**added, **body.fields, "model": model}) for body in bodies]
        described = f"{counted(len(raw), 'request')} from a file"
        return Workload(path, in_turn(raw), described, streams=streams, plainer=plainer)

    return workload(_STREAMING, workload({"stream": True})) if streams else workload({})


def made_up(model: str, trace: Trace | None) -> Workload:
    prompts = (trace and trace.prompt_tokens) or [PROMPT_TOKENS]
    outputs = (trace and trace.output_tokens) or [OUTPUT_TOKENS]
    described = (
        "made-up chats of the trace's lengths"
        if len(prompts) + len(outputs) > 2
        else f"made-up chats of about {PROMPT_TOKENS} tokens in and {OUTPUT_TOKENS} out"
    )
    prompt = _prompter(max(prompts))

    def workload(added: dict[str, Any], remark: str, plainer: Workload | None) -> Workload:
        fields = {"model": model, **added, "messages": [{"role": "user", "content": _PLACE}]}
        before, _, after = encoded(fields)[:-1].rpartition(_PLACE.encode())

        def body(number: int) -> bytes:
            words, most = prompts[number % len(prompts)], outputs[number % len(outputs)]
            if number < 0:  # A probe must not fail for being one of a trace's few long requests.
                words, most = min(words, PROMPT_TOKENS), min(most, OUTPUT_TOKENS)
            return b'%s%s%s,"max_tokens":%d}' % (before, prompt(words), after, max(most, 1))

        return Workload(_CHAT, body, described + remark, streams=True, plainer=plainer)

    plain = workload({"stream": True}, ", or fewer out, since the server has no ignore_eos", None)
    return workload({**_STREAMING, "ignore_eos": True}, "", plain)


def _kind_of(body: Body) -> tuple[str, bool]:
    path = next((path for key, path in _ROUTES.items() if key in body.fields), None)
    if path is None:
        raise BadInputError(f'{body.place}: a request needs "messages", "prompt" or "input".')
    return path, path != _EMBEDDINGS and bool(body.fields.get("stream", True))


def _prompter(most_words: int) -> Callable[[int], bytes]:
    """No two prompts start alike, in this run or another, or a prefix cache would do the work."""
    chooser = random.Random()
    text = " ".join(chooser.choices(_WORDS.split(), k=most_words + 1)).encode()
    serials = itertools.count(chooser.randrange(10**6))
    return lambda words: b"%d %s" % (next(serials), text[: max(words - 3, 1) * _WORD_BYTES])

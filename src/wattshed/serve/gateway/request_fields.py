"""What a request holds: its model, its key and its prompt. The body is passed on untouched."""

import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import parse_qs, unquote

from msgspec import MsgspecError, Raw, Struct, json

from wattshed.serve.http.request import Request
from wattshed.serve.routing.prefixes import LONGEST_BYTES, hash_blocks

# The Open Inference Protocol's routes, OpenAI's for one model, and KServe's first version.
_IN_PATH = re.compile(rb"/v2/models/([^/]+)|/v1/models/(.+?)(?::predict|:explain)?$")
_IN_FORM = re.compile(rb'; *name="?model"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r]{1,1000})\r\n--')


class _Named(Struct, gc=False):
    model: str | None = None


class _Prompt(_Named, gc=False):
    """In the order in which chat templates lay them out."""

    system: Raw = Raw()
    instructions: Raw = Raw()
    tools: Raw = Raw()
    messages: Raw = Raw()
    prompt: Raw = Raw()
    input: Raw = Raw()


_NAMED, _PROMPT = json.Decoder(_Named), json.Decoder(_Prompt)
_UNREADABLE = (MsgspecError, UnicodeError, RecursionError)


def model_of(request: Request) -> str | None:
    if model := _model_in(request.path):
        return model
    if request.body:
        try:
            return _NAMED.decode(request.body).model
        except _UNREADABLE:  # It may be a form, as for a transcription.
            is_form = request.headers.get(b"content-type", b"").startswith(b"multipart/")
            if is_form and (found := _IN_FORM.search(request.body)):
                return found[1].decode(errors="replace")
    query = parse_qs(request.target.partition(b"?")[2].decode(errors="replace"))
    return query["model"][0] if "model" in query else None


@lru_cache
def _model_in(path: bytes) -> str | None:
    found = _IN_PATH.match(path)
    return unquote(found[1] or found[2]) if found else None


def key_of(request: Request) -> bytes:
    """The header lines that carry the client's own key, if it has one."""
    names = (name for name in (b"authorization", b"x-api-key") if name in request.headers)
    return b"".join(b"%s: %s\r\n" % (name, request.headers[name]) for name in names)


def prefix_of(request: Request) -> list[int]:
    """Empty for what has no prompt, or none that a server would cache."""
    if not request.path.startswith(b"/v2/") and not request.path.endswith(b"embeddings"):
        with suppress(*_UNREADABLE):
            it = _PROMPT.decode(request.body)
            parts = it.system, it.instructions, it.tools, it.messages, it.prompt, it.input
            return hash_blocks(it.model, b"".join(memoryview(p)[:LONGEST_BYTES] for p in parts))
    return []

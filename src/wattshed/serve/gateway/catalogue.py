"""The one list of models, where no single replica has them all. It starts and wakes nothing."""

import asyncio
import json
from typing import Any

from wattshed.serve.gateway.dispatch import Dispatcher
from wattshed.serve.gateway.request_fields import key_of
from wattshed.serve.http.request import Request

OPENAI_LIST, TRITON_LIST = b"/v1/models", b"/v2/repository/index"


async def answer_list(dispatcher: Dispatcher, request: Request) -> None:
    """A replica that wants the client's own key is asked with it, and decides who sees what."""
    service, endpoints = dispatcher.service, list(dispatcher.endpoints.values())
    entries: dict[str, dict[str, Any]] = {}
    if service.managed:
        entries = {name: {} for name in dispatcher.groups.by_model}
    else:
        key = b"" if service.api_key else key_of(request)
        for listed in await asyncio.gather(*(each.list_for(key) for each in endpoints)):
            entries = listed | entries
    ordered = sorted(entries.items())
    answer: object = [{"name": name, "state": "READY"} for name, _ in ordered]
    if request.path == OPENAI_LIST:
        answer = {"object": "list", "data": [described(name) | own for name, own in ordered]}
    # No replica's headers apply to it. Only a page that has sent our key may read it.
    cors = b"access-control-allow-origin: *\r\n" if service.api_key else b""
    request.respond(200, json.dumps(answer).encode(), headers=cors)


def described(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "wattshed"}

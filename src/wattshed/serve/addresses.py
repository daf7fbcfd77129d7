"""Hosts and ports, as people write them."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_LISTEN = Address("127.0.0.1", 8000)


def parse_listen(value: object) -> Address:
    """Read "HOST:PORT", or a port alone for loopback. Port 0 is any free one."""
    text = str(value).strip().removeprefix("http://").removesuffix("/")
    match = re.fullmatch(r"(?:(\[[\w:.%]{1,60}\]|[\w.-]{0,253}):)?(\d{1,5})", text, re.ASCII)
    host = ((match and match[1]) or DEFAULT_LISTEN.host).strip("[]")
    if not match or int(match[2]) > 65535 or not _is_host(host):
        raise BadInputError(f'{quoted(value)} is not a host and a port. Try "127.0.0.1:8000".')
    return Address(host, int(match[2]))


def parse_server(text: str) -> Address:
    """Read a replica's URL."""
    if "@" in text:
        raise BadInputError("a url cannot hold a password. Give the replica an api_key.")
    wrong = BadInputError(f'{quoted(text)} is not a server\'s address. Try "http://HOST:PORT".')
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise wrong from None
    if parts.scheme != "http":
        raise BadInputError(f"replicas are reached by plain http, not {quoted(parts.scheme)}.")
    # OpenAI's clients are given a base that ends in /v1, and people paste that.
    if not _is_host(host) or port == 0 or parts.query or parts.path.strip("/") not in ("", "v1"):
        raise wrong
    return Address(host, port or 80)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_host(host: str) -> bool:
    label = r"[\w:%-]{1,63}"
    return len(host) < 254 and bool(re.fullmatch(rf"{label}(\.{label})*\.?", host, re.ASCII))

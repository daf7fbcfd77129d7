"""Hosts, ports and URLs, as people write them."""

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


class Url(NamedTuple):
    text: str  # with its scheme
    scheme: str
    address: Address
    path: str


# The key that a gateway will send to a replica that it starts.
KEY_VARIABLE = "WATTSHED_JOB_API_KEY"
DEFAULT_LISTEN = Address("127.0.0.1", 8000)

_USUAL_PORTS = {"http": 80, "https": 443, "grpc": 8001}


def parse_listen(value: object) -> Address:
    """Read "HOST:PORT", or a port alone for loopback. Port 0 is any free one."""
    text = str(value).strip().removeprefix("http://").removesuffix("/")
    match = re.fullmatch(r"(?:(\[[\w:.%]{1,60}\]|[\w.-]{0,253}):)?(\d{1,5})", text, re.ASCII)
    host = ((match and match[1]) or DEFAULT_LISTEN.host).strip("[]")
    if not match or int(match[2]) > 65535 or not _is_host(host):
        raise BadInputError(f'{quoted(value)} is not a host and a port. Try "127.0.0.1:8000".')
    return Address(host, int(match[2]))


def split_url(text: str) -> Url:
    """Read a server's URL, once it is known to hold no password. With no scheme it is http."""
    whole = text.strip() if "://" in text else f"http://{text.strip()}"
    try:
        parts = urlsplit(whole)
        host = (parts.hostname or "").encode("idna").decode()
        port = _USUAL_PORTS[parts.scheme] if parts.port is None else parts.port
    except (ValueError, KeyError):
        raise _no_address(text) from None
    is_plain = whole.isprintable() and not (parts.query or parts.fragment)
    if not (is_plain and port and _is_host(host)) or host.isdigit():
        raise _no_address(text)
    return Url(whole.rstrip("/"), parts.scheme, Address(host, port), parts.path.rstrip("/"))


def parse_replica(text: str) -> Address:
    if "@" in text:
        raise BadInputError("a url cannot hold a password. Give the replica an api_key.")
    url = split_url(text)
    if url.scheme != "http":
        raise BadInputError(f"replicas are reached by plain http, not {quoted(url.scheme)}.")
    # OpenAI's clients are given a base that ends in /v1, and people paste that.
    if url.path.strip("/") not in ("", "v1"):
        raise _no_address(text)
    return url.address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _no_address(text: str) -> BadInputError:
    return BadInputError(f'{quoted(text)} is not a server\'s address. Try "http://127.0.0.1:8000".')


def _is_host(host: str) -> bool:
    label = r"[\w:%-]{1,63}"
    return len(host) < 254 and bool(re.fullmatch(rf"{label}(\.{label})*\.?", host, re.ASCII))

"""What a gateway has learned, kept for the next one on the same service file."""

import hashlib
import os
from contextlib import suppress
from typing import Literal

from msgspec import MsgspecError, Struct, json

from wattshed.config.home import Home, default_home
from wattshed.host.files import write_atomically
from wattshed.model.profile import NonNegative
from wattshed.serve.routing.replica import KindRecord

_MOST_KEPT = 512


class StartTimes(Struct):
    start_s: NonNegative
    wake_s: NonNegative


class Learned(Struct):
    """Each key is a `digest` of all that its value depends on. The newest come last."""

    version: Literal[1] = 1
    kinds: dict[str, KindRecord] = {}
    returns: dict[str, StartTimes] = {}
    # By a listed replica's address.
    models: dict[str, list[str]] = {}


class LearnedFile:
    def __init__(self, service_path: str) -> None:
        home = Home()
        folder = Home(default_home()).gateways if home.system else home.gateways
        self.path = os.path.join(folder, f"{digest(os.path.realpath(service_path))[:16]}.json")
        self.learned = Learned()
        self.fault: str | None = None  # why it was not read. It is then not written either.
        try:
            with suppress(FileNotFoundError), open(self.path, "rb") as file:
                self.learned = json.decode(file.read(), type=Learned)
        except (OSError, MsgspecError) as error:
            self.fault = str(error)

    def encode(self) -> bytes:
        for table in (self.learned.kinds, self.learned.returns, self.learned.models):
            for key in list(table)[:-_MOST_KEPT]:
                del table[key]
        return json.encode(self.learned)

    def write(self, encoded: bytes) -> None:
        """It blocks, and raises `OSError`."""
        if self.fault is None:
            os.makedirs(os.path.dirname(os.path.dirname(self.path)), mode=0o700, exist_ok=True)
            os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
            write_atomically(self.path, encoded)


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()

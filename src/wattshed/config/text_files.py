"""Reading the files that people write, as their editors save them."""

import codecs
import re
from typing import Any

from wattshed.model.errors import BadInputError


def read_text(path: str, max_bytes: int) -> str:
    """The file's text, whatever its byte-order mark and line endings."""
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise BadInputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    text = _decode(raw)
    if "\0" in text:
        raise BadInputError(f"{path} is not a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_toml(path: str, max_bytes: int) -> dict[str, Any]:
    import tomllib

    text = read_text(path, max_bytes)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadInputError(f"{path} is nested too deeply.") from None
    except ValueError as error:
        raise BadInputError(f"{path} is not valid TOML: {error}.{_hint(text, error)}") from None


def _hint(text: str, error: ValueError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return " Use straight quotes."
    if match := re.fullmatch(r"\s*(\w+)\s*=\s*([^\"'\[{#]{1,60}?)\s*", line):
        return f' Text needs quotes: {match[1]} = "{match[2]}".'
    return ""


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")

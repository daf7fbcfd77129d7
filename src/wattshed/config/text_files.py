"""Reading the files that people write, as their editors save them."""

import codecs
import os
import re
from typing import Any

from wattshed.model.errors import BadInputError
from wattshed.model.text import printable, quoted

_MAX_TOML_DEPTH = 100
# tomllib takes time and memory by the square of a dotted key's length.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{_MAX_TOML_DEPTH}}}"


def read_text(path: str, max_bytes: int) -> str:
    """The file's text, whatever its byte-order mark and line endings."""
    too_large = BadInputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
    if "\0" in path:
        raise BadInputError(f"{quoted(path)} holds a NUL character.")
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise too_large
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror}.") from None
    if len(raw) > max_bytes:  # A pipe does not tell its size.
        raise too_large
    text = text_of(raw)
    if "\0" in text:
        raise BadInputError(f"{path} is not a text file.")
    return text


def text_of(raw: bytes) -> str:
    return _decode(raw).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_toml(path: str, max_bytes: int) -> dict[str, Any]:
    import tomllib

    text = read_text(path, max_bytes)
    try:
        if re.search(_DEEP_KEY, text):
            raise RecursionError
        document = tomllib.loads(text)
        _check_values(document, _MAX_TOML_DEPTH)
    except RecursionError:
        raise BadInputError(f"{path} is nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        raise BadInputError(f"{path} is not valid TOML: {error}.{_hint(text, error)}") from None
    except ValueError:
        raise BadInputError(f"{path} holds a whole number that does not fit 64 bits.") from None
    return document


def json_fault(text: str, error: Exception) -> str:
    """What msgspec found wrong with the text, by line and column where it counts bytes."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply."
    if str(error) == "Input data was truncated":
        return "its JSON ends too soon. Is it cut off?" if text.strip() else "it is empty."
    match = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
    if match is None:
        return f"{str(error).replace('`$.', '`')}."
    at = len(text[: int(match[2])].encode()[: int(match[2])].decode(errors="ignore"))
    line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
    there = text[at : at + 20].partition("\n")[0]
    return f"line {line}, column {column} is not valid JSON: {match[1]}, at {quoted(there)}."


def _check_values(value: object, depth: int) -> None:
    """Python can print neither a number of thousands of digits nor a table that deep."""
    if depth < 0:
        raise RecursionError
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_values(each, depth - 1)
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError


def _hint(text: str, error: ValueError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1][:200].strip(" \t")
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return " Use straight quotes."
    if hidden := re.search("[\u00a0\u2000-\u200f\u202f\ufeff]", line):
        return f" Retype the line: it holds the invisible character U+{ord(hidden[0]):04X}."
    if match := re.fullmatch(r"([\w-]+)\s*=\s*([^\"'\[{#\s][^\"'#]{0,60}?)\s*(?:#.*)?", line):
        key, value = match[1], printable(match[2])
        if re.fullmatch(r"\d+,\d+", value):
            return f" A number has a decimal point and no commas: {value.replace(',', '.')}."
        if value.lower() in ("true", "false"):
            return f" Write {key} = {value.lower()}." if value != value.lower() else ""
        return f' Text needs quotes: {key} = "{value}".' if "overwrite" not in str(error) else ""
    if "\\" in line and re.search("escape|hex", str(error)):
        return " Put text with backslashes in single quotes."
    if place and "=" not in line and not line.startswith(("[", '"', "'")):
        return f" {quoted(line)} is not key = value. A title or remark needs a # in front."
    return ""


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's > writes.
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")

"""Turning `[power] control` on or off in a `config.toml`, keeping the rest as it was written."""

import os
import re
import tomllib
from contextlib import suppress

from wattshed.config.home import Home
from wattshed.config.settings import read_settings
from wattshed.config.text_files import read_text
from wattshed.host.files import write_atomically
from wattshed.model.errors import BadInputError

_MAX_BYTES = 1 << 20


def switch_power_control(home: Home, on: bool) -> None:
    if read_settings(home.config).power.control == on:
        return
    home.create()
    text = read_text(home.config, _MAX_BYTES) if os.path.exists(home.config) else ""
    wanted = tomllib.loads(text)
    wanted.setdefault("power", {})["control"] = on
    for edited in _edits(text, "true" if on else "false"):
        with suppress(tomllib.TOMLDecodeError):
            if tomllib.loads(edited) == wanted:
                write_atomically(os.path.realpath(home.config), edited.encode())
                if home.system:  # Its users read the price of a kWh there.
                    os.chmod(home.config, 0o644)
                return
    raise BadInputError(f"{home.config}: set control = {str(on).lower()} under [power] by hand.")


def _edits(text: str, value: str) -> list[str]:
    """Each way in which the key might be written. The caller keeps the one that means the same."""
    settings = re.finditer(r"""\bcontrol["']?[ \t]*=[ \t]*(true|false)""", text)
    return [
        *(text[: found.start(1)] + value + text[found.end(1) :] for found in settings),
        re.sub(r"(?m)^[ \t]*\[[ \t]*power[ \t]*\].*$", rf"\g<0>\ncontrol = {value}", text),
        f"{text.rstrip()}\n\n[power]\ncontrol = {value}\n".lstrip(),
        f"power.control = {value}\n{text}",
    ]

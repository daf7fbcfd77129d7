"""Durations, sizes and percentages as people type them, and quantities as people read them."""

import re

from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted

MAX_DURATION_S = 10 * 365 * 86400
MAX_SIZE_BYTES = 2**60
UNKNOWN = "-"

_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_UNIT_S = {
    spelling: seconds
    for spellings, seconds in [
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    ]
    for spelling in spellings.split()
}


def parse_duration(text: str) -> float:
    """Seconds in "90s", "1h30m", "2 days", "1:30:00" or Slurm's "1-12:00:00"."""
    seconds = match_duration(text)
    if seconds is None:
        bare = re.fullmatch(_NUMBER, text.strip())
        if bare:
            raise BadInputError(
                f'{quoted(text)} needs a unit. Try "{bare[1]}s", "{bare[1]}m" or "{bare[1]}h".'
            )
        raise BadInputError(f'{quoted(text)} is not a duration. Try "90s", "1h30m" or "1:30:00".')
    return seconds


def match_duration(text: str) -> float | None:
    """Like `parse_duration`, but None for text that is not written as a duration."""
    plain = text.strip().lower()
    if len(plain) > 100:
        return None
    seconds = _clock_duration(plain)
    if seconds is None:
        seconds = _spelled_duration(plain)
    if seconds is not None and seconds > MAX_DURATION_S:
        raise BadInputError(f"{quoted(text)} is longer than the limit of 10 years.")
    return seconds


def _clock_duration(text: str) -> float | None:
    # "12:30" is left out: Slurm reads it as minutes and seconds, and people as hours and minutes.
    match = re.fullmatch(r"(\d+)-([01]?\d|2[0-3])(?::([0-5]?\d))?(?::([0-5]?\d))?", text)
    match = match or re.fullmatch(r"()(\d+):([0-5]?\d):([0-5]?\d(?:\.\d+)?)", text)
    if not match:
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _spelled_duration(text: str) -> float | None:
    term = rf"{_NUMBER} *([a-z]+)[ ,]*"
    terms = re.findall(term, text)
    if not terms or re.sub(term, "", text) or any(unit not in _UNIT_S for _, unit in terms):
        return None
    return sum(float(number) * _UNIT_S[unit] for number, unit in terms)


def parse_size(text: str) -> int:
    """Bytes in "20G", "512MiB" or "1.5 TB". Every prefix is binary, as on a GPU's box."""
    match = re.fullmatch(rf"{_NUMBER} *(?:([kmgt])(?:i?b?)|b)", text.strip().lower())
    if not match:
        raise BadInputError(f'{quoted(text)} is not a size with a unit. Try "20G" or "512M".')
    size: int = round(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if size > MAX_SIZE_BYTES:
        raise BadInputError(f"{quoted(text)} is larger than any machine.")
    return size


def parse_percent(text: str) -> float:
    """The fraction that "10%" stands for."""
    match = re.fullmatch(rf"{_NUMBER} *%", text.strip())
    if not match:
        raise BadInputError(f'{quoted(text)} is not a percentage. Try "10%".')
    return float(match[1]) / 100


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 9.95:
        return f"{seconds:.1f}s".replace(".0s", "s")
    whole = round(seconds)
    for large_s, large, small_s, small in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if whole >= large_s:
            count, rest = divmod(round(whole / small_s), large_s // small_s)
            return f"{count}{large}{rest:02d}{small}" if rest else f"{count}{large}"
    return f"{whole}s"


def format_size(size_bytes: float | None) -> str:
    return _scaled(size_bytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_energy(energy_j: float | None) -> str:
    return _scaled(energy_j, 1000, ("J", "kJ", "MJ", "GJ"))


def format_share(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0%}"


def format_power(power_w: float | None) -> str:
    return _scaled(power_w, 1000, ("W", "kW", "MW"))


def format_latency(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.9995:
        return f"{seconds * 1000:.2f} ms" if seconds < 0.001 else f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else format_duration(seconds)


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 99.95 else f"{rate:.3g}"


def format_request_energy(energy_j: float | None) -> str:
    """Down to microjoules, where `format_energy` stops at joules."""
    if energy_j is None:
        return UNKNOWN
    units = ((1e3, "kJ"), (1.0, "J"), (1e-3, "mJ"), (1e-6, "µJ"))
    size, unit = next((pair for pair in units if energy_j >= pair[0] * 0.9995), units[-1])
    return f"{energy_j / size:.3g} {unit}" if energy_j else "0 J"


def _scaled(value: float | None, step: int, units: tuple[str, ...]) -> str:
    if value is None:
        return UNKNOWN
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value /= step
        power += 1
    digits = f"{value:.3g}" if 0.1 <= abs(value) < 999.5 else f"{round(value, 2):g}"
    return f"{digits} {units[power]}"

"""A knob's values: as people type them, or chosen from the hardware's range."""

import math
import os
import re

from wattshed.hardware.knobs.knob import Offer, Value
from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted
from wattshed.sweep.records import THREADS

AUTO = "auto"
MAX_VALUES = 100

_CHOSEN = 7
_OVERSUBSCRIPTION = 4
_MHZ_IN = {"khz": 0.001, "mhz": 1.0, "ghz": 1000.0}


def parse_values(knob: str, text: str) -> tuple[Value, ...]:
    """The values in a list with commas, or none for "auto"."""
    if text.strip().lower() == AUTO:
        return ()
    words = [word.strip() for word in text.strip().removesuffix(",").split(",")]
    if len(words) > MAX_VALUES:
        raise BadInputError(f"a knob takes at most {MAX_VALUES} values.")
    if knob == "governor":
        return tuple(dict.fromkeys(words))
    return tuple(sorted({_parse_number(knob, word) for word in words}))


def thread_offer() -> Offer:
    cores = len(os.sched_getaffinity(0))
    return Offer(cores, 1, cores * _OVERSUBSCRIPTION)


def choose_values(knob: str, offer: Offer) -> tuple[Value, ...]:
    """A handful that span what is worth trying. A limit never goes above where it was found."""
    if knob == "governor":  # `userspace` runs at whatever speed was last written.
        return tuple(name for name in offer.choices if name != "userspace")
    steps = sorted(map(float, offer.choices))
    if offer.low is None or offer.high is None:
        return _spread(steps, steps[0], steps[-1]) if len(steps) > _CHOSEN else _tidy(steps)
    high = offer.high if knob == "gpu_clock_mhz" else min(float(offer.current or 0), offer.high)
    if knob == THREADS:
        return _tidy([high, *[2**power for power in range(int(high).bit_length())][1 - _CHOSEN :]])
    if knob.endswith("_w"):
        # The lowest of some ranges is a few watts, where nothing useful runs.
        return _round_steps(min(max(offer.low, high / 4), high), high)
    low = min(max(offer.low, high * 0.4), high)  # Lower clocks only waste time and energy.
    return _spread([step for step in steps if step <= high], low, high) or _round_steps(low, high)


def nearest(values: tuple[Value, ...], knob: str, offer: Offer) -> Value:
    """The value that is most like the machine as it was found. An unlocked clock runs flat out."""
    if knob == "governor":
        return offer.current if offer.current in values else values[0]
    if knob in ("gpu_clock_mhz", "memory_clock_mhz") or offer.current is None:
        return max(values, key=float)
    found = float(offer.current)
    return min(values, key=lambda value: abs(float(value) - found))


def _parse_number(knob: str, word: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) *([a-z]*)", word.lower(), re.ASCII)
    number, unit = (float(match[1]), match[2]) if match else (0.0, "?")
    if knob == THREADS and not unit and number.is_integer():
        return int(number)
    if knob.endswith("_w") and unit in ("", "w"):
        return _plain(number)
    if knob.endswith("_mhz") and (unit in _MHZ_IN or not unit):
        # No chip runs at 10 MHz or at 100 GHz, so a bare number's unit is never in doubt.
        unit = unit or ("ghz" if number < 10 else "khz" if number >= 100_000 else "mhz")
        return _plain(number * _MHZ_IN[unit])
    example = "1,2,4" if knob == THREADS else "150,200" if knob.endswith("_w") else "1200,1.5GHz"
    raise BadInputError(f'{quoted(word)} is not a value. Try "{example}" or "{AUTO}".')


def _round_steps(low: float, high: float) -> tuple[Value, ...]:
    """Both ends, and the multiples of a round number that lie well between them."""
    sizes = (size * 10**power for power in range(6) for size in (5, 10, 20, 25))
    step = next(size for size in sizes if (high - low) / size <= _CHOSEN - 1)
    between = range(math.ceil(low / step) * step, math.ceil(high), step)
    return _tidy([low, *(one for one in between if low + step / 2 < one < high - step / 2), high])


def _spread(steps: list[float], low: float, high: float) -> tuple[Value, ...]:
    targets = (low + (high - low) * n / (_CHOSEN - 1) for n in range(_CHOSEN if steps else 0))
    return _tidy([min(steps, key=lambda step: abs(step - target)) for target in targets])


def _tidy(numbers: list[float]) -> tuple[Value, ...]:
    return tuple(sorted({_plain(number) for number in numbers}))


def _plain(number: float) -> float:
    number = round(float(number), 3)
    return int(number) if number.is_integer() else number

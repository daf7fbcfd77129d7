"""Prometheus's text format.

jobs = Metric("wattshed_jobs", "gauge", "Jobs in each state.")
jobs.add(3, state="running")
body = render([jobs])
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Kind = Literal["counter", "gauge", "histogram"]


class Histogram:
    """How many values were at or under each of some rising bounds."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is past every bound
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Metric:
    """One metric, with a sample for each set of labels. A counter's name ends in `_total`."""

    def __init__(self, name: str, kind: Kind, meaning: str) -> None:
        self.name = name
        meaning = meaning.replace("\\", "\\\\").replace("\n", "\\n")
        self.lines = [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]

    def add(self, value: float | Histogram | None, /, **labels: object) -> "Metric":
        """Add a sample. An unknown value is left out, since Prometheus has no null."""
        if isinstance(value, Histogram):
            count = 0
            for bound, within in zip([*value.bounds, math.inf], value.counts, strict=True):
                count += within
                self._sample("_bucket", count, {**labels, "le": _number(bound)})
            self._sample("_sum", value.total, labels)
            self._sample("_count", count, labels)
        elif value is not None:
            self._sample("", value, labels)
        return self

    def _sample(self, suffix: str, value: float, labels: Mapping[str, object]) -> None:
        pairs = ",".join(f'{key}="{_escaped(text)}"' for key, text in labels.items())
        braces = f"{{{pairs}}}" if pairs else ""
        self.lines.append(f"{self.name}{suffix}{braces} {_number(value)}")


def render(metrics: Iterable[Metric]) -> bytes:
    text = "".join(f"{line}\n" for metric in metrics for line in metric.lines)
    return text.encode(errors="replace")


def _escaped(value: object) -> str:
    text = "" if value is None else str(value)
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _number(value: float) -> str:
    if isinstance(value, int):
        return str(int(value))
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+Inf" if value > 0 else "-Inf"
    return repr(float(value)).removesuffix(".0")

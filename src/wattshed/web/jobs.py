"""Jobs as the page shows them: a search, one job's panel, and a group's results."""

import shlex
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import TypeVar

from wattshed.model.answers import Ask
from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted
from wattshed.model.views import JobView, Result
from wattshed.report.board import WAITING, waste_of
from wattshed.report.cache import Cached
from wattshed.report.jobs import results
from wattshed.report.jobs.phrases import BASES, format_devices, format_labels, job_note
from wattshed.report.plans import obstacles

# What the page offers in place of the ten states.
KINDS = {
    "running": ("running", "paused", "unreachable"),
    "waiting": WAITING,
    "suspended": ("suspended",),
    "failed": ("failed", "lost"),
    "done": ("done",),
    "cancelled": ("cancelled",),
}
T = TypeVar("T")
ROWS_IN_A_PAGE = 25
_MOST_RESULTS = 200
_MOST_QUESTIONS = 32
_MOST_METRICS_KEPT = 20_000
_EVERY_S = 1.5
_RESULTS_EVERY_S = 4.0


class Jobs:
    """Each question has one answer, which every tab shares."""

    def __init__(self, ask: Ask, tail: Callable[[int, int], bytes]) -> None:
        self._ask = ask
        # A job's run time stands for its log's length, so an ended job's log is read once.
        self._metrics = lru_cache(_MOST_METRICS_KEPT)(lambda id, _: results.metrics_of(id, tail))
        self.search = _kept(self._search, _EVERY_S)
        self.panel = _kept(self._panel, _EVERY_S)
        self.results = _kept(self._results, _RESULTS_EVERY_S)

    def _search(self, text: str, user: str, node: str, kind: str, page: int) -> object:
        place = {"offset": (page - 1) * ROWS_IN_A_PAGE, "most": ROWS_IN_A_PAGE}
        states = KINDS.get(kind, ())
        found = self._ask("search", text=text, user=user, node=node, states=states, **place)
        return {
            **found,
            "jobs": list(map(job_view, found["jobs"])),
            "page": found["offset"] // ROWS_IN_A_PAGE + 1,
            "kinds": _by_kind(found["states"]),
            "groups": [{**each, "kinds": _by_kind(each["tally"])} for each in found["groups"]],
        }

    def _panel(self, id: int) -> object:
        explained = self._ask("explain", jobs=[str(id)])
        job, slot = explained["job"], explained["slot"]
        rows = self._results(str(id))
        return {
            **explained,
            "job": job_view(job),
            "place": format_devices(place) if (place := slot or job)["devices"] else None,
            "basis": BASES.get(job["estimate_source"] or ""),
            "alternatives": [{**s, "place": format_devices(s)} for s in explained["alternatives"]],
            "refused": [{**each, "place": format_devices(each)} for each in explained["refused"]],
            "in_the_way": list(obstacles(explained).items()),
            "grid": rows[0]["grid"],
            "metrics": _printed(rows[0]["metrics"]),
            "curves": self._ask("trace", jobs=[str(id)]),
        }

    def _results(self, word: str) -> list[Result]:
        rows = self._ask("results", jobs=[word])
        seconds = {row["id"]: row["seconds"] for row in rows}
        results.add_metrics(rows, lambda id: self._metrics(id, seconds[id]))
        return rows


def job_view(job: JobView) -> dict[str, object]:
    return {
        **job,
        "command": job["command"] and shlex.join(job["command"]),
        "waste": waste_of(job),
        "place": format_labels(job),
        "note": job_note(job),
    }


def results_view(rows: list[Result], sort: str) -> dict[str, object]:
    """`sort` is a column, with a minus in front for the other way round."""
    keys, names = results.grid_keys(rows), results.shown_metric_names(rows)[: results.MOST_COLUMNS]
    if (key := sort.removeprefix("-")) not in (*keys, *names, "seconds", "energy_j"):
        key, sort = results.leading_metric(rows) or "", ""
    highest_first = results.is_best_highest(rows, key) != sort.startswith("-")
    shown = results.ranked(rows, key, highest_first)[:_MOST_RESULTS]
    return {
        "keys": keys,
        "names": names,
        "sort": key,
        "order": key and results.order_in_words(rows, key, highest_first),
        "highest_first": highest_first,
        "is_named": results.need_names(rows),
        "total": len(rows),
        "rows": [{**row, "metrics": _printed(row["metrics"])} for row in shown],
    }


def whole_number(query: Mapping[str, str], name: str) -> int:
    text = query.get(name, "")
    if not (text.isascii() and text.isdigit() and len(text) <= 15 and int(text)):
        raise BadInputError(f"{name} is a whole number from 1, and not {quoted(text)}.")
    return int(text)


def _kept(read: Callable[..., T], every_s: float) -> Callable[..., Cached[T]]:
    return lru_cache(_MOST_QUESTIONS)(lambda *words: Cached(partial(read, *words), every_s))


def _by_kind(tally: Mapping[str, int]) -> dict[str, int]:
    return {kind: sum(tally.get(state, 0) for state in states) for kind, states in KINDS.items()}


def _printed(metrics: Mapping[str, float]) -> dict[str, str]:
    """As text, since JSON has no NaN."""
    return {name: f"{value:.6g}" for name, value in metrics.items()}

"""Which run won: a row for each job, with its grid's values and the last metrics in its log."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import isfinite, nan

from wattshed.estimation.metrics import by_interest, higher_is_better, last_metrics
from wattshed.host.log_file import PIECE_BYTES
from wattshed.model.errors import BadInputError, WattshedError, suggestion
from wattshed.model.text import quoted, spreadsheet_cell
from wattshed.model.units import UNKNOWN, format_duration
from wattshed.model.views import Result
from wattshed.report.jobs.phrases import ESTIMATED, is_estimated, marked_energy
from wattshed.report.table import render_table

MOST_COLUMNS = 6
_OWN_KEYS = {"id": "id", "time": "seconds", "energy": "energy_j"}
_CUT_SHORT = ("failed", "lost", "cancelled")
_MOST_PIECES = 16


def metrics_of(job: int, tail: Callable[[int, int], bytes]) -> dict[str, float]:
    """From the last piece of its log that has any. `tail` reads so many bytes before the end."""
    later, step_bytes = None, PIECE_BYTES - PIECE_BYTES // 64  # So that no line falls between two.
    for steps in range(_MOST_PIECES):
        if (
            log := tail(job, PIECE_BYTES + steps * step_bytes)
        ) == later:  # It is the log's first piece.
            return last_metrics(log.partition(b"\n")[0])
        if len(log) < PIECE_BYTES:
            return last_metrics(log)
        # The piece's first and last lines may be parts of lines.
        whole = log.partition(b"\n")[2]
        if found := last_metrics(whole.rpartition(b"\n")[0] if later else whole):
            return found
        later = log
    return {}


def add_metrics(rows: Sequence[Result], read: Callable[[int], dict[str, float]]) -> list[str]:
    """Returns why some have none."""
    faults = []
    for row in (row for row in rows if row["seconds"] is not None):
        try:
            row["metrics"] = _beside_grid(read(row["id"]), row["grid"])
        except WattshedError as error:
            faults.append(str(error))
    return faults


def _beside_grid(metrics: dict[str, float], grid: dict[str, str]) -> dict[str, float]:
    """An echo of a grid's value is no metric. With `--grid loss=l1,l2`, the loss needs a name."""
    given, own = {key.lower(): text for key, text in grid.items()}, {}
    for name, value in metrics.items():
        with suppress(KeyError, ValueError):
            if str(float(given[name])) == str(value):
                continue
        own[f"printed_{name}" if name in given else name] = value
    return own


def grid_keys(rows: Sequence[Result]) -> list[str]:
    return list({key: None for row in rows for key in row["grid"]})


def metric_names(rows: Sequence[Result]) -> list[str]:
    return by_interest({name: None for row in rows for name in row["metrics"]})


def shown_metric_names(rows: Sequence[Result]) -> list[str]:
    """Without the settings that jobs echo: numbers that all have alike."""
    return [
        name
        for name in metric_names(rows)
        if higher_is_better(name) is not None or len(rows) == 1 or _differs(rows, name)
    ]


def leading_metric(rows: Sequence[Result]) -> str | None:
    """One that all have alike, such as precision=32, names no winner."""
    known = [name for name in metric_names(rows) if higher_is_better(name) is not None]
    return max(known, key=lambda name: _differs(rows, name), default=None)


def _differs(rows: Sequence[Result], name: str) -> bool:
    return len({row["metrics"].get(name) for row in rows if row["metrics"]}) > 1


def need_names(rows: Sequence[Result]) -> bool:
    """Names only repeat a grid's values, where those tell the jobs apart."""
    return len({str(row["grid"]) for row in rows if row["grid"]}) < len(rows)


def is_best_highest(rows: Sequence[Result], key: str) -> bool:
    return key not in grid_keys(rows) and bool(higher_is_better(key))


def sort_key_named(rows: Sequence[Result], word: str) -> str:
    """A metric may be named by a part that no other has."""
    names, spelled = metric_names(rows), word.strip().lower().replace(" ", "_")
    if keys := [key for key in grid_keys(rows) if key.lower() == spelled]:
        return word if word in keys else keys[0]
    if spelled in (*names, "seconds", "energy_j"):
        return spelled
    if spelled in _OWN_KEYS:
        return _OWN_KEYS[spelled]
    near = [name for name in names if spelled in re.split("[_/.]", name)]
    if len(near) == 1:
        return near[0]
    if near:
        raise BadInputError(f"--sort: {quoted(word)} could be {' or '.join(near)}.")
    known = list(dict.fromkeys([*names[:20], *grid_keys(rows), "seconds", "energy_j"]))
    hint = suggestion(spelled, known) or f" There are: {', '.join(known)}."
    raise BadInputError(f"--sort: none of these jobs has printed {quoted(word)}.{hint}")


def ranked(rows: Sequence[Result], key: str, highest_first: bool) -> list[Result]:
    """Those with no value, or one that has diverged, come last. Before them come those that were
    cut short, since a run that crashed early is neither the best nor the cheapest."""

    def place(row: Result) -> tuple[int, float, str]:
        own = {"id": row["id"], "seconds": row["seconds"], "energy_j": row["energy_j"]}
        value = {**own, **row["metrics"], **row["grid"]}.get(key)
        with suppress(ValueError):
            number = nan if value is None else float(str(value))
            if not isfinite(number):
                return 3, 0.0, ""
            return _ranks_last(row, key), -number if highest_first else number, ""
        return 2, 0.0, str(value)

    return sorted(rows, key=place)


def order_in_words(rows: Sequence[Result], key: str, highest_first: bool) -> str:
    is_mixed = len({_ranks_last(row, key) for row in rows}) > 1
    after = "; failed and cancelled jobs after the rest" * is_mixed
    return f"By {key}, {'highest' if highest_first else 'lowest'} first{after}."


def _ranks_last(row: Result, key: str) -> bool:
    return row["state"] in _CUT_SHORT and key not in ("id", *row["grid"])


def results_table(rows: Sequence[Result], key: str | None, highest_first: bool) -> str:
    keys, shown = grid_keys(rows), shown_metric_names(rows)
    first = [key] if key in metric_names(rows) and key not in keys else []
    names = list(dict.fromkeys([*filter(None, first), *shown]))
    names, others = names[:MOST_COLUMNS], names[MOST_COLUMNS:]
    is_named = need_names(rows)
    header = ["ID", *["NAME"] * is_named, "STATE", *keys, *names, "TIME", "ENERGY"]
    cells = [
        [
            *(str(row["id"]), *[row["name"]] * is_named, row["state"]),
            *(row["grid"].get(each, UNKNOWN) for each in keys),
            *(f"{row['metrics'][n]:.6g}" if n in row["metrics"] else UNKNOWN for n in names),
            *(format_duration(row["seconds"]), marked_energy(row)),
        ]
        for row in rows
    ]
    remarks = [
        key and len(rows) > 1 and order_in_words(rows, key, highest_first),
        others and f"Also in --json and --csv: {', '.join(others[:12])}.",
        any(map(is_estimated, rows)) and ESTIMATED,
    ]
    table = render_table(header, cells, right=["ID", *names, "TIME", "ENERGY"])
    return "\n".join([table, *(str(each) for each in remarks if each)])


def results_json(rows: Sequence[Result]) -> list[dict[str, object]]:
    """JSON has no NaN."""
    return [
        {**row, "metrics": {n: v if isfinite(v) else None for n, v in row["metrics"].items()}}
        for row in rows
    ]


def results_csv(rows: Sequence[Result]) -> str:
    keys, names = grid_keys(rows), metric_names(rows)
    own = ["id", "name", "state", "seconds", "energy_j", "gpu_source", "cpu_source"]
    header = [*own[:3], *(f"grid.{key}" if key in own else key for key in keys)]
    header += [f"metrics.{name}" if name in own + keys else name for name in names]
    writer = csv.writer(text := io.StringIO())
    writer.writerow([*header, *own[3:]])
    for row in rows:
        grid = (_grid_cell(row["grid"].get(key, "")) for key in keys)
        used = row["seconds"], row["energy_j"], *row["energy_source"].values()
        name = spreadsheet_cell(row["name"])
        writer.writerow(
            [row["id"], name, row["state"], *grid, *map(row["metrics"].get, names), *used]
        )
    return text.getvalue()


def _grid_cell(text: str) -> object:
    """A negative number is no formula."""
    return text if re.fullmatch(r"-[0-9.]+(?:[eE][-+]?[0-9]+)?", text) else spreadsheet_cell(text)

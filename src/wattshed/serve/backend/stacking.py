"""Running several requests as one batch, so that each gets the answer that it would have alone."""

import logging
from collections.abc import Sequence

import numpy as np

from wattshed.serve.backend.model import Feeds, OnnxModel, RunError
from wattshed.serve.tensors import Array

Outcome = list[Array] | RunError

# Of an output's largest value. Kernels round differently at each batch size, more so on a GPU.
_TOLERANCE, _LOOSE_TOLERANCE = 1e-3, 1e-2

log = logging.getLogger(__name__)


class Stacker:
    """A first axis of any size need not be a batch: it may be time, or a model may scale by the
    whole tensor, as dynamic quantization does. So the first batch is also run a request at a time,
    and stacking ends for good if the answers differ.
    """

    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self._proven = False
        self.allowed = model.has_batch_axis
        self.executions = 0

    def run(self, requests: Sequence[Feeds]) -> Sequence[Outcome]:
        if len(requests) > 1 and self.allowed:
            if not self._proven:
                return self._prove(requests)
            if stacked := self._stacked(requests):
                return stacked
        # Also where a batch failed, so that the error goes only to the request that caused it.
        return [self._alone(feeds) for feeds in requests]

    def _alone(self, feeds: Feeds) -> Outcome:
        self.executions += 1
        try:
            return self._model.run(feeds)
        except RunError as error:
            return error

    def _stacked(self, requests: Sequence[Feeds]) -> list[list[Array]] | None:
        outputs = self._alone(
            {name: np.concatenate([r[name] for r in requests]) for name in requests[0]}
        )
        if isinstance(outputs, RunError):
            return None
        rows = [len(next(iter(feeds.values()))) for feeds in requests]
        if any(output.shape[:1] != (sum(rows),) for output in outputs):
            self._forbid("its outputs do not have a row for each row of input")
            return None
        answers, start = [], 0
        for count in rows:
            answers.append([output[start : start + count] for output in outputs])
            start += count
        return answers

    def _prove(self, requests: Sequence[Feeds]) -> list[Outcome]:
        # Requests that are all alike, as in a load test, would hide a model that mixes its rows.
        trial = [_disturbed(requests[0]), *requests]
        outcomes = [self._alone(feeds) for feeds in trial]
        sound = [(f, o) for f, o in zip(trial, outcomes, strict=True) if isinstance(o, list)]
        if len(sound) > 1:
            stacked = self._stacked([feeds for feeds, _ in sound])
            self._proven = stacked is not None and all(
                self._agree(one, other)
                for (_, alone), together in zip(sound, stacked, strict=True)
                for one, other in zip(alone, together, strict=True)
            )
            if not self._proven:
                self._forbid("its answer to a request changes with the others in a batch")
        return outcomes[1:]

    def _agree(self, alone: Array, together: Array) -> bool:
        if alone.shape != together.shape or alone.dtype.kind != "f":
            return np.array_equal(alone, together)
        loose = self._model.on_gpu or alone.itemsize < 4
        largest = float(np.abs(alone[np.isfinite(alone)]).max(initial=0))
        margin = (_LOOSE_TOLERANCE if loose else _TOLERANCE) * largest
        return np.allclose(alone, together, rtol=0, atol=margin, equal_nan=True)

    def _forbid(self, reason: str) -> None:
        if self.allowed:
            log.warning("the model runs one request at a time from now on: %s.", reason)
        self.allowed = False


def _disturbed(feeds: Feeds) -> Feeds:
    """A different request that the model is likely to accept."""

    def disturb(array: Array) -> Array:
        if array.dtype.kind == "f":
            return np.asarray(array * 3 + 1)
        if array.dtype.kind in "iu" and array.size and array.min() == array.max():
            return np.full_like(array, 0 if array.flat[0] else 1)
        return np.roll(array, 1)

    return {name: disturb(array) for name, array in feeds.items()}

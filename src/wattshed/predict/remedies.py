"""What would make a step fit a GPU that it does not fit."""

from collections.abc import Iterator
from itertools import product
from typing import Literal

from wattshed.model.errors import BadInputError
from wattshed.model.machines.gpu_specs import GpuSpec
from wattshed.predict.capture.fused import before_ampere
from wattshed.predict.capture.sources import Source, StepOptions
from wattshed.predict.forecast import Remedy
from wattshed.predict.graph import Graph
from wattshed.predict.memory import Footprint, MemoryModel, footprint_of
from wattshed.predict.older_gpus import is_older

_Change = Literal["half", "batch", "checkpointing", "lora", "8bit", "4bit", "tokens"]

_RANK = 16
_MOST = 3
_FEWEST_TOKENS = 128
_BYTES_PER_WEIGHT = {"4bit": 0.5, "8bit": 1}
# Those that change the result least come first.
_FOR_TRAINING: list[set[_Change]] = [
    {"checkpointing"},
    {"checkpointing", "batch"},
    {"lora"},
    {"lora", "checkpointing"},
    {"lora", "checkpointing", "batch"},
    {"lora", "checkpointing", "8bit"},
    {"lora", "checkpointing", "4bit"},
    {"lora", "checkpointing", "batch", "4bit"},
]
_FOR_INFERENCE: list[set[_Change]] = [{"half"}, {"8bit"}, {"4bit"}, {"4bit", "batch"}]


class Remedies:
    """Each is traced as the step itself was, and only if some GPU has need of it."""

    def __init__(
        self, source: Source, step: StepOptions, graph: Graph, memory: MemoryModel
    ) -> None:
        self._source, self._graph, self._memory = source, graph, memory
        self._step = step._replace(batch=graph.batch)
        # By whether the GPU is from before Ampere too. `graph` suits every GPU that is asked for.
        self._footprints: dict[tuple[StepOptions, bool], Footprint | None] = dict.fromkeys(
            product([source.with_usual_precision(self._step)], (False, True)), footprint_of(graph)
        )

    def for_gpu(self, gpu: GpuSpec, largest_batch: int | None) -> list[Remedy]:
        """None has a change in it that an earlier one shows to be needless."""
        step, found = self._step, dict[frozenset[str], Remedy]()

        def attempt(changed: StepOptions) -> None:
            options = _options(step, changed)
            is_needless = any(earlier <= options.keys() for earlier in found)
            if not is_needless and (size_bytes := self._size_on(gpu, changed)):
                found[frozenset(options)] = Remedy(" ".join(options.values()), size_bytes)

        if largest_batch:
            attempt(_at_batch(step, largest_batch))
        for changes in _FOR_TRAINING if step.train else _FOR_INFERENCE:
            if len(found) < _MOST:
                attempt(self._changed(changes))
        for base, tokens in product(self._to_shorten(), self._lengths()):
            if len(found) < _MOST and (base == step or not found):
                attempt(base._replace(tokens=tokens))
        return list(found.values())

    def _to_shorten(self) -> list[StepOptions]:
        leanest = (_FOR_TRAINING if self._step.train else _FOR_INFERENCE)[-1]
        return [self._step, self._changed(leanest)]

    def _lengths(self) -> Iterator[int]:
        tokens = self._source.tokens or 0
        return (tokens // part for part in (2, 4, 8) if tokens // part >= _FEWEST_TOKENS)

    def _changed(self, changes: set[_Change]) -> StepOptions:
        step, tuning = self._step, self._step.tuning
        if "checkpointing" in changes:
            tuning = tuning._replace(checkpointing=True)
        if "lora" in changes:
            tuning = tuning._replace(lora=tuning.lora or _RANK)
        if changes & {"4bit", "8bit"} and tuning.quantize != "4bit":
            tuning = tuning._replace(quantize="4bit" if "4bit" in changes else "8bit")
        step = step._replace(tuning=tuning)
        if "half" in changes and self._graph.precision in ("fp32", "amp"):
            step = step._replace(precision="fp16")
        return _at_batch(step, 1) if "batch" in changes else step

    def _size_on(self, gpu: GpuSpec, step: StepOptions) -> int | None:
        """None if it does not fit either."""
        step = self._source.with_usual_precision(step)
        if self._least_bytes(step) > gpu.memory_bytes:
            return None
        if (key := (step, is_older(gpu))) not in self._footprints:
            try:
                with before_ampere(is_older(gpu)):
                    self._footprints[key] = footprint_of(self._source.capture(step))
            except BadInputError:  # Such as LoRA on a model with no linear layers.
                self._footprints[key] = None
        footprint = self._footprints[key]
        if not footprint or self._memory.needed_bytes(footprint, gpu) > gpu.memory_bytes:
            return None
        return round(self._memory.peak_bytes(footprint, gpu))

    def _least_bytes(self, step: StepOptions) -> float:
        """A bound that spares most of the tracing."""
        weight_bytes = _BYTES_PER_WEIGHT.get(step.tuning.quantize or "", 2)
        return self._graph.parameters * weight_bytes


def _at_batch(step: StepOptions, most: int) -> StepOptions:
    """In training, as many samples go into an update as before."""
    whole = step.batch or 1
    if not step.train:
        return step._replace(batch=min(most, whole))
    parts = next(n for n in range(-(-whole // most), whole + 1) if whole % n == 0)
    return step._replace(batch=whole // parts, accumulate=step.accumulate * parts)


def _options(before: StepOptions, after: StepOptions) -> dict[str, str]:
    """The words that turn the one into the other, by their option."""
    old, new = (
        {
            "--precision": step.precision,
            "--lora": step.tuning.lora,
            "--quantize": step.tuning.quantize,
            "--checkpointing": step.tuning.checkpointing,
            "--batch": step.batch,
            "--accumulate": step.accumulate,
            "--input": step.tokens,
        }
        for step in (before, after)
    )
    return {
        option: option if value is True else f"{option} {value}"
        for option, value in new.items()
        if value != old[option]
    }

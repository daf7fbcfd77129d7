"""`predict`: check what was asked, capture the model, and predict."""

import os
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import get_args

import torch
from msgspec.structs import replace
from torch import nn

from wattshed.model.errors import BadInputError, located
from wattshed.model.machines.gpu_specs import GpuSpec
from wattshed.model.text import quoted
from wattshed.predict.capture.fused import before_ampere
from wattshed.predict.capture.sources import Source, StepOptions, source_of
from wattshed.predict.capture.tuning import Tuning
from wattshed.predict.forecast import Forecast
from wattshed.predict.gpus import gpus_of
from wattshed.predict.graph import (
    MAX_ACCUMULATE,
    MAX_BATCH,
    MAX_GENERATED,
    MAX_RANK,
    Graph,
    Optimizer,
    Precision,
    Quantization,
)
from wattshed.predict.model_names import place_of
from wattshed.predict.older_gpus import forecast_by_age
from wattshed.predict.predictor import Predictor
from wattshed.predict.remedies import Remedies


def predict(
    model: nn.Module | str | os.PathLike[str],
    example_inputs: object = None,
    gpus: str | Iterable[str | GpuSpec] | None = None,
    *,
    batch: int | None = None,
    precision: Precision | None = None,
    train: bool = False,
    optimizer: Optimizer = "adam",
    accumulate: int = 1,
    lora: int | None = None,
    lora_targets: Iterable[str] = (),
    quantize: Quantization | None = None,
    checkpointing: bool = False,
    generate: int | None = None,
    remedies: bool = False,
) -> Forecast:
    """Predict the time, energy, memory and occupancy of one step in eager PyTorch, on each GPU.

    Args:
        model: A module, which is left as it is, or "timm:NAME", "hf:NAME", "file.py:factory",
            "package.module:factory" or "FILE.onnx".
        example_inputs: One batch, as a tensor, a tuple of arguments or a mapping of keyword
            arguments, on any device. Or the shape of one sample, such as "3x224x224".
        gpus: Names, or "all". By default this machine's, or all if it has none that is known.
        batch: Replaces the example's first dimension.
        precision: By default the model's own.
        train: Add the loss, the backward pass and the optimizer.
        optimizer: For training: "adam" (or AdamW), "adam8bit", "sgd" (with momentum) or "none".
        accumulate: For training: the batches that go into one update.
        lora: The rank of adapters, which are then all that is trained.
        lora_targets: The names of the layers that get them. By default all but the head.
        quantize: "4bit" or "8bit" weights in the linear layers.
        checkpointing: Work out each block's activations again in the backward pass.
        generate: Predict generating so many tokens after the input, with a KV cache.
        remedies: Where it does not fit, trace it again in other ways to find some that would.
    """
    targets = (lora_targets,) if isinstance(lora_targets, str) else tuple(lora_targets)
    tuning = Tuning(lora, targets, quantize, checkpointing)
    asked = StepOptions(batch, precision, train, optimizer, accumulate, tuning, generate)
    _check(model, asked)
    specs, notes = gpus_of(gpus)
    if lora and not train and not generate:
        notes.append("this is inference with adapters. For fine-tuning, add --train.")
    named = model if isinstance(model, nn.Module) else os.fspath(model)
    place = place_of(named) if isinstance(named, str) else ""
    with torch.random.fork_rng([]), _on_the_cpu(), located(place):
        source = source_of(named, example_inputs, train)
        step = source.with_usual_precision(asked)
        graph = source.capture(step)
        if not graph.nodes:
            raise BadInputError("the model does no work on its input.")
        predictor = Predictor()

        def forecast_for(gpus: list[GpuSpec], again: bool) -> Forecast:
            with before_ampere(again):
                own = source.capture(step) if again else graph
                part = predictor.forecast(own, gpus, _marked(source, step, own), notes)
            if remedies:
                finder = Remedies(source, asked, own, predictor.memory)
                for gpu, one in zip(gpus, part, strict=True):
                    one.would_fit.extend([] if one.fits else finder.for_gpu(gpu, one.largest_batch))
            return part

        forecast = forecast_by_age(graph, specs, forecast_for)
    for note in forecast.warnings:
        warnings.warn(note, stacklevel=2)
    return replace(forecast, accumulate=accumulate)


def _check(model: object, step: StepOptions) -> None:
    tuning = step.tuning
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise BadInputError(f"the model is a {type(model).__name__}, not a module or a name.")
    for name, count, most in (
        ("batch", step.batch, MAX_BATCH),
        ("accumulation", step.accumulate, MAX_ACCUMULATE),
        ("rank", tuning.lora, MAX_RANK),
        ("number of tokens", step.generate, MAX_GENERATED),
    ):
        if count is not None and not (isinstance(count, int) and 1 <= count <= most):
            raise BadInputError(f"the {name} {quoted(count)} is not from 1 to {most:,}.")
    for name, value, choices in (
        ("precision", step.precision or "fp32", get_args(Precision)),
        ("optimizer", step.optimizer, get_args(Optimizer)),
        ("quantization", tuning.quantize or "4bit", get_args(Quantization)),
    ):
        if value not in choices:
            raise BadInputError(f"the {name} {quoted(value)} is not one of {', '.join(choices)}.")
    for is_wrong, problem in (
        (step.accumulate > 1 and not step.train, "--accumulate is for training. Add --train."),
        (tuning.checkpointing and not step.train, "--checkpointing is for training. Add --train."),
        (tuning.lora_targets and not tuning.lora, "--lora-targets needs a rank. Add --lora 16."),
        (step.generate and step.train, "--generate is inference. Leave out --train."),
        (
            tuning.quantize and step.train and not tuning.lora,
            "quantized weights cannot be trained, but adapters on them can. Add --lora 16.",
        ),
    ):
        if is_wrong:
            raise BadInputError(problem)


def _on_the_cpu() -> AbstractContextManager[object]:
    """Undo the caller's default device, if there is one. Naming a device slows every call."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _marked(source: Source, step: StepOptions, graph: Graph) -> Graph | None:
    """The step at its marker batch. None for a model that takes only the one batch size."""
    try:
        marked = source.capture(step._replace(batch=graph.marker_batch()))
    except BadInputError:
        return None
    return marked if marked.batch != graph.batch else None

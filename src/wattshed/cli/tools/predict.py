"""`wattshed predict`: one step of a model or a script on several GPUs, side by side."""

import argparse
import shlex
import shutil
import sys
import warnings
from collections.abc import Iterable
from contextlib import redirect_stdout
from functools import partial
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

import wattshed.predict
from wattshed.cli.output import check_outputs, note, paths_in, print_result, terminal_width, warn
from wattshed.cli.parsing import Parser, whole_number
from wattshed.config.profile_file import write_profile
from wattshed.config.values import read_positive_duration
from wattshed.model.errors import BadInputError, located
from wattshed.model.machines.gpu_specs import GPUS, GpuSpec
from wattshed.model.text import printable
from wattshed.model.units import format_size
from wattshed.predict.calibration import calibration_path, write_calibration
from wattshed.predict.forecast import Forecast, profile_of
from wattshed.predict.gpus import gpus_of, named_gpus
from wattshed.predict.graph import (
    MAX_ACCUMULATE,
    MAX_BATCH,
    MAX_GENERATED,
    MAX_RANK,
    Optimizer,
    Precision,
    Quantization,
)
from wattshed.predict.model_names import FORMS, ModelName, parse_model_name, place_of
from wattshed.predict.older_gpus import forecast_by_age
from wattshed.predict.script.running import trace_script
from wattshed.predict.tables import render_forecast

_MAX_STEPS = 10**12
_PUT_DASHES = " For a script, put -- before its command."
_TIME_LIMIT_S = 600.0
# What a script settles for itself. But for the first, they are `predict`'s arguments too.
_OF_A_MODEL = (
    *("input", "batch", "precision", "train", "optimizer", "accumulate"),
    *("lora", "lora_targets", "quantize", "checkpointing", "generate"),
)


def configure(parser: Parser) -> None:
    parser.add("model", "MODEL", FORMS, nargs="?")
    parser.takes_script = True
    parser.hint_for = lambda word: "" if word.startswith("-") else _PUT_DASHES
    gpu = 'types of GPU, with commas, or "all" (default: this machine\'s, or else all)'
    parser.add_list("--gpu", "TYPES", gpu, _gpu_names)
    parser.add_count("--steps", 1, _MAX_STEPS, "add the totals for a job of N steps")
    parser.add_output("--save-profile", "write a file for submit --profile")
    limit = "how long a script may take to reach its second step (default: 10m)"
    parser.add("--time-limit", "DURATION", limit, read_positive_duration)
    parser.add_flag("--calibrate", "measure this machine's host and GPU, for later predictions")
    parser.add_json()
    parser.start_section("for a MODEL")
    batch = "samples in a batch (default: the model's example, or 1)"
    parser.add_count("--batch", 1, MAX_BATCH, batch)
    parser.add_list("--input", "SHAPE", "one sample: 3x224x224, or a number of tokens")
    precision = "amp is autocast to fp16 (default: the model's own)"
    parser.add_choice("--precision", get_args(Precision), precision)
    parser.add_flag("--train", "add the backward pass and the optimizer")
    optimizer = "with --train; adam is AdamW too (default: adam)"
    parser.add_choice("--optimizer", get_args(Optimizer), optimizer)
    parser.add_count("--accumulate", 1, MAX_ACCUMULATE, "batches in one update (default: 1)")
    parser.add("--lora", "RANK", "train only adapters of this rank", whole_number(1, MAX_RANK))
    targets = "the layers that get adapters, such as q_proj,v_proj (default: all but the head)"
    parser.add_list("--lora-targets", "NAMES", targets, lambda text: text.replace(",", " ").split())
    parser.add_choice("--quantize", get_args(Quantization), "the weights of linear layers")
    parser.add_flag("--checkpointing", "keep only each block's input for the backward pass")
    parser.add_count("--generate", 1, MAX_GENERATED, "generate N tokens after the input")
    parser.describe(
        _run,
        "wattshed predict --save-profile job.json -- python train.py --epochs 10",
        'wattshed predict timm:resnet50 --gpu "RTX 4090,A100" --batch 256 --precision amp',
        "wattshed predict hf:Qwen/Qwen2.5-7B --train --lora 16 --quantize 4bit --input 2048",
        "wattshed predict hf:Qwen/Qwen2.5-7B --input 4096 --generate 512 --batch 8",
        "wattshed predict model.py:build --input 3x512x512",
        usage="[options] MODEL | [options] -- python SCRIPT [ARGS] | --calibrate",
    )


def _run(arguments: argparse.Namespace) -> None:
    script = arguments.script
    if (
        len(script) == 1
        and not arguments.model
        and not script[0].endswith(".py")
        and not shutil.which(script[0])
    ):
        arguments.model, script = script[0], []
    if sum(map(bool, (arguments.model, script, arguments.calibrate))) != 1:
        raise BadInputError(
            "give one of a MODEL, a script after --, and --calibrate. See: wattshed predict --help"
        )
    if arguments.calibrate:
        unused = (*_OF_A_MODEL, "gpu", "steps", "save_profile", "time_limit")
        _refuse(arguments, unused, "--calibrate")
        return _calibrate(arguments.json)
    shown, notes = gpus_of(arguments.gpu)
    # With no --gpu, a profile has every type, so that it also serves for cards not yet bought.
    names = {gpu.name for gpu in shown}
    others = [
        g for g in GPUS if arguments.save_profile and not arguments.gpu and g.name not in names
    ]
    if script:
        title, (forecast, steps) = shlex.join(script), _of_script(arguments, shown + others)
    else:
        title, steps = arguments.model, arguments.steps
        forecast = _of_model(arguments, shown + others)
    if arguments.save_profile:
        _write(arguments.save_profile, forecast, steps)
    notes += forecast.warnings
    forecast = replace(forecast, predictions=forecast.predictions[: len(shown)], warnings=notes)
    for message in notes:
        warn(message)
    text = render_forecast(printable(title), forecast, steps, terminal_width())
    return print_result(arguments.json, _document(title, forecast, steps), text)


def _of_model(arguments: argparse.Namespace, gpus: list[GpuSpec]) -> Forecast:
    _refuse(arguments, ["time_limit"], "a MODEL")
    if arguments.save_profile and not arguments.steps:
        raise BadInputError("--save-profile needs the job's length. Add --steps N.")
    if arguments.optimizer and not arguments.train:
        raise BadInputError("--optimizer is for a training step. Add --train.")
    with located(place_of(arguments.model)):
        model = parse_model_name(arguments.model)
    check_outputs({"--save-profile": arguments.save_profile}, _files_of(model))
    given = {name: value for name in _OF_A_MODEL[1:] if (value := getattr(arguments, name))}
    # The model's own code runs here, and may print.
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        return wattshed.predict.predict(
            arguments.model, arguments.input, gpus, remedies=True, **given
        )


def _of_script(arguments: argparse.Namespace, gpus: list[GpuSpec]) -> tuple[Forecast, int | None]:
    _refuse(arguments, [name for name in _OF_A_MODEL if name != "train"], "a script")
    check_outputs({"--save-profile": arguments.save_profile}, paths_in(arguments.script))
    predictor = wattshed.predict.load("predictor").Predictor()
    trace = partial(trace_script, arguments.script, arguments.time_limit or _TIME_LIMIT_S)
    graph, traced = trace()
    notes = traced.warnings + ([] if arguments.steps else traced.doubts)
    forecast = forecast_by_age(
        graph,
        gpus,
        lambda some, again: predictor.forecast(
            trace(before_ampere=True)[0] if again else graph, some, None, notes
        ),
    )
    return replace(forecast, accumulate=traced.accumulate), arguments.steps or traced.steps


def _calibrate(as_json: bool) -> None:
    calibration = wattshed.predict.load("calibrating").calibrate()
    write_calibration(calibration)
    lines = [
        f"Launching kernels takes {calibration.inference_factor:.2f} times as long here as on the "
        f"usual host, and {calibration.training_factor:.2f} times in training.",
        *(
            f"{name}: a context takes {format_size(plain)}, or {format_size(more)} with cuDNN."
            for name, (plain, more) in calibration.contexts.items()
        ),
        f"Predictions on this machine now use these. To undo that, delete {calibration_path()}",
    ]
    print_result(as_json, msgspec.to_builtins(calibration), "\n".join(lines))


def _refuse(arguments: argparse.Namespace, names: Iterable[str], what: str) -> None:
    for name in names:
        if getattr(arguments, name):
            raise BadInputError(f"--{name.replace('_', '-')} does not go with {what}.")


def _files_of(model: ModelName) -> list[str]:
    if model.kind == "factory":
        return [model.where, f"{model.where.replace('.', '/')}.py"]
    return [] if model.kind == "timm" else [model.name, f"{model.name}/config.json"]


def _write(path: str, forecast: Forecast, steps: int | None) -> None:
    if steps is None:
        raise BadInputError(
            "--save-profile needs the job's length, which the script does not show. Add --steps N."
        )
    try:
        write_profile(path, profile_of(forecast, steps))
    except OSError as error:
        raise BadInputError(f"--save-profile: cannot write {path}: {error.strerror}.") from None
    note(f"Wrote {path}. To have the queue use it, submit with: --profile {path}")


def _document(model: str, forecast: Forecast, steps: int | None) -> dict[str, Any]:
    document = {"model": model, "steps": steps, **msgspec.to_builtins(forecast)}
    for one in document["predictions"]:
        one["total_s"] = steps and steps * one["step_s"]
        one["total_energy_j"] = steps and steps * one["energy_j"]
    return document


def _gpu_names(text: str) -> list[str]:
    return [gpu.name for gpu in named_gpus(text)]

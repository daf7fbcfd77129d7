"""A model's time, energy, memory and occupancy on any GPU, without a GPU.

`api` is the call, with `model_names` and `gpus` for its arguments. `capture/` turns a model into a
`graph`. `roofline` costs its operators from a data sheet, and `operator_network` corrects that.
`occupancy_network` is DNN-occu, with `launch_shapes` to fall back on. Both networks read `features`
and load from `weights`. `memory` replays the allocations. `predictor` joins them into a `forecast`,
with the ranges in `coverage`, and `tables` prints it. `remedies` says what would make a step fit.
`older_gpus` has it traced again where they need that. `script/` gets the graph from a training
script. `calibrating` measures a machine's `calibration`.

`occupancy/` works without torch, so the public names load on first use.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from wattshed.model.errors import MissingExtraError

if TYPE_CHECKING:
    from wattshed.predict.api import predict
    from wattshed.predict.forecast import Forecast, Prediction

__all__ = ["Forecast", "Prediction", "predict"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'wattshed.predict' has no attribute {name!r}")
    return getattr(load("api" if name == "predict" else "forecast"), name)


def load(module: str) -> ModuleType:
    """One of this package's modules, or an error that says what to install for it."""
    try:
        return import_module(f"wattshed.predict.{module}")
    except ModuleNotFoundError as error:
        raise MissingExtraError("predict", (error.name or "torch").partition(".")[0]) from None

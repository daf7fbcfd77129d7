"""Train a PyTorch model with several small-batch learners on each device.

Three choices are kept apart. The *rule* (`rules`) says how learners stay together, the *engine*
(`engines`) computes their gradients, and the *transport* (`transport`) adds up across ranks. A
`team` joins the three for one round, a `run` adds what outlives a team, and `fitting` feeds a run
from a loader. `trainer` and `racing` are the public faces.
"""

from importlib.util import find_spec

from wattshed.model.errors import MissingExtraError

if find_spec("torch") is None:
    raise MissingExtraError("train", "PyTorch")

from wattshed.train.fitting import FitResult
from wattshed.train.losses import DivergedError
from wattshed.train.racing import race
from wattshed.train.standings import Race
from wattshed.train.trainer import Trainer

__all__ = ["DivergedError", "FitResult", "Race", "Trainer", "race"]

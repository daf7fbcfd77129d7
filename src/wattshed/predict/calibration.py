"""What `predict --calibrate` found out about this machine, and the file that keeps it."""

import os
import re
import socket
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from wattshed.config.home import default_home
from wattshed.host.files import write_atomically
from wattshed.model.errors import BadInputError, WattshedError
from wattshed.model.profile import Bytes

_Factor = Annotated[float, Meta(gt=0)]


class Calibration(Struct, frozen=True, kw_only=True):
    """A factor is this host's time to launch a step's kernels, over that of the usual host.

    `contexts` has, by a GPU's name, what a process takes beside its tensors: without cuDNN, and
    with it.
    """

    format: Literal["wattshed-calibration/1"] = "wattshed-calibration/1"
    inference_factor: _Factor
    training_factor: _Factor
    contexts: dict[str, tuple[Bytes, Bytes]]

    def host_factor(self, train: bool) -> float:
        return self.training_factor if train else self.inference_factor


def calibration_path() -> str:
    """It has the host's name in it, since a home folder may serve many machines."""
    return os.path.join(default_home(), f"calibration.{socket.gethostname()}.json")


def read_calibration() -> Calibration | None:
    path = calibration_path()
    try:
        with open(path, "rb") as file:
            raw = file.read()
        if re.search(rb'"wattshed-calibration/(?!1")\d+"', raw):
            raise WattshedError(f"{path} comes from a newer wattshed. Upgrade, or delete it.")
        return msgspec.json.decode(raw, type=Calibration)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise BadInputError(
            f"{path} cannot be read: {error}. Delete it, or run: wattshed predict --calibrate"
        ) from None


def write_calibration(calibration: Calibration) -> None:
    path = calibration_path()
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        write_atomically(path, msgspec.json.format(msgspec.json.encode(calibration)) + b"\n")
    except OSError as error:
        raise WattshedError(f"cannot write {path}: {error.strerror}.") from None

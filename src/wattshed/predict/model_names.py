"""How a model is named. It needs no torch, so a slip is refused before that is imported."""

import os
import re
from typing import Literal, NamedTuple

from wattshed.model.errors import BadInputError
from wattshed.model.text import printable, shorten

FORMS = "timm:NAME, hf:NAME, package.module:factory, file.py:factory or FILE.onnx"

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt", ".joblib")
_MAX_SHOWN = 200


class ModelName(NamedTuple):
    kind: Literal["timm", "hf", "onnx", "factory"]
    name: str  # in the library, of the ONNX file, or of the factory
    where: str = ""  # the factory's file or module


def parse_model_name(text: str) -> ModelName:
    if text.lower().endswith(".onnx"):
        return ModelName("onnx", text)
    if text.lower().endswith(_PICKLES):
        raise BadInputError(
            "wattshed does not open pickled files, since loading one can run any code. "
            "Give the function that builds the model (file.py:factory), or export it to ONNX."
        )
    library, _, name = text.partition(":")
    if name and library in ("timm", "hf"):
        return ModelName("timm" if library == "timm" else "hf", name)
    where, _, name = text.rpartition(":")
    if not where or not name.isidentifier():
        raise BadInputError(f"a model is {FORMS}.{_hint(text)}")
    return ModelName("factory", name, where)


def place_of(text: str) -> str:
    """A model's name as an error's message begins with it."""
    return printable(shorten(text, _MAX_SHOWN))


def _hint(text: str) -> str:
    if text.endswith(".py"):
        return f' Add the function that builds it, as in "{place_of(text)}:build".'
    if re.fullmatch(r"[\w.-]{1,60}/[\w.-]{1,90}", text) or os.path.isdir(text):
        return f' Did you mean "hf:{place_of(text)}"?'
    return f' Did you mean "timm:{text}"?' if re.fullmatch(r"\w{1,60}", text) else ""

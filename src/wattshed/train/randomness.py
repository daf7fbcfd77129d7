"""The global random streams of torch, NumPy and Python, treated as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def seed_streams(seed: int, device: torch.device = CPU) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def get_streams(device: torch.device = CPU) -> dict[str, Any]:
    """The state of every stream, in types that a checkpoint can hold."""
    name, words, *rest = np.random.get_state(legacy=True)
    state = {
        "torch": torch.get_rng_state(),
        "numpy": (name, np.asarray(words).tolist(), *rest),
        "python": random.getstate(),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_streams(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextmanager
def side_streams(device: torch.device = CPU, *, seed: int | None = None) -> Iterator[None]:
    """Whatever the block draws leaves the streams outside it as they were."""
    outside = get_streams(device)
    try:
        if seed is not None:
            seed_streams(seed, device)
        yield
    finally:
        set_streams(outside, device)

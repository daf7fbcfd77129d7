"""Fits the memory model's few constants."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from scipy.optimize import nnls

from benchmarks.prediction.labels import Label
from wattshed.predict.memory import Footprint, MemoryModel

Run = tuple[Label, Footprint]

_NEEDED_FACTORS = np.arange(1.0, 1.61, 0.02)


def fit(runs: Sequence[Run], crashes: Sequence[Run]) -> MemoryModel:
    """Least squares on relative error, then the factor that best tells runs from crashes."""
    # A run that filled its GPU says only that it would have taken more.
    roomy = [run for run in runs if run[0].memory_bytes < 0.9 * run[0].gpu.memory_bytes]
    capabilities = sorted({label.gpu.capability for label, _ in roomy})
    terms = np.array(
        [
            [
                *(2**30 * (label.gpu.capability == capability) for capability in capabilities),
                2**30 * footprint.convolves,
                footprint.alive_bytes,
                footprint.reserved_bytes,
                label.memory_bytes - footprint.lasting_bytes,
            ]
            for label, footprint in roomy
        ]
    )
    terms /= [[label.memory_bytes] for label, _ in roomy]
    *contexts, cudnn, alive, reserved = nnls(terms[:, :-1], terms[:, -1])[0].tolist()
    context_bytes = [(c, size * 2**30) for c, size in zip(capabilities, contexts, strict=True)]
    model = MemoryModel(context_bytes, cudnn * 2**30, alive, reserved, 1.0)

    def mistakes(candidate: MemoryModel) -> int:
        return sum(not fits(candidate, run) for run in runs) + sum(
            fits(candidate, crash) for crash in crashes
        )

    return min((replace(model, needed_factor=float(f)) for f in _NEEDED_FACTORS), key=mistakes)


def fits(model: MemoryModel, run: Run) -> bool:
    label, footprint = run
    return model.needed_bytes(footprint, label.gpu) <= label.gpu.memory_bytes

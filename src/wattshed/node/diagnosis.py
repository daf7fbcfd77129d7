"""Why a job failed, from the last of its output."""

import re

from wattshed.model.job import Cause

_SIGNS: dict[Cause, re.Pattern[str]] = {
    "gpu_memory": re.compile(
        r"(?:CUDA|HIP)(?: error:)? out of memory|cuda\.OutOfMemoryError"
        r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory"
        r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|cupy\.cuda\.memory\.OutOfMemoryError"
        r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor"
    ),
    "port_in_use": re.compile(r"EADDRINUSE|[Aa]ddress already in use"),
}


def diagnose(output: str) -> Cause | None:
    return next((cause for cause, sign in _SIGNS.items() if sign.search(output)), None)

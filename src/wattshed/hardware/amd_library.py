"""What AMD's sensors and its knob both need from amdsmi."""

import io
from contextlib import redirect_stdout, suppress
from typing import Any


def import_amdsmi() -> Any:
    """Without ROCm, the import prints a complaint and then raises `KeyError`."""
    with redirect_stdout(io.StringIO()):
        import amdsmi
    return amdsmi


def gpu_id(amdsmi: Any, handle: Any) -> str:
    """The id that ROCR_VISIBLE_DEVICES accepts, where amdsmi is new enough to give it."""
    with suppress(Exception):
        hip_uuid = str(amdsmi.amdsmi_get_gpu_enumeration_info(handle)["hip_uuid"])
        if hip_uuid.startswith("GPU-") and hip_uuid[4:].strip("0X"):
            return hip_uuid
    return str(amdsmi.amdsmi_get_gpu_device_uuid(handle))

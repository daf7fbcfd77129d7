"""What AMD's sensors and its knob both need from amdsmi."""

import ctypes
import io
import os
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from typing import Any


def import_amdsmi() -> Any:
    """Without ROCm, the import prints a complaint and then raises `KeyError`."""
    if _lacks_its_library():
        raise ImportError("libamd_smi.so is missing")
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


def _lacks_its_library() -> bool:
    """Other packages bring amdsmi to machines with no ROCm, where it takes 20 ms to fail."""
    spec = find_spec("amdsmi")
    folder = os.path.dirname(spec.origin) if spec and spec.origin else None
    if folder is None or not os.path.exists(os.path.join(folder, "amdsmi_wrapper.py")):
        return False
    roots = (os.environ.get("ROCM_HOME"), os.environ.get("ROCM_PATH"), "/opt/rocm")
    for place in (*(f"{root}/lib" for root in roots if root), folder):
        if os.path.exists(f"{place}/libamd_smi.so"):
            return False
    try:
        ctypes.CDLL("libamd_smi.so")
    except OSError:
        return True
    return False

"""Moving live processes' GPU state to host memory and back, through NVIDIA's driver.

The calls are made in a child, since one may never return. As a program, it takes `out` or `back`
and pids, and prints how that went.
"""

import ctypes
import json
import signal
import struct
import subprocess
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple

from wattshed.hardware.cuda import CudaError, call
from wattshed.host.programs import program_environment, python_command
from wattshed.model.measurements.readings import GpuReading

Direction = Literal["out", "back"]
# The calls came with 570, on which PyTorch failed.
_OLDEST_DRIVER = 580
# On these, ending a process that had been restored hung the whole host.
_BAD_DRIVERS = ("595.71",)
# About ten times the slowest that has been published.
TIMEOUT_S, _TIMEOUT_S_PER_GB = 60.0, 5.0
_LOCK_TIMEOUT_MS = 20_000
_RUNNING, _LOCKED, _CHECKPOINTED = range(3)
# For each direction: a state, and the call that takes a process on from it. Then the last state.
_STEPS: dict[str, tuple[tuple[tuple[int, str], ...], int]] = {
    "out": (((_RUNNING, "Lock"), (_LOCKED, "Checkpoint")), _CHECKPOINTED),
    "back": (((_CHECKPOINTED, "Restore"), (_LOCKED, "Unlock")), _RUNNING),
}
# Out of memory, and not ready, which is Lock's timeout.
_PASSING = (2, 600)


class Failure(NamedTuple):
    why: str
    # It says nothing about the program, which may be suspended another time.
    is_passing: bool = False


def refusal(gpu: GpuReading) -> str | None:
    """Why no process should be suspended on this card, whatever a test would show."""
    if gpu.vendor != "nvidia":
        return "only NVIDIA's driver can suspend a job"
    if gpu.id != gpu.board_id:
        return "the driver cannot suspend a job on a MIG slice"
    if gpu.is_virtual:
        return "the driver cannot suspend a job on a virtual GPU"
    if gpu.is_under_mps:
        return "the driver cannot suspend a job under MPS"
    if int((gpu.driver or "0").partition(".")[0]) < _OLDEST_DRIVER:
        return f"suspension needs driver {_OLDEST_DRIVER} or later, and this is {gpu.driver}"
    if (gpu.driver or "").startswith(_BAD_DRIVERS):
        return f"with driver {gpu.driver}, a job that was suspended can hang the host"
    return None


def move(direction: Direction, pids: Sequence[int], size_bytes: int) -> Failure | None:
    """It goes on from whatever state each process is in. None of them may be stopped."""
    timeout_s = TIMEOUT_S + _TIMEOUT_S_PER_GB * size_bytes / 1e9
    child = subprocess.Popen(
        python_command(__name__, direction, str(round(2 * timeout_s)), *map(str, pids)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=program_environment(),
        start_new_session=True,
    )
    try:
        # Its status may go to whoever reaps this process's children, so only its output counts.
        answer = json.loads(child.communicate(timeout=timeout_s)[0])
    except subprocess.TimeoutExpired:
        child.kill()
        return Failure(f"the driver did not answer in {timeout_s:.0f} s")
    except ValueError:
        return Failure("the driver crashed its caller")
    return Failure(*answer) if answer else None


def _state(pid: int) -> int:
    state = ctypes.c_int()
    call("cuCheckpointProcessGetState", pid, ctypes.byref(state))
    return state.value


def _drive(direction: str, pids: Sequence[int]) -> Failure | None:
    """Every process takes each step before any takes the next."""
    steps, wanted = _STEPS[direction]
    try:
        call("cuInit", 0)  # Without persistence mode, Restore needs it.
        for state, step in steps:
            # Each call's arguments are 64 bytes, all zero but for Lock's timeout.
            arguments = struct.pack("I60x", _LOCK_TIMEOUT_MS if step == "Lock" else 0)
            for pid in pids:
                if _state(pid) == state:
                    call(f"cuCheckpointProcess{step}", pid, ctypes.create_string_buffer(arguments))
        if any(_state(pid) != wanted for pid in pids):
            return Failure("the driver has marked its process as failed")
    except CudaError as error:
        return Failure(str(error), error.status in _PASSING)
    except (OSError, AttributeError) as error:
        return Failure(str(error))
    return None


if __name__ == "__main__":
    signal.alarm(int(sys.argv[2]))  # In case its parent has died.
    print(json.dumps(_drive(sys.argv[1], list(map(int, sys.argv[3:])))))

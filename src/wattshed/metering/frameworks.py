"""Waiting for the work that PyTorch, JAX or TensorFlow has queued on a device.

Only a framework that is loaded and has started is asked. Starting one would claim GPU memory, and
would fix settings that the program may still mean to change.
"""

import sys
from typing import Any


def wait_for_devices() -> None:
    for name, wait in (("torch", _torch), ("jax", _jax), ("tensorflow", _tensorflow)):
        if (module := sys.modules.get(name)) is not None:
            wait(module)


def _torch(torch: Any) -> None:
    if torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(device):  # To wait on an unused one would open it.
                torch.cuda.synchronize(device)


def _jax(jax: Any) -> None:
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    if started is None or started():
        for array in jax.live_arrays():
            if not array.is_deleted():
                array.block_until_ready()
        jax.effects_barrier()


def _tensorflow(tensorflow: Any) -> None:
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    if getattr(context, "_initialized", False) and tensorflow.executing_eagerly():
        tensorflow.test.experimental.sync_devices()

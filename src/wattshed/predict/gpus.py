"""Which GPUs to predict for."""

import json
import subprocess
from collections.abc import Iterable
from contextlib import closing

from msgspec.structs import replace

from wattshed.hardware.probe import Probe
from wattshed.host.programs import python_command
from wattshed.model.errors import BadInputError
from wattshed.model.machines.gpu_specs import GPUS, GpuSpec, find_gpu, nearest_gpu_names
from wattshed.model.text import quoted


def gpus_of(names: str | Iterable[str | GpuSpec] | None) -> tuple[list[GpuSpec], list[str]]:
    """Those that are named, or else this machine's, and what to warn of."""
    if names is None:
        return _local_gpus()
    given = [names] if isinstance(names, str) else list(names)
    specs = [each for each in given if isinstance(each, GpuSpec)]
    return specs or named_gpus(",".join(map(str, given))), []


def named_gpus(names: str) -> list[GpuSpec]:
    """Commas part the names. "all" is every GPU that is known."""
    gpus: list[GpuSpec] = []
    for name in filter(None, map(str.strip, names.split(","))):
        if name.lower() == "all":
            gpus += GPUS
        elif gpu := find_gpu(name):
            gpus.append(gpu)
        else:
            nearest = ", ".join(f'"{near}"' for near in nearest_gpu_names(name))
            raise BadInputError(
                f'{quoted(name)} is not a known GPU. The nearest are {nearest}; "all" gives all.'
            )
    if not gpus:
        raise BadInputError('no GPU is named. Try "RTX 4090,A100" or "all".')
    return list(dict.fromkeys(gpus))


def _local_gpus() -> tuple[list[GpuSpec], list[str]]:
    """The known types of GPU in this machine, or else all that are known, and what to warn of."""
    # In a program of its own, because the probe forks, which is not safe once torch has threads.
    listing = subprocess.run(python_command("wattshed.predict.gpus"), capture_output=True)
    if listing.returncode:
        return list(GPUS), ["this machine's GPUs could not be read. See: wattshed doctor"]
    known: dict[str, GpuSpec] = {}
    warnings = []
    for name, memory_bytes in json.loads(listing.stdout).items():
        if gpu := find_gpu(name):
            known[gpu.name] = replace(gpu, memory_bytes=memory_bytes or gpu.memory_bytes)
        else:
            warnings.append(f"this machine's {quoted(name)} is not a GPU that predict knows.")
    return list(known.values() or GPUS), warnings


if __name__ == "__main__":
    with closing(Probe()) as probe:
        cards = [card for board in probe.survey().boards for card in board.gpus or ()]
    print(json.dumps({card.name: card.memory_bytes for card in cards}))

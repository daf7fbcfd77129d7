"""Which GPUs a process may use, and which ones a person means."""

from collections.abc import Mapping, Sequence

from wattshed.model.errors import BadInputError
from wattshed.model.measurements.readings import GpuReading
from wattshed.model.text import quoted

CUDA_VISIBLE, CUDA_ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
_ROCR_VISIBLE = "ROCR_VISIBLE_DEVICES"
VISIBILITY = CUDA_VISIBLE, "HIP_VISIBLE_DEVICES", _ROCR_VISIBLE


def visible_gpus(
    gpus: Sequence[GpuReading], environment: Mapping[str, str], every_slice: bool = False
) -> list[GpuReading]:
    """CUDA shows one slice of a board that is named. With `every_slice`, any may be that one."""
    nvidia, amd = (
        sorted((gpu for gpu in gpus if gpu.vendor == vendor), key=_place)
        for vendor in ("nvidia", "amd")
    )
    # ROCm's runtime filters first, and HIP then numbers what is left.
    amd = _filtered(amd, environment.get(_ROCR_VISIBLE))
    amd = _filtered(amd, environment.get("HIP_VISIBLE_DEVICES", environment.get(CUDA_VISIBLE)))
    return _filtered(nvidia, environment.get(CUDA_VISIBLE), every_slice) + amd


def hidden_gpus(gpus: Sequence[GpuReading], environment: Mapping[str, str]) -> set[str]:
    shown = visible_gpus(gpus, environment, every_slice=True)
    return {gpu.id for gpu in gpus} - {gpu.id for gpu in shown}


def outside_allocation(
    gpus: Sequence[GpuReading], environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables that choose GPUs, for a process that sees `gpus`.

    Slurm may hide the cards of other jobs and number the rest from 0. Its own list has the host's
    numbers, which fit `gpus` unless we are inside too.
    """
    given = {name: environment[name] for name in VISIBILITY if name in environment}
    is_amd = any(gpu.vendor == "amd" for gpu in gpus)
    name = _ROCR_VISIBLE if is_amd and _ROCR_VISIBLE in given else CUDA_VISIBLE
    listed = environment.get("SLURM_STEP_GPUS") or environment.get("SLURM_JOB_GPUS", "")
    allocated, words = listed.split(","), given.get(name, "").split(",")
    by_inner = {str(number): each for number, each in enumerate(allocated)}
    is_outside = {str(gpu.index) for gpu in gpus}.issuperset(allocated)
    if is_outside and by_inner.keys() >= set(words) and not set(allocated).issuperset(words):
        given[name] = ",".join(map(by_inner.__getitem__, words))
    return given


def order_in_doubt(gpus: Sequence[GpuReading], environment: Mapping[str, str]) -> bool:
    """By default CUDA numbers the fastest card first, and NVML cannot say which that is."""
    mixed = len({gpu.name for gpu in gpus if gpu.vendor == "nvidia"}) > 1
    numbered = any(
        word.strip().isdecimal() for word in environment.get(CUDA_VISIBLE, "").split(",")
    )
    return mixed and numbered and environment.get(CUDA_ORDER) != "PCI_BUS_ID"


def environment_for(gpus: Sequence[GpuReading]) -> dict[str, str]:
    """The variables that show a child just these GPUs."""
    by_number = all(gpu.ordinal is not None for gpu in gpus)
    listed = ",".join(str(gpu.ordinal) if by_number else gpu.id for gpu in gpus)
    if gpus and gpus[0].vendor == "amd":
        renumbered = ",".join(map(str, range(len(gpus))))
        return {_ROCR_VISIBLE: listed, "HIP_VISIBLE_DEVICES": renumbered}
    return {CUDA_ORDER: "PCI_BUS_ID", CUDA_VISIBLE: listed}


def named_gpus(gpus: Sequence[GpuReading], names: Sequence[str]) -> list[GpuReading]:
    """By index as the vendor's own tool shows it, or by id or the start of one.

    An index may be written as the queue shows it, "gpu0". "cpu" names no GPU.
    """
    found: dict[str, GpuReading] = {}
    for name in (name for name in names if name.lower() != "cpu"):
        index = name.lower().removeprefix("gpu")
        matches = [gpu for gpu in gpus if str(gpu.index) == index] or _starting_with(gpus, name)
        if not matches:
            known = "".join(f"{gpu.index} ({gpu.name}), " for gpu in gpus)
            raise BadInputError(f"there is no device {quoted(name)}. The choices are: {known}cpu.")
        found |= {gpu.id: gpu for gpu in matches}
    return list(found.values())


def _place(gpu: GpuReading) -> int:
    return gpu.index if gpu.ordinal is None else gpu.ordinal


def _filtered(
    gpus: list[GpuReading], listed: str | None, every_slice: bool = False
) -> list[GpuReading]:
    """As the drivers read it: the list ends at the first entry that names nothing."""
    if listed is None:
        return gpus
    found: dict[str, GpuReading] = {}
    for word in map(str.strip, listed.split(",")):
        matches = _numbered(gpus, int(word[:9])) if word.isdecimal() else _starting_with(gpus, word)
        if not matches:
            break
        found |= {gpu.id: gpu for gpu in (matches if every_slice else matches[:1])}
    return list(found.values())


def _numbered(gpus: list[GpuReading], number: int) -> list[GpuReading]:
    """Where CUDA's own number for a card is unknown, as for a sliced one, its index stands in."""
    if gpus and gpus[0].vendor == "amd":
        return gpus[number:][:1]
    known = [gpu for gpu in gpus if gpu.ordinal == number]
    return known or [gpu for gpu in gpus if gpu.ordinal is None and gpu.index == number]


def _starting_with(gpus: Sequence[GpuReading], start: str) -> list[GpuReading]:
    """The GPU or the board that this begins the id of. Nothing if it could be several."""
    if not start or start.isdecimal():
        return []
    matches = [gpu for gpu in gpus if gpu.id.startswith(start)]
    if len(matches) == 1:
        return matches
    matches = [gpu for gpu in gpus if gpu.board_id.startswith(start)]
    return matches if len({gpu.board_id for gpu in matches}) == 1 else []

"""Putting a trace on a cluster, and saying what had to be assumed.

`--cluster 4xA100,8xV100` replaces a trace's devices, and `--cluster +2xH100` adds some.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count
from math import log
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from wattshed.config.formats.sheet import check_count
from wattshed.model.errors import BadInputError, located
from wattshed.model.machines.gpu_specs import GpuSpec, find_gpu, nearest_gpu_names
from wattshed.model.machines.type_names import short_type, type_matches
from wattshed.model.profile import MAX_TYPES, Point
from wattshed.model.text import printable, quoted
from wattshed.model.workload import WorkloadDevice
from wattshed.simulation.workloads.trace import MAX_DEVICES, Curves, Trace


class ClusterOption(Struct, frozen=True):
    # For each node: how many GPUs, and their type as it was typed.
    nodes: tuple[tuple[int, str], ...] = ()
    keeps_devices: bool = True

    @property
    def types(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.nodes))


def parse_cluster(text: str | None) -> ClusterOption:
    if text is None:
        return ClusterOption()
    nodes = []
    for entry in (each.strip().removeprefix("+") for each in text.split(",")):
        match = re.fullmatch(r"\s*(?:(\d{1,9}) ?[xX*\u00d7] ?)?(\w[\w .+/()-]{0,99})", entry)
        if not match or re.fullmatch(r"\d{1,3}[xX]?", match[2]):
            raise BadInputError(
                f'--cluster: {quoted(entry)} is not a count and a type. Try "4xA100,8xV100".'
            )
        nodes.append((int(match[1] or 1), match[2]))
    with located("--cluster"):
        check_count(sum(size for size, _ in nodes), "GPUs", MAX_DEVICES)
        check_count(len({name for _, name in nodes}), "GPU types", MAX_TYPES)
    return ClusterOption(tuple(nodes), keeps_devices=text.strip().startswith("+"))


def matching_type(wanted: str, types: Iterable[str]) -> str | None:
    """Which of `types` a person means: "a100" is "NVIDIA A100-PCIE-40GB", if that is the A100."""
    names, spec = list(types), find_gpu(wanted)
    for found in (
        [name for name in names if name == wanted],
        [name for name in names if name.casefold() == wanted.casefold()],
        [name for name in names if spec and find_gpu(name) == spec],
        [name for name in names if type_matches(wanted, name) and _same_product(wanted, name)],
    ):
        if found:
            return found[0]
    return None


def unknown_type(name: str) -> str:
    nearest = ", ".join(nearest_gpu_names(name))
    return f"{quoted(name)} is not a known GPU type. The nearest are {nearest}."


def _same_product(first: str, second: str) -> bool:
    """False for an RTX 4080 and an RTX 4080 SUPER, though the one's name is in the other's."""
    one, other = find_gpu(first), find_gpu(second)
    return not (one and other) or one.product == other.product


def apply_cluster(trace: Trace, option: ClusterOption) -> None:
    """Give the trace the devices of `--cluster`, and speeds for each type that is new to it."""
    had = trace.devices
    trace.devices = list(had) if option.keeps_devices else []
    nodes = [(size, name) for size, name in option.nodes if size]
    templates: dict[str, WorkloadDevice] = {}
    for wanted in dict.fromkeys(name for _, name in nodes):
        type_name = matching_type(wanted, trace.types) or _add_type(trace, wanted)
        templates[wanted] = _template(trace, type_name, had, templates.values())
    _add_nodes(trace, ((size, templates[name]) for size, name in nodes))
    if had and trace.devices and had[0].type != trace.devices[0].type:
        _restate_guesses(trace, had[0].type, trace.devices[0].type)


def assume_cluster(trace: Trace, sizes: dict[str, int], reason: str) -> None:
    """Give a trace that has no devices one node of each type."""
    check_count(sum(sizes.values()), "devices", MAX_DEVICES)
    _add_nodes(trace, ((size, WorkloadDevice("", "", name)) for name, size in sizes.items()))
    spelled = ",".join(f"{size}x{printable(name)}" for name, size in sizes.items())
    trace.assumptions.append(
        f"The devices are assumed to be {spelled}: {reason}. Give your own with --cluster."
    )


def scale_to(trace: Trace, type_name: str, spec: GpuSpec) -> None:
    """Give a curve on this type to each profile that lacks one, where it can be scaled."""
    scale = cache(_scaled)
    sources: Counter[tuple[str, GpuSpec]] = Counter()
    metered = False
    for curves in trace.profiles.values():
        if type_name not in curves and (source := _nearest_source(curves, spec)):
            curves[type_name] = scale(curves[source[0]], source[1], spec)
            sources[source] += 1
            metered = metered or curves[type_name][0].power_w is not None
    if sources:
        ratios = " or ".join(
            f"{spec.speed / its_spec.speed:.2f} times that of {printable(name)}"
            for (name, its_spec), _ in sources.most_common()
        )
        trace.assumptions.append(
            f"Where there is no time for {printable(type_name)}, its speed is estimated from the "
            f"makers' specifications, as {ratios}."
            + (f" Watts are scaled by the rated power, {spec.tdp_w:g} W." if metered else "")
        )


def _nearest_source(curves: Curves, target: GpuSpec) -> tuple[str, GpuSpec] | None:
    """The type to scale from: the nearest in speed, as it leaves the least to guess."""
    known = [(name, spec) for name in curves if (spec := find_gpu(name))]
    return min(known, key=lambda each: abs(log(target.speed / each[1].speed)), default=None)


def _scaled(points: tuple[Point, ...], source: GpuSpec, target: GpuSpec) -> tuple[Point, ...]:
    """Rough figures from the makers' specifications, for a type on which a job never ran."""
    faster, more_power = target.speed / source.speed, target.tdp_w / source.tdp_w
    return tuple(
        Point(
            point.speed * faster,
            None if point.limit_w is None else point.limit_w * target.tdp_w / source.tdp_w,
            None if point.power_w is None else point.power_w * more_power,
        )
        for point in points
    )


def _add_nodes(trace: Trace, nodes: Iterable[tuple[int, WorkloadDevice]]) -> None:
    """Each is a number of devices, and one to copy."""
    taken = {name for each in trace.devices for name in (each.node, each.name.rpartition("/")[0])}
    numbers: dict[str, Iterator[int]] = {}
    for size, template in nodes:
        stem = short_type(template.type).replace(" ", "-")
        names = (stem + f"-{n}" * (n > 1) for n in numbers.setdefault(stem, count(1)))
        taken.add(node := next(name for name in names if name not in taken))
        trace.devices += [replace(template, name=f"{node}/{n}", node=node) for n in range(size)]


def _add_type(trace: Trace, type_name: str) -> str:
    spec = find_gpu(type_name)
    types = ", ".join(map(quoted, trace.types))
    if spec is None:
        raise BadInputError(f"--cluster: {unknown_type(type_name)} The times are for {types}.")
    if not trace.recorded:  # `recorded.fill_in` scales those to all types at once.
        if not any(map(find_gpu, trace.types)):
            raise BadInputError(
                f"--cluster: there are no times for {quoted(type_name)}, and none can be scaled "
                f"from {types}, whose specifications are unknown."
            )
        scale_to(trace, type_name, spec)
    trace.types.append(type_name)
    if trace.pairs:
        trace.pairs[type_name] = {}
        trace.assumptions.append(f"No two jobs share a device of type {printable(type_name)}.")
    return type_name


def _template(
    trace: Trace, type_name: str, had: list[WorkloadDevice], added: Iterable[WorkloadDevice]
) -> WorkloadDevice:
    """A device to copy: one that the trace has, or else one made from the specifications."""
    for device in (*had, *added):
        if device.type == type_name:
            return device
    spec = find_gpu(type_name)
    known_w = [device.idle_w for device in had if device.idle_w is not None]
    idle_w = median(known_w) if known_w else None
    if idle_w is not None:
        trace.assumptions.append(
            f"{printable(type_name)} is assumed to idle at {idle_w:.3g} W, the median of the "
            "workload's own devices."
        )
    return WorkloadDevice("", "", type_name, idle_w, spec.memory_bytes if spec else None)


def _restate_guesses(trace: Trace, old: str, new: str) -> None:
    """`expect_s` is a time on the first device's type, which is now another."""
    for index, job in enumerate(trace.jobs):
        curves = trace.profiles[job.profile]
        if job.expect_s and old in curves and new in curves:
            expect_s = job.expect_s * curves[old][0].speed / curves[new][0].speed
            trace.jobs[index] = replace(job, expect_s=expect_s)

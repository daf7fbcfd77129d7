"""Refusing what no device here could ever run, before it is stored."""

from collections.abc import Iterable, Sequence

from wattshed.model.errors import BadInputError, suggestion
from wattshed.model.jobs.spec import JobSpec, Needs
from wattshed.model.machines.cluster import Cluster, Refusal, refusal
from wattshed.model.machines.device import Device, Node
from wattshed.model.machines.type_names import short_type
from wattshed.model.text import counted, quoted
from wattshed.model.units import format_size

# A card sold as 24 GB reports a little less, and with ECC on about 6% less.
_NOMINAL_MEMORY_SHARE = 0.93


def resolve_needs(spec: JobSpec, cluster: Cluster) -> Needs:
    """The job's request in the cluster's terms. `cluster` includes devices that are out of use."""
    if spec.node is not None and spec.node not in cluster.nodes:
        hint = suggestion(spec.node, cluster.nodes) or f" The nodes: {', '.join(cluster.nodes)}."
        raise BadInputError(f"there is no node {quoted(spec.node)}.{hint}")
    nodes = [node for node in cluster.nodes.values() if spec.node in (None, node.name)]
    gpus = [device for node in nodes for device in node.devices if device.is_gpu]
    blind = not gpus and any(node.driver_fault for node in nodes)
    describes_gpus = bool(spec.gpu_types or spec.gpu_mem_bytes or spec.devices)
    count = int(bool(gpus) or blind or describes_gpus) if spec.gpus is None else spec.gpus
    if describes_gpus and not count:
        raise BadInputError("a GPU's type, memory or index was given for a job with no GPUs.")
    if count and not gpus and not blind:
        raise BadInputError("there is no GPU here. Ask for none, and the job runs on a CPU slot.")
    needs = Needs(
        gpus=count,
        cpus=spec.cpus or (0 if count else 1),
        mem_bytes=spec.mem_bytes or 0,
        gpu_types=spec.gpu_types,
        gpu_mem_bytes=_real_memory(spec.gpu_mem_bytes or 0, gpus),
        devices=tuple(each.id for word in spec.devices for each in find_devices(word, gpus)),
        same_type=spec.same_type,
        node=spec.node,
        nodes=spec.nodes,
        hidden_gpus=spec.hidden_gpus,
    )
    if spec.nodes > len(nodes):
        there = "--node names one" if spec.node else f"the cluster has {len(nodes)}"
        raise BadInputError(f"{spec.nodes} nodes were asked for, and {there}.")
    _check_host(needs, nodes)
    if not cluster.sites_for(needs) and not (blind and count):
        raise BadInputError(f"{_misfit(needs, gpus)} {_inventory(gpus)}")
    return needs


def find_devices(word: str, devices: Sequence[Device]) -> list[Device]:
    """The devices named by an index, "gpu1", "alder/gpu1", an id or the start of a UUID."""
    named = [
        d
        for d in devices
        if word in (d.id, d.label, d.full_label) or (d.is_gpu and word == str(d.index))
    ]
    if not named and len(word) > len("GPU-"):
        named = [device for device in devices if device.is_gpu and device.id.startswith(word)]
        if len(named) > 1:
            raise BadInputError(f"{quoted(word)} is the start of several devices' ids.")
    if not named:
        raise BadInputError(f"there is no device {quoted(word)}. See: wattshed devices")
    return named


def _real_memory(wanted: int, gpus: Iterable[Device]) -> int:
    """Let a size in whole gigabytes name the cards that are sold as that size."""
    sold_as = [
        size
        for size in (gpu.memory_bytes or 0 for gpu in gpus)
        if wanted * _NOMINAL_MEMORY_SHARE <= size < wanted and wanted % (4 << 30) == 0
    ]
    return min(sold_as, default=wanted)


def _check_host(needs: Needs, nodes: Sequence[Node]) -> None:
    if all(node.cpus is not None and needs.cpus > node.cpus for node in nodes):
        most = max(node.cpus or 0 for node in nodes)
        raise BadInputError(
            f"{needs.cpus} CPUs were asked for, and the most on one machine is {most} (cpu_slots)."
        )
    if all(node.memory_bytes is not None and needs.mem_bytes > node.memory_bytes for node in nodes):
        most = max(node.memory_bytes or 0 for node in nodes)
        raise BadInputError(
            f"{format_size(needs.mem_bytes)} of memory was asked for, "
            f"and the most on one machine is {format_size(most)}."
        )


def _misfit(needs: Needs, gpus: Sequence[Device]) -> str:
    refusals = {refusal(gpu, needs) for gpu in gpus}
    if Refusal.HIDDEN in refusals:
        left_out = ", ".join(gpu.label for gpu in gpus if refusal(gpu, needs) == Refusal.HIDDEN)
        return (
            f"CUDA_VISIBLE_DEVICES, as set at submission, leaves out {left_out}, and the job does "
            "not fit without. If that is not meant, unset it and submit again."
        )
    if refusals == {Refusal.TYPE}:
        return f"there is no GPU of the type {quoted(','.join(needs.gpu_types))}."
    if Refusal.MEMORY in refusals and refusals.isdisjoint((None, Refusal.TOO_FEW)):
        return f"no GPU that the job may use has {format_size(needs.gpu_mem_bytes)} of memory."
    alike = " of one type" if needs.same_type else ""
    which = "no machine has" if needs.nodes == 1 else f"fewer than {needs.nodes} machines have"
    wanted = counted(needs.device_count, "GPU" if needs.gpus else "CPU slot")
    return f"{which} {wanted}{alike} that the job may use."


def _inventory(gpus: Sequence[Device]) -> str:
    sorts = [f"{short_type(gpu.type)} ({format_size(gpu.memory_bytes)})" for gpu in gpus]
    listed = ", ".join(f"{sorts.count(sort)} x {sort}" for sort in dict.fromkeys(sorts))
    return f"The GPUs here: {listed}."

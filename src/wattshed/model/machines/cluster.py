"""The devices of all nodes, and the places among them where a job could run."""

from collections.abc import Callable, Collection, Iterable, Iterator
from enum import StrEnum
from itertools import chain, groupby

from msgspec import Struct
from msgspec.structs import replace

from wattshed.model.jobs.attempt import Share
from wattshed.model.jobs.spec import Needs
from wattshed.model.machines.device import Device, Node
from wattshed.model.machines.gpu_specs import find_gpu
from wattshed.model.machines.type_names import type_matches
from wattshed.model.units import format_size


class Site(Struct, frozen=True, eq=False):
    """Devices on one node, any of which would serve a job. A pool is a site of equal devices."""

    node: str
    devices: tuple[str, ...]
    # One device of each sort that the site holds.
    sorts: tuple[Device, ...]
    # Sites of one kind differ only in where they are.
    kind: str


class Refusal(StrEnum):
    """Why a device is of no use to a job."""

    NODE = "the job asked for {node}"
    KIND = "the job needs {kind}"
    TYPE = "the job asked for {types}"
    DEVICES = "the job asked for other devices"
    FAILED = "the job has just failed there"
    RESERVED = "a reservation keeps the job off it"
    HIDDEN = "CUDA_VISIBLE_DEVICES left it out when the job was submitted"
    MEMORY = "the job needs {memory} of GPU memory"
    HOST = "its machine has too few CPUs or too little memory"
    TOO_FEW = "the job needs {count} together"

    def about(self, needs: Needs) -> str:
        return self.format(
            node=needs.node,
            kind="a GPU" if needs.gpus else "a CPU slot",
            types=" or ".join(needs.gpu_types),
            memory=format_size(needs.gpu_mem_bytes),
            count=needs.device_count,
        )


class Cluster:
    """An unchanging view of some nodes, which remembers the answers that it has worked out."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.devices = {each.id: each for node in self.nodes.values() for each in node.devices}
        ordered = sorted(self.devices.values(), key=_sort_of)
        pools = (_site(list(members)) for _, members in groupby(ordered, key=_sort_of))
        self.pools = sorted(pools, key=lambda pool: -_rated_speed(pool.sorts[0]))
        self.pool_of = {device: pool for pool in self.pools for device in pool.devices}
        self._types: dict[Needs, dict[str, Device]] = {}
        self._sites: dict[Needs, tuple[Site, ...]] = {}

    def only(self, keep: Callable[[Device], bool]) -> "Cluster":
        if all(map(keep, self.devices.values())):
            return self
        nodes = self.nodes.values()
        return Cluster(replace(node, devices=tuple(filter(keep, node.devices))) for node in nodes)

    def find(self, ids: Iterable[str]) -> list[Device]:
        """Those that are still here."""
        return [self.devices[id] for id in ids if id in self.devices]

    def sites_for(self, needs: Needs) -> tuple[Site, ...]:
        """Where the job fits once others have left: pools, the fastest first, then mixed sites."""
        if needs not in self._sites:
            sites = tuple(self._find_sites(needs))
            spanning = needs.nodes > 1
            self._sites[needs] = tuple(chain(*span_groups(sites, needs))) if spanning else sites
        return self._sites[needs]

    def refusals(self, needs: Needs) -> Iterator[tuple[tuple[str, ...], Refusal]]:
        """The devices of each pool that are of the job's kind and of no use to it, and why."""
        usable = {device for site in self.sites_for(needs) for device in site.devices}
        for pool in self.pools:
            others = Refusal.TOO_FEW if has_room(self.nodes[pool.node], needs) else Refusal.HOST
            left_out: dict[Refusal, list[str]] = {}
            for device in self.find(pool.devices):
                if device.id not in usable and device.is_gpu == (needs.gpus > 0):
                    left_out.setdefault(refusal(device, needs) or others, []).append(device.id)
            yield from ((tuple(ids), why) for why, ids in left_out.items())

    def shares_of(self, devices: Iterable[str]) -> tuple[Share, ...]:
        """The devices by node, in the order in which each node first comes."""
        by_node: dict[str, list[str]] = {}
        for id in devices:
            by_node.setdefault(self.devices[id].node, []).append(id)
        return tuple(Share(node, tuple(ids)) for node, ids in by_node.items())

    def types_for(self, needs: Needs) -> dict[str, Device]:
        """The first device of each type that the job could run on, in the nodes' own order."""
        if needs not in self._types:
            open_to_it = {device for site in self.sites_for(needs) for device in site.devices}
            self._types[needs] = types = dict[str, Device]()
            for device in self.devices.values():
                if device.id in open_to_it:
                    types.setdefault(device.type, device)
        return self._types[needs]

    def _find_sites(self, needs: Needs) -> Iterable[Site]:
        by_node: dict[str, list[Site]] = {}
        for pool in self.pools:
            members = [d for id in pool.devices if not refusal(d := self.devices[id], needs)]
            if members and has_room(self.nodes[pool.node], needs):
                site = pool if len(members) == len(pool.devices) else _site(members)
                by_node.setdefault(pool.node, []).append(site)
                if len(members) >= needs.device_count:
                    yield site
        if needs.gpus > 1:
            for sites in by_node.values():
                yield from self._mixed_sites(sites, needs)

    def _mixed_sites(self, sites: list[Site], needs: Needs) -> Iterable[Site]:
        for parts in _mixable(sites, needs):
            members = [self.devices[id] for part in parts for id in part.devices]
            if len(parts) > 1 and len(members) >= needs.gpus:
                yield _site(members)


def refusal(device: Device, needs: Needs) -> Refusal | None:
    """The first reason that lies in the device itself. `Cluster.refusals` adds its machine's."""
    if needs.node not in (None, device.node):
        return Refusal.NODE
    if device.is_gpu != (needs.gpus > 0):
        return Refusal.KIND
    if needs.gpu_types and not any(type_matches(name, device.type) for name in needs.gpu_types):
        return Refusal.TYPE
    if needs.devices and device.id not in needs.devices:
        return Refusal.DEVICES
    if device.id in needs.avoided:
        return Refusal.FAILED
    if device.id in needs.barred:
        return Refusal.RESERVED
    if device.id in needs.hidden_gpus:
        return Refusal.HIDDEN
    if device.memory_bytes is not None and device.memory_bytes < needs.gpu_mem_bytes:
        return Refusal.MEMORY
    # CUDA shows a process only one MIG slice.
    return Refusal.TOO_FEW if needs.gpus > 1 and device.is_slice else None


def has_room(node: Node, needs: Needs, beside: Collection[Needs] = ()) -> bool:
    """Whether the host has the CPUs and memory for a job, with those that it would run beside."""
    cpus = needs.cpus and needs.cpus + sum(each.cpus for each in beside)
    memory_bytes = needs.mem_bytes and needs.mem_bytes + sum(each.mem_bytes for each in beside)
    return (node.cpus is None or cpus <= node.cpus) and (
        node.memory_bytes is None or memory_bytes <= node.memory_bytes
    )


def span_groups(sites: Iterable[Site], needs: Needs) -> list[list[Site]]:
    """The sites that could serve one job together, for each such set that has enough nodes."""
    groups = _mixable(sites, needs)
    return [each for each in groups if len({site.node for site in each}) >= needs.nodes]


def _mixable(sites: Iterable[Site], needs: Needs) -> Iterable[list[Site]]:
    """No framework drives two makers' cards in one job."""
    groups: dict[str, list[Site]] = {}
    for site in sites:
        sort = site.sorts[0]
        groups.setdefault(sort.type if needs.same_type else sort.vendor, []).append(site)
    return groups.values()


def _sort_of(device: Device) -> tuple[str, str, int, object]:
    return device.node, device.type, device.memory_bytes or 0, device.model


def _site(members: list[Device]) -> Site:
    sorts = {_sort_of(device): device for device in reversed(members)}
    ids = tuple(device.id for device in members)
    kind = repr(sorted(sort[1:] for sort in sorts))
    return Site(members[0].node, ids, tuple(sorts.values()), kind)


def _rated_speed(device: Device) -> float:
    spec = None if device.is_slice else find_gpu(device.type)
    return spec.speed if spec else 0.0

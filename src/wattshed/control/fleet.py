"""The nodes, and which of their devices may take a job."""

from collections.abc import Container
from functools import cached_property

from msgspec.structs import replace

from wattshed.model.cluster import Cluster
from wattshed.model.device import Device, Node
from wattshed.model.job import AttemptKey

UNREACHABLE, DRAINED = "unreachable", "drained"


class Fleet:
    """Call `changed` after changing any of its fields. The views are made when next wanted."""

    def __init__(self, held: Container[str]) -> None:
        self.nodes: dict[str, Node] = {}
        self.drained: frozenset[str] = frozenset()
        self.lost: set[str] = set()
        # By node: attempts that the queue has written off, and that may still be on its devices.
        self.stale: dict[str, set[AttemptKey]] = {}
        # Nodes that have refused a job for their power budget, since a job last ended there.
        self.out_of_watts: set[str] = set()
        self._held = held

    def changed(self) -> None:
        for view in ("cluster", "usable", "plannable"):
            vars(self).pop(view, None)

    @cached_property
    def cluster(self) -> Cluster:
        return Cluster(self.nodes.values())

    @cached_property
    def usable(self) -> Cluster:
        """The devices that may take a job, now or once their job ends."""
        if not any(map(self.obstacle, self.cluster.devices.values())):
            return self.cluster
        return Cluster(
            replace(node, devices=tuple(d for d in node.devices if not self.obstacle(d)))
            for node in self.nodes.values()
        )

    @cached_property
    def plannable(self) -> Cluster:
        """Less the free GPUs for which there are no watts, so that jobs look to other nodes."""
        if not self.out_of_watts:
            return self.usable
        return Cluster(
            replace(node, devices=tuple(filter(self._has_watts, node.devices)))
            for node in self.usable.nodes.values()
        )

    def obstacle(self, device: Device) -> str | None:
        """Why no job may start on the device, apart from a job of ours being on it."""
        if device.node in self.lost:
            return UNREACHABLE
        if self.stale.get(device.node):
            return "a stale attempt on its node is being stopped"
        drained = not self.drained.isdisjoint((device.id, device.node))
        return device.obstacle or (DRAINED if drained else None)

    def _has_watts(self, device: Device) -> bool:
        return device.node not in self.out_of_watts or not device.is_gpu or device.id in self._held

"""Dividing a job's CPUs, GPUs and memory among the steps that run in it at once.

Each CPU, GPU and share of memory is a byte of one file on the first node. A step locks its bytes,
and so frees them as it ends.
"""

import fcntl
import os
import time
from itertools import islice
from typing import NamedTuple

from wattshed.slurm.inside import own_folder

MEMORY_SHARES = 720
_RETRY_S = 0.2
_TURN = 0  # The byte that a step holds while it takes the others.


class Request(NamedTuple):
    """On one node."""

    cpus: int
    gpus: int
    memory_shares: int


class Slots:
    def __init__(self, each: Request) -> None:
        self._each = each
        self._file = os.open(os.path.join(own_folder(), "slots"), os.O_RDWR | os.O_CREAT, 0o600)

    def take(self, requests: list[Request], nodes: list[int], waits: bool) -> dict[int, list[int]]:
        """For each request a node, with the places of its GPUs among the job's there.

        Unless it `waits`, a step that finds too little free shares with those before it.
        """
        while True:
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _TURN)
            taken, left = {}, iter(nodes)
            for request in requests:
                for node in left:
                    if (gpus := self._take_on(node, request)) is not None:
                        taken[node] = gpus
                        break
            if len(taken) == len(requests):
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _TURN)
                return taken
            fcntl.lockf(self._file, fcntl.LOCK_UN)
            if not waits:
                return {node: [*range(w.gpus)] for node, w in zip(nodes, requests, strict=False)}
            time.sleep(_RETRY_S)

    def _take_on(self, node: int, request: Request) -> list[int] | None:
        first = 1 + node * sum(self._each)
        cpus = self._lock(first, self._each.cpus, request.cpus)
        gpus = self._lock(first + self._each.cpus, self._each.gpus, request.gpus)
        last = first + self._each.cpus + self._each.gpus
        shares = self._lock(last, self._each.memory_shares, request.memory_shares)
        if (len(cpus), len(gpus), len(shares)) == request:
            return gpus
        fcntl.lockf(self._file, fcntl.LOCK_UN, sum(self._each), first)
        return None

    def _lock(self, first: int, count: int, wanted: int) -> list[int]:
        def locks(place: int) -> bool:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + place)
            except (BlockingIOError, PermissionError):
                return False
            return True

        return list(islice(filter(locks, range(count)), wanted))


def next_step() -> int:
    """Each step adds a byte to a file, and its number is that byte's place."""
    with open(os.path.join(own_folder(), "steps"), "ab", buffering=0) as file:
        file.write(b".")
        return file.tell() - 1

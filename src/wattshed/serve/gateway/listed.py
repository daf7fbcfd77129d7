"""Replicas that are already running: the file's list of them, and their GPUs' meters."""

import asyncio
import os
import tempfile
from collections import Counter
from time import monotonic

from msgspec.structs import replace

from wattshed.hardware.visible import named_gpus
from wattshed.metering.link import MeterLink
from wattshed.metering.tally import GpuTally
from wattshed.model.errors import BadInputError, located
from wattshed.model.measurements.energy import known_sum
from wattshed.model.measurements.readings import GpuReading, Reading
from wattshed.serve.addresses import Address
from wattshed.serve.gateway.dispatch import Dispatcher
from wattshed.serve.gateway.endpoint import Endpoint
from wattshed.serve.gateway.service_file import Listed, Service, read_service
from wattshed.serve.http import sleep_unless

_PERIOD_S = 1.0
_FIRST_READING_S, _READING_S = 60.0, 5.0


class ListedReplicas:
    models = ()

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._log = dispatcher.log
        self._listed: dict[Address, tuple[Listed, Endpoint]] = {}
        self._gpu_ids: dict[Endpoint, list[str]] = {}  # also of those that are draining
        self._version = _version_of(dispatcher.service.path)
        self._meter: tuple[tempfile.TemporaryDirectory[str], MeterLink] | None = None
        self._reading: Reading | None = None

    async def prepare(self) -> None:
        await self._apply(self._dispatcher.service)

    async def run(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            await sleep_unless(stop, _PERIOD_S)
            await self._follow_file()
            for endpoint in [e for e in self._gpu_ids if e.draining and not e.exchanges]:
                if endpoint.address not in self._listed:
                    self._log(f"{endpoint.replica.name} has drained, and can be stopped.")
                self._dispatcher.remove(endpoint)
                del self._gpu_ids[endpoint]
            if any(self._gpu_ids.values()):
                await self._read_meter(_READING_S)

    async def close(self, hurry: asyncio.Event) -> None:
        if self._meter is not None:
            self._meter[1].close()
            self._meter[0].cleanup()

    async def _follow_file(self) -> None:
        running = self._dispatcher.service
        if (version := _version_of(running.path)) == self._version:
            return
        self._version = version
        try:
            service = read_service(running.path, running.listen)
            if replace(service, listed=running.listed) != running:
                self._log(
                    f"{running.path} has changed. Only [[replica]] changes without a restart."
                )
            if service.listed:
                await self._apply(service)
        except BadInputError as error:
            self._log(f"{error} The replicas stay as they were.")

    async def _apply(self, service: Service) -> None:
        if any(listed.devices for listed in service.listed) and self._reading is None:
            await self._read_meter(_FIRST_READING_S)
        gpus = {}
        for number, listed in enumerate(service.listed, start=1):
            with located(f"{service.path}: replica {number}: devices"):
                gpus[listed.address] = self._gpus_of(listed)
        for listed, endpoint in list(self._listed.values()):
            if listed not in service.listed:
                del self._listed[listed.address]
                endpoint.set_draining(True)
        users = Counter(gpu.id for own in gpus.values() for gpu in own)
        for listed in service.listed:
            if listed.address in self._listed:
                continue
            own = gpus[listed.address]
            # The watts of a GPU that replicas share say nothing about any one of them.
            alone = all(users[gpu.id] == 1 and not gpu.apportioned for gpu in own)
            sensed = bool(own) and all(gpu.energy_j is not None for gpu in own)
            types = tuple(sorted(gpu.name for gpu in own))
            endpoint = self._dispatcher.add(str(listed.address), listed, types, alone and sensed)
            endpoint.has_meter = sensed
            self._listed[listed.address] = listed, endpoint
            self._gpu_ids[endpoint] = [gpu.id for gpu in own]

    def _gpus_of(self, listed: Listed) -> list[GpuReading]:
        if not listed.devices:
            return []
        if self._reading is None or not self._reading.gpus:
            fault = self._reading and self._reading.driver_fault
            self._log(f"{listed.address} is not metered: {fault or 'this machine shows no GPU.'}")
            return []
        try:
            return named_gpus(self._reading.gpus, listed.devices)
        except BadInputError as error:
            raise BadInputError(str(error).replace(", cpu.", ".")) from None

    async def _read_meter(self, timeout_s: float) -> None:
        # A meter process, because a card that hangs or crashes must not stop the gateway.
        if self._meter is None:
            folder = tempfile.TemporaryDirectory(prefix="wattshed-", ignore_cleanup_errors=True)
            self._meter = folder, MeterLink(folder.name)
        reading = await asyncio.to_thread(self._meter[1].read, True, timeout_s)
        if reading is not None:
            last, self._reading = self._reading, reading
            if last is not None:
                self._account(last, reading)

    def _account(self, last: Reading, reading: Reading) -> None:
        seconds = reading.uptime_s - last.uptime_s
        tallies = {gpu_id: GpuTally() for ids in self._gpu_ids.values() for gpu_id in ids}
        for gpu in (*last.gpus, *reading.gpus):
            if gpu.id in tallies:
                tallies[gpu.id].add(gpu)
        used = {gpu_id: tally.result(seconds) for gpu_id, tally in tallies.items()}
        for energy_j, source in used.values():
            if energy_j is not None:
                self._dispatcher.totals.add_energy(energy_j, source)
        for endpoint, ids in self._gpu_ids.items():
            energy_j = known_sum(used[gpu_id][0] for gpu_id in ids)
            endpoint.power_w = None if energy_j is None else energy_j / seconds
            # A server that is down or loading is not idle.
            if endpoint.power_w is not None and endpoint.health == "ready":
                endpoint.replica.saw_power(monotonic(), endpoint.power_w)


def _version_of(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_ino, status.st_mtime_ns, status.st_size) if os.path.isfile(path) else None

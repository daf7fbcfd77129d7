"""Starts a gateway, runs its timers, and drains and stops it."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any

from wattshed.model.errors import located
from wattshed.serve.addresses import Address, is_loopback
from wattshed.serve.gateway.dispatch import Dispatcher, Log
from wattshed.serve.gateway.learned import LearnedFile
from wattshed.serve.gateway.listed import ListedReplicas
from wattshed.serve.gateway.managed import ManagedReplicas
from wattshed.serve.gateway.metrics import metrics_of
from wattshed.serve.gateway.routes import Routes
from wattshed.serve.gateway.service_file import Service
from wattshed.serve.gateway.totals import Totals
from wattshed.serve.http import Limits, Server, finish_unless, run, sleep_unless, stop_signal
from wattshed.serve.http.tls import server_context
from wattshed.serve.routing.router import TICK_S

_FIRST_CHECKS_S = 2.0
_SLOW_TICK_S = 0.25
_LOG_AGAIN_S = 3600.0
_SAVE_EVERY_S = 60.0


class Gateway:
    """Make it on a running loop. `log` is given what its operator should know."""

    def __init__(self, service: Service, log: Log, limits: Limits | None = None) -> None:
        self.service = service
        with located(service.path):
            certificate, key = service.tls_certificate, service.tls_key
            self._tls = server_context(certificate, key or certificate) if certificate else None
        self._file = LearnedFile(service.path)
        self.dispatcher = dispatcher = Dispatcher(service, log, self._file.learned)
        managed = service.managed
        self.replicas = (
            ManagedReplicas(dispatcher, managed) if managed else ListedReplicas(dispatcher)
        )
        routes = Routes(
            dispatcher, lambda: metrics_of(dispatcher, self.server.refused, self.replicas.models)
        )
        limits = (limits or Limits())._replace(max_body_bytes=service.max_body_bytes)
        self.server: Server = Server(
            routes.handle, limits, routes.screen if service.api_key else None
        )
        self._log = log

    async def serve(self, stop: asyncio.Event, on_listening: Callable[[str], None]) -> None:
        """Until `stop` is set. Setting it again cuts the draining short."""
        done = asyncio.Event()
        tasks: list[asyncio.Task[Any]] = []
        try:
            await self.replicas.prepare()
            await self._await_first_checks()
            port = await self.server.listen(*self.service.listen, self._tls)
            scheme = "https" if self._tls else "http"
            on_listening(f"{scheme}://{Address(self.service.listen.host, port)}")
            self._warn()
            chores = self.replicas.run(done), self._run_timers(done), self._keep_learned(done)
            tasks += map(asyncio.create_task, chores)
            await finish_unless(stop, asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))
            stop.clear()
            await finish_unless(stop, self._drain())
        finally:
            done.set()
            # Not cancelled, since a job that is being submitted must be known before it is stopped.
            await asyncio.gather(*tasks, return_exceptions=True)
            for endpoint in self.dispatcher.endpoints.values():
                endpoint.close()
            await self.replicas.close(stop)
        for task in tasks:
            task.result()

    async def _await_first_checks(self) -> None:
        deadline_s = monotonic() + _FIRST_CHECKS_S
        endpoints = self.dispatcher.endpoints.values()
        while any(each.health is None for each in endpoints) and monotonic() < deadline_s:
            await asyncio.sleep(0.01)

    async def _drain(self) -> None:
        if busy := sum(len(each.exchanges) for each in self.dispatcher.endpoints.values()):
            self._log(f"draining, with {busy:,} in flight. A second signal cuts them off.")
        grace_s = self.service.drain_timeout_s
        refusal = asyncio.get_running_loop().call_later(
            grace_s, self.dispatcher.fail_waiting, "The gateway is stopping."
        )
        try:
            await self.server.drain(grace_s + TICK_S)
        finally:
            refusal.cancel()

    async def _run_timers(self, done: asyncio.Event) -> None:
        dispatcher = self.dispatcher
        checked_at_s = 0.0
        while not done.is_set():
            now_s = monotonic()
            for group in dispatcher.groups.all:
                group.router.tick(now_s)
            if now_s >= checked_at_s + _SLOW_TICK_S:
                checked_at_s = now_s
                dispatcher.check_times(now_s)
                dispatcher.totals.mark(now_s)
                for group in dispatcher.groups.serving:
                    if advice := group.router.advice():
                        dispatcher.log_rarely(advice, _LOG_AGAIN_S)
            await asyncio.sleep(TICK_S)

    async def _keep_learned(self, done: asyncio.Event) -> None:
        path = self._file.path
        if self._file.fault:
            self._log(f"{path} is not used: {self._file.fault}. To learn anew, delete it.")
        while not done.is_set():
            await sleep_unless(done, _SAVE_EVERY_S)
            self.dispatcher.note_learned()
            try:
                await asyncio.to_thread(self._file.write, self._file.encode())
            except OSError as error:
                self.dispatcher.log_rarely(f"{path} is not saved: {error.strerror}.", _LOG_AGAIN_S)

    def _warn(self) -> None:
        service = self.service
        if not service.api_key and not is_loopback(service.listen.host):
            self._log("warning: other machines can reach this gateway, and it has no api_key.")
        if service.slo is None and service.policy == "least-loaded":
            self._log('requests are spread. To pack them, give an SLO, as in slo = "p99=50ms".')
        if service.policy != "pack":
            return
        if max((each.most for each in service.managed), default=len(service.listed)) == 1:
            self._log("packing saves nothing with one replica.")
        elif service.listed and not any(r.metered for r in self.dispatcher.endpoints):
            self._log(
                "no replica has devices of its own to meter, so they fill in the file's order."
            )


def serve_until_signalled(
    service: Service, log: Log, on_listening: Callable[[str], None]
) -> Totals:
    async def main() -> Totals:
        gateway = Gateway(service, log)
        await gateway.serve(stop_signal(), on_listening)
        return gateway.dispatcher.totals

    return run(main())

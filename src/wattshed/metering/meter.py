"""The meter process: samples the hardware, keeps the totals, and answers links.

A link starts it with its lock as standard input and its listening socket as standard output.
"""

import os
import selectors
import socket
import sys
import time
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from wattshed.hardware.probe import Probe
from wattshed.host.messages import send_message
from wattshed.host.programs import set_process_name
from wattshed.metering.link import FRESH
from wattshed.metering.sampler import Sampler, Totals
from wattshed.metering.spool import Spooler
from wattshed.metering.statefile import StateFile

_PERIOD_S = 1.0
_LINGER_S = 0.5


class State(Struct):
    totals: Totals = field(default_factory=Totals)
    spooler: Spooler = field(default_factory=Spooler)


class Meter:
    def __init__(self, folder: str, probe: Probe) -> None:
        self._folder = folder
        self._file = StateFile(folder)
        try:
            self._state = msgspec.json.decode(self._file.load() or b"{}", type=State)
        except msgspec.DecodeError:
            self._state = State()
        self._sampler = Sampler(probe.survey, self._state.totals)
        self._latest = b""
        self._full_due_s = 0.0
        self.due_s = 0.0

    def answer(self, fresh: bool) -> bytes:
        if fresh or time.monotonic() >= self._full_due_s:
            self._sample(full=True)
        return self._latest

    def tick(self) -> None:
        if (now_s := time.monotonic()) >= self.due_s:
            self._sample(full=now_s >= self._full_due_s)

    def _sample(self, full: bool) -> None:
        reading = self._sampler.sample(full)
        now_s = time.monotonic()
        if full:
            self._state.spooler.offer(self._folder, reading)
            # Saved before anyone sees it, so that no total falls after a restart.
            self._file.save(msgspec.json.encode(self._state))
            self._latest = msgspec.msgpack.encode(reading)
            self._full_due_s = now_s + _PERIOD_S
        self.due_s = min(now_s + self._sampler.period_s(_PERIOD_S), self._full_due_s)


def serve(listener: socket.socket, meter: Meter) -> None:
    """Answer links until there has been none for a moment."""
    listener.setblocking(False)
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    while True:
        alone = len(selector.get_map()) == 1
        ready = selector.select(_LINGER_S if alone else meter.due_s - time.monotonic())
        if alone and not ready:
            return
        requests = {}
        for key, _ in ready:
            if key.fileobj is listener:
                _accept(listener, selector)
            elif request := _receive(key.data):
                requests[key.data] = request
            else:
                selector.unregister(key.data)
                key.data.close()
        if requests:
            answer = meter.answer(fresh=FRESH in requests.values())
            for link in requests:
                with suppress(OSError):
                    send_message(link, answer)
        meter.tick()


def _accept(listener: socket.socket, selector: selectors.BaseSelector) -> None:
    with suppress(OSError):
        link, _ = listener.accept()
        link.settimeout(1.0)
        selector.register(link, selectors.EVENT_READ, link)


def _receive(link: socket.socket) -> bytes:
    try:
        return link.recv(1)
    except OSError:
        return b""


def main(folder: str) -> None:
    set_process_name("wattshed-meter")
    listener = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    probe = Probe()
    try:
        serve(listener, Meter(folder, probe))
    finally:
        listener.close()
        probe.close()


if __name__ == "__main__":
    main(sys.argv[1])

"""Joules from stand-in cards, through the real meter."""

import os
import time

import pytest

from tests.standin.waiting import eventually
from wattshed.model.errors import BadInputError


def test_metrics_give_the_cards_joules_and_those_of_a_request(nvml, serve, new_replica):
    nvml[0].draw_w, nvml[1].draw_w = 200, 25
    first, second = new_replica(), new_replica()
    started_s = time.monotonic()
    tables = f'[[replica]]\nurl = "{first.url}"\ndevices = ["{nvml[0].id}"]'
    gateway = serve([second], f'slo = "p99=1m"\n{tables}', each="devices = [1]")
    assert [gateway.post().status for _ in range(10)] == [200] * 10
    name = 'energy_joules_total{source="counter"}'
    found = eventually(lambda: (now := gateway.metrics()).get(name, 0) > 300 and now)
    assert found[name] <= 225 * (time.monotonic() - started_s)
    assert found['joules_per_request{source="counter"}'] == pytest.approx(found[name] / 10)

    def watts():
        now = gateway.metrics()
        return [
            now[f'replica_power_watts{{replica="127.0.0.1:{r.port}"}}'] for r in (first, second)
        ]

    eventually(lambda: watts() == pytest.approx([200, 25], rel=0.05))
    folder = gateway.gateway.replicas._meter[0].name
    gateway.signal()
    gateway.join()
    assert not os.path.exists(folder)


def test_a_device_that_does_not_exist_is_refused(nvml, serve, replica):
    with pytest.raises(BadInputError, match=r'replica 1: devices: there is no device "7"\.'):
        serve([replica], each="devices = [7]")


def test_with_no_meter_energy_is_absent_and_not_zero(serve, new_replica):
    gateway = serve([new_replica(), new_replica()], 'slo = "p99=1m"')
    assert gateway.post().status == 200
    assert not [name for name in gateway.metrics() if "joules" in name or "watts" in name]
    assert gateway.has_said("they fill in the file's order")

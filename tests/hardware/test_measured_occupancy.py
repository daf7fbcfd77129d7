"""GPM through the real pynvml and the real meter, against the stand-in for NVML."""

import os

import pytest

from tests.standin.nvml import A100, H100, H100_MIG, Fault
from tests.standin.waiting import read_until


def put_to_work(card, occupancy):
    card.occupancy = occupancy
    card.add_process(os.getpid())


def occupancies(reading):
    return [gpu.occupancy for gpu in reading.gpus]


def until_it_shows(meter, *wanted):
    return read_until(meter, lambda reading: occupancies(reading) == pytest.approx(wanted))


def test_occupancy_follows_the_work_and_ends_with_it(make_nvml, meter):
    card = make_nvml(H100)[0]
    put_to_work(card, 0.3)
    until_it_shows(meter, 0.3)
    card.occupancy = 1.0
    until_it_shows(meter, 1.0)
    card.clear_processes()
    assert occupancies(meter.read(fresh=True)) == [None]


def test_readings_in_quick_succession_keep_the_last_window(make_nvml, meter):
    put_to_work(make_nvml(H100)[0], 0.3)
    until_it_shows(meter, 0.3)
    assert [meter.read(fresh=True).gpus[0].occupancy for _ in range(20)] == [0.3] * 20


def test_an_idle_card_is_never_asked_and_an_older_one_once(make_nvml, meter):
    busy, idle, older = make_nvml(H100, H100, A100).cards
    idle.add_process(os.getpid(), graphics=True)
    put_to_work(busy, 0.5)
    put_to_work(older, 0.5)
    until_it_shows(meter, 0.5, None, None)
    assert (idle.gpm_calls, older.gpm_calls) == (0, 1)


def test_each_slice_has_its_own(make_nvml, meter):
    slices = make_nvml(H100_MIG).slices
    put_to_work(slices[0], 0.2)
    put_to_work(slices[2], 0.6)
    reading = until_it_shows(meter, 0.2, None, 0.6)
    assert [gpu.id for gpu in reading.gpus] == [one.id for one in slices]


def test_without_a_process_list_utilisation_tells_of_work(make_nvml, meter):
    busy, idle = make_nvml(H100, H100).cards
    busy.faults = idle.faults = Fault.NO_PROCESS_LIST
    busy.draw_w, busy.occupancy = 400, 0.4
    until_it_shows(meter, 0.4, None)
    assert idle.gpm_calls == 0


@pytest.mark.parametrize(
    ("faults", "reported"), [(Fault.NO_GPM_SAMPLE, 0.3), (Fault.NO_GPM_METRIC, 0.3), (0, 40.0)]
)
def test_a_refusal_or_nonsense_costs_only_the_occupancy(make_nvml, meter, faults, reported):
    card = make_nvml(H100)[0]
    put_to_work(card, 0.3)
    until_it_shows(meter, 0.3)
    card.faults, card.occupancy = faults, reported
    gpu = until_it_shows(meter, None).gpus[0]
    assert (gpu.fault, gpu.power_w) == (None, H100.idle_w)
    card.faults, card.occupancy = 0, 0.7
    until_it_shows(meter, 0.7)

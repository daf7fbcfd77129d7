"""The real pynvml, in the real meter, against the stand-in for NVML."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.shared_data import shared_path
from tests.standin.nvml import (
    A100,
    DRIVER_NOT_LOADED,
    GIB,
    H100_MIG,
    RTX_3090,
    T4,
    V100,
    Fault,
)
from tests.standin.waiting import read_until


def test_mixed_cards_are_listed_by_uuid_with_the_limit_found(make_nvml, meter):
    nvml = make_nvml(T4, RTX_3090)
    reading = meter.read()
    assert [gpu.id for gpu in reading.gpus] == [card.id for card in nvml.cards]
    card = reading.gpus[1]
    assert (card.name, card.memory_bytes, card.power_w) == (RTX_3090.name, 24 * GIB, 20)
    assert (card.min_limit_w, card.limit_w, card.default_limit_w) == (100, 200, 350)
    assert reading.expects_gpus
    assert (reading.driver_fault, reading.hints) == (None, ())


def test_ordinals_follow_the_pci_bus_and_not_the_index(make_nvml, meter):
    make_nvml(A100._replace(bus=0x81), V100._replace(bus=0x3B))
    assert [(gpu.index, gpu.ordinal) for gpu in meter.read().gpus] == [(0, 1), (1, 0)]


def test_a_card_with_no_power_reading_is_listed_with_unknown_energy(nvml, meter):
    nvml[0].faults = Fault.NO_POWER
    meter.read()
    reading = meter.read(fresh=True)
    card = reading.gpus[0]
    assert (card.power_w, card.energy_j, card.limit_w, card.fault) == (None,) * 4
    assert reading.gpus[1].energy_j > 0
    assert "energy is unknown" in reading.hints[0]


def test_a_name_that_does_not_decode_costs_only_the_name(nvml, meter):
    nvml[0].faults = Fault.BAD_NAME
    card = meter.read().gpus[0]
    assert (card.name, card.fault, card.memory_bytes) == ("NVIDIA GPU", None, 40 * GIB)


def test_processes_are_named_and_a_display_is_told_from_a_computation(nvml, meter):
    nvml[0].add_process(os.getpid(), 3 * GIB)
    nvml[1].add_process(os.getpid(), graphics=True)
    (computing,), (drawing,) = (gpu.processes for gpu in meter.read().gpus)
    assert (computing.pid, computing.memory_bytes) == (os.getpid(), 3 * GIB)
    assert computing.name == Path("/proc/self/comm").read_text().strip()
    assert (computing.graphics, drawing.graphics) == (False, True)


def test_junk_pids_are_dropped_and_a_list_of_only_junk_is_unknown(nvml, meter):
    nvml[0].faults = nvml[1].faults = Fault.JUNK_PIDS
    nvml[0].add_process(os.getpid())
    first, second = meter.read().gpus
    assert [process.pid for process in first.processes] == [os.getpid()]
    assert second.processes is None


def test_mig_slices_add_up_to_their_board(make_nvml, meter):
    nvml = make_nvml(H100_MIG, T4)
    before_j = nvml[0].energy_j
    meter.read()
    *slices, whole = meter.read(fresh=True).gpus
    assert [gpu.id for gpu in slices] == [one.id for one in nvml.slices]
    assert {gpu.board_id for gpu in slices} == {nvml[0].id}
    assert [gpu.power_w for gpu in slices] == pytest.approx([40, 20, 10])
    assert 0 < sum(gpu.energy_j for gpu in slices) <= nvml[0].energy_j - before_j
    assert [gpu.ordinal for gpu in (*slices, whole)] == [None] * 4


def test_a_board_is_charged_to_the_slices_in_use(make_nvml, meter):
    nvml = make_nvml(H100_MIG)
    nvml.slices[2].add_process(os.getpid())
    assert [gpu.power_w for gpu in meter.read().gpus] == [0, 0, 70]


def test_a_mig_board_with_no_slices_takes_no_jobs(make_nvml, meter):
    make_nvml(H100_MIG._replace(slices=()))
    assert "no slices" in meter.read().gpus[0].fault


@pytest.mark.parametrize("fault", [Fault.LOST, Fault.SEGFAULT, Fault.HANG], ids=lambda f: f.name)
def test_a_failing_card_is_quarantined_alone_and_comes_back(nvml, meter, fault):
    first = meter.read()
    nvml[0].faults = fault
    bad, good = meter.read(fresh=True).gpus
    assert (bad.id, bad.power_w, bad.memory_bytes) == (nvml[0].id, None, 40 * GIB)
    assert bad.fault
    assert (good.fault, good.power_w, good.ordinal) == (None, 25, None)
    nvml[0].faults = 0
    back = read_until(meter, lambda reading: not reading.gpus[0].fault)
    assert back.gpus[0].measured_s == pytest.approx(back.uptime_s - first.uptime_s, abs=0.01)
    assert [gpu.ordinal for gpu in back.gpus] == [0, 1]


def test_a_card_that_was_never_readable_is_a_hint(nvml, meter):
    nvml[0].faults = Fault.NO_HANDLE
    reading = meter.read()
    assert [(gpu.id, gpu.ordinal) for gpu in reading.gpus] == [(nvml[1].id, None)]
    assert reading.hints == ("nvidia GPU 0 cannot be used: Insufficient Permissions.",)


def test_cards_stay_listed_while_the_driver_is_broken(nvml, meter):
    meter.read()
    nvml.break_driver()
    reading = meter.read(fresh=True)
    assert "version mismatch" in reading.driver_fault
    assert [gpu.fault for gpu in reading.gpus] == [reading.driver_fault] * 2
    nvml.mend_driver()
    assert not read_until(meter, lambda reading: not reading.driver_fault).gpus[0].fault


def test_a_mismatched_driver_means_gpus_though_none_was_ever_seen(nvml, meter):
    nvml.break_driver()
    reading = meter.read()
    assert (reading.gpus, reading.expects_gpus) == ((), True)


@pytest.mark.parametrize("has_card", [False, True])
def test_an_unloaded_driver_means_gpus_only_if_the_bus_has_one(nvml, sysfs, meter, has_card):
    nvml.break_driver(DRIVER_NOT_LOADED)
    if has_card:
        sysfs.add_nvidia_card()
    reading = meter.read()
    assert reading.expects_gpus == bool(reading.driver_fault) == has_card


def test_real_drivers_export_every_function_of_the_stand_in(nvml_library):
    listing = subprocess.check_output(["nm", "-D", nvml_library / "libnvidia-ml.so.1"], text=True)
    ours = set(re.findall(r" T (nvml\w+)", listing))
    captures = shared_path("data", "nvidia-gpu-exporter-captures").glob("*.txt")
    exports = [set(re.findall(r"nvml\w+", path.read_text(errors="replace"))) for path in captures]
    assert [ours - names for names in exports if "nvmlInit_v2" in names] == [set()] * 3

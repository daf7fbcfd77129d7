import os

import pytest

from wattshed.hardware import rapl
from wattshed.hardware.survey import Survey
from wattshed.metering.sampler import Sampler


@pytest.fixture
def sample(sysfs):
    sampler = Sampler(lambda full: Survey())
    return lambda: sampler.sample().host


def test_each_package_counts_once_and_the_platform_stands_apart(sysfs, sample):
    zones = {
        sysfs.add_zone("0", "package-0"): 100,
        sysfs.add_zone("0:0", "core"): 70,
        sysfs.add_zone("0:1", "dram"): 10,
        sysfs.add_zone("a", "package-10"): 200,
        sysfs.add_zone("a:0", "dram"): 20,
        sysfs.add_zone("1", "psys"): 500,
        sysfs.add_zone("0", "package-0", interface="intel-rapl-mmio"): 100,
    }
    sample()
    for zone, energy_j in zones.items():
        zone.use(energy_j)
    host = sample()
    assert (host.package_j, host.dram_j, host.platform_j, host.energy_j) == (300, 30, 500, 330)


def test_an_mmio_zone_counts_where_it_has_no_twin(sysfs):
    sysfs.add_zone("0", "package-0", interface="intel-rapl-mmio")
    assert [zone.name for zone in rapl.find_counters()[0]] == ["package-0"]


@pytest.mark.parametrize(("second_j", "counters"), [(1000.01, 1), (7000, 2)])
def test_dies_that_mirror_one_counter_count_once(sysfs, second_j, counters):
    sysfs.add_zone("0", "package-0-die-0", energy_j=1000)
    sysfs.add_zone("1", "package-0-die-1", energy_j=second_j)
    assert len(rapl.find_counters()[0]) == counters


def test_three_wraps_give_the_exact_total(sysfs, sample):
    zone = sysfs.add_zone("0", "package-0", energy_j=90, range_j=100)
    sample()
    for _ in range(6):
        zone.use(45)
        host = sample()
    assert host.package_j == pytest.approx(270)


@pytest.mark.parametrize("range_uj", ["", "262143328850"], ids=["no range", "a reset"])
def test_a_fall_that_cannot_be_a_wrap_is_a_gap(sysfs, sample, range_uj):
    zone = sysfs.add_zone("0", "package-0", energy_j=1000)
    zone["max_energy_range_uj"] = range_uj
    sample()
    zone["energy_uj"] = 1050_000_000
    before = sample()
    zone["energy_uj"] = 5_000_000
    after = sample()
    assert (after.package_j, after.measured_s) == (50, before.measured_s)
    zone["energy_uj"] = 25_000_000
    assert sample().package_j == 70


def test_a_failed_read_is_covered_by_the_next(sysfs, sample):
    zone = sysfs.add_zone("0", "package-0", energy_j=1000)
    sample()
    zone["energy_uj"] = ""
    sample()
    zone["energy_uj"] = 1030_000_000
    assert sample().package_j == 30


def test_root_only_counters_give_one_hint_and_no_zero(sysfs, monkeypatch):
    for address in "01":
        zone = sysfs.add_zone(address, f"package-{address}")
        (zone.path / "energy_uj").chmod(0)
    sysfs.root.chmod(0o755)
    monkeypatch.chdir(sysfs.root)
    monkeypatch.setenv("WATTSHED_SYSFS", ".")
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        reading = Sampler(lambda full: Survey()).sample()
    finally:
        os.seteuid(user)
    assert reading.host.energy_j is None
    assert len(reading.hints) == 1
    assert "sudo chmod" in reading.hints[0]

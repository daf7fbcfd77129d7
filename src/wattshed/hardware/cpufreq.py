"""The kernel's frequency policies, each of which covers one CPU or several."""

import os

from wattshed.hardware.sysfs import read_int, sysfs_paths


def list_policies() -> list[str]:
    """Each policy's folder, once. A CPU's own `cpufreq` is usually a link to one of the others."""
    folders = {
        os.path.realpath(folder)
        for pattern in ("cpufreq/policy*", "cpu[0-9]*/cpufreq")
        for folder in sysfs_paths(f"devices/system/cpu/{pattern}")
    }
    return sorted(folder for folder in folders if read_int(folder, "scaling_max_freq"))


def fastest_clock_mhz(policies: list[str]) -> float | None:
    """The clock of the fastest policy, which is a busy one. Some drivers give only the request."""
    clocks_khz = (
        read_int(policy, "cpuinfo_avg_freq") or read_int(policy, "scaling_cur_freq")
        for policy in policies
    )
    return max((khz / 1000 for khz in clocks_khz if khz), default=None)


def throttle_count() -> int | None:
    """How often heat has slowed a package since the boot. Only Intel's processors count it."""
    folders = sysfs_paths("devices/system/cpu/cpu[0-9]*/thermal_throttle")
    counts = [read_int(folder, "package_throttle_count") for folder in folders]
    return sum(filter(None, counts)) if counts else None

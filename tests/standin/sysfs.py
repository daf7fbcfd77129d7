"""A fake /sys with RAPL zones, cpufreq policies and PCI devices."""

import os
from pathlib import Path

TYPICAL_RANGE_J = 262_143.32885


class Folder:
    """A folder of one-value files: `folder["name"]` reads one, and assigning replaces it."""

    def __init__(self, path, /, **values):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        for name, value in values.items():
            self[name] = value

    def __getitem__(self, name):
        return (self.path / name).read_text().strip()

    def __setitem__(self, name, value):
        new = self.path / f".{name}.{os.getpid()}"
        new.write_text(f"{value}\n")
        new.replace(self.path / name)


class Zone(Folder):
    def use(self, energy_j):
        """Advance the counter, which wraps at its range."""
        total_uj = int(self["energy_uj"]) + round(energy_j * 1e6)
        self["energy_uj"] = total_uj % int(self["max_energy_range_uj"])


class Sysfs:
    def __init__(self, root):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)

    @property
    def environment(self):
        return {"WATTSHED_SYSFS": str(self.root)}

    def add_zone(
        self, address, name, energy_j=1000, range_j=TYPICAL_RANGE_J, interface="intel-rapl"
    ):
        """`address` is like "0" or "0:1", and `name` like "package-0", "dram" or "psys"."""
        return Zone(
            self.root / "class/powercap" / f"{interface}:{address}",
            name=name,
            energy_uj=round(energy_j * 1e6) % round(range_j * 1e6),
            max_energy_range_uj=round(range_j * 1e6),
            enabled=0,
            constraint_0_name="long_term",
            constraint_0_power_limit_uw=4_090_000_000,
            constraint_0_max_power_uw=95_000_000,
        )

    def add_policy(self, number, driver="intel_pstate", governors="performance powersave"):
        policy = Folder(
            self.root / f"devices/system/cpu/cpufreq/policy{number}",
            related_cpus=number,
            cpuinfo_min_freq=800_000,
            cpuinfo_max_freq=2_400_000,
            scaling_min_freq=800_000,
            scaling_max_freq=2_400_000,
            scaling_cur_freq=1_200_000,
            scaling_driver=driver,
            scaling_available_governors=governors,
            scaling_governor="powersave",
        )
        cpu = Folder(self.root / f"devices/system/cpu/cpu{number}")
        (cpu.path / "cpufreq").symlink_to(f"../cpufreq/policy{number}")
        return policy

    def add_nvidia_card(self):
        Folder(self.root / "bus/pci/devices/0000:01:00.0", vendor="0x10de", **{"class": "0x030200"})

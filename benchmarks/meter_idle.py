"""What the meter costs while a daemon polls it once a second, on stand-in GPUs."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from reference import machine

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.standin.nvml import A100, Fault, Nvml, build_library
from tests.standin.waiting import children_of, meter_pid
from wattshed.metering.link import MeterLink
from wattshed.report.table import render_table

SECONDS = 20


def cpu_s(pids: list[int]) -> float:
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def pss_mib(pids: list[int]) -> float:
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(text.split("Pss:")[1].split()[0]) for text in rollups) / 1024


def run(folder: str, cards: int, faults: int) -> list[str]:
    if cards:
        nvml = Nvml.create(f"{folder}/nvml", build_library(folder), [A100] * cards)
        os.environ.update(nvml.environment)
        for card in nvml.cards:
            card.faults = faults
    link = MeterLink(folder)
    link.read()
    pid = meter_pid(folder)
    pids = [pid, *children_of(pid)]
    start_s = cpu_s(pids)
    for _ in range(SECONDS):
        time.sleep(1)
        link.read()
    share = (cpu_s(pids) - start_s) / SECONDS
    waits_s = []
    for _ in range(200):
        start_s = time.perf_counter()
        link.read(fresh=True)
        waits_s.append(time.perf_counter() - start_s)
    row = [f"{share:.2%}", f"{pss_mib(pids):.1f}", f"{statistics.median(waits_s) * 1000:.2f}"]
    link.close()
    return row


def main() -> None:
    rows = []
    for label, cards, faults in [
        ("no GPU", 0, 0),
        ("2 GPUs", 2, 0),
        ("8 GPUs", 8, 0),
        ("8 GPUs with no counter", 8, Fault.NO_COUNTER),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            rows.append([label, *run(folder, cards, faults)])
    print(machine())
    print(render_table(["machine", "of a core", "MiB (PSS)", "ms a fresh reading"], rows))


if __name__ == "__main__":
    main()

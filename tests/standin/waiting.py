"""Waiting for conditions, so that no test depends on how busy the machine is."""

import os
import time
from pathlib import Path

from wattshed.host.files import try_lock


def eventually(condition, timeout_s=90):
    """The first true value of `condition()`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "the condition never came true"
        time.sleep(0.03)
    return value


def read_until(link, condition):
    """The first fresh reading that meets `condition`."""

    def attempt():
        reading = link.read(fresh=True, timeout_s=60)
        return reading if reading and condition(reading) else None

    return eventually(attempt)


def is_unlocked(path):
    if not os.path.exists(path):
        return True
    lock = try_lock(str(path))
    if lock is not None:
        os.close(lock)
    return lock is not None


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def children_of(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def meter_pid(folder):
    """The meter whose command line names this folder."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/cmdline") as words, open(f"/proc/{name}/comm") as comm:
                if f"\0{folder}\0" in words.read() and comm.read() == "wattshed-meter\n":
                    return int(name)
        except (OSError, UnicodeDecodeError):
            continue
    return None

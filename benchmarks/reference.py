"""What every benchmark shares: the folder of reference data, and a line about the machine."""

import os
import platform
import sys
from pathlib import Path


def shared_path(*parts: str) -> Path:
    """A path under the reference folder, which WATTSHED_SHARED can move."""
    root = Path(os.environ.get("WATTSHED_SHARED", Path(__file__).resolve().parents[2] / "shared"))
    path = root.joinpath(*parts)
    if not path.exists():
        sys.exit(f"{path} is missing. Set WATTSHED_SHARED to the folder of reference data.")
    return path


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}, "
        f"Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f}"
    )

"""Reference measurements that live outside the repository, and are read in place."""

import os
from pathlib import Path

import pytest


def shared_path(*parts):
    """A path under the reference folder. Skips the calling test where it is absent."""
    root = Path(os.environ.get("WATTSHED_SHARED", Path(__file__).parents[2] / "shared"))
    path = root.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"needs {'/'.join(parts)} in the reference folder (set WATTSHED_SHARED)")
    return path

import pytest
from hypothesis import HealthCheck, settings

from tests.queue_driver import Queue

pytest_plugins = ["tests.standin.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture
def queue(tmp_path, sysfs, monkeypatch):
    """A real queue of this test's own, with two CPU slots. Its daemon starts at the first command.

    It sees no GPU, even where there is one, unless the test first makes stand-in cards.
    """
    driver = Queue(tmp_path, monkeypatch)
    yield driver
    driver.close()


@pytest.fixture
def real_gpu_queue(tmp_path, monkeypatch):
    driver = Queue(tmp_path, monkeypatch, hide_gpus=False)
    try:
        if not any(each["id"].startswith("GPU-") for each in driver.client.devices()):
            pytest.skip("needs an NVIDIA GPU")
        yield driver
    finally:
        driver.close()

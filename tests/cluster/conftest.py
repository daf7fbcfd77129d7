import pytest

from tests.standin.machines import Network, why_not_here


@pytest.fixture
def network(tmp_path):
    if reason := why_not_here():
        pytest.skip(reason)
    made = Network(tmp_path)
    yield made
    made.close()

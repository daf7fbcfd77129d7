import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def one_seeded_thread(monkeypatch):
    """In children too: another number of threads adds in another order."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def cuda(monkeypatch):
    """Makes engine="graphs" run on a stand-in for CUDA, and gives that stand-in."""
    from tests.train.cuda_standin import Cuda, graphs_on
    from wattshed.train.engines.choice import ENGINES

    standin = Cuda()
    monkeypatch.setitem(ENGINES, "graphs", graphs_on(standin))
    return standin

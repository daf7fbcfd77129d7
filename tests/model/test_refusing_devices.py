from tests.builders import node
from wattshed.model.jobs.spec import Needs
from wattshed.model.machines.cluster import Cluster, Refusal


def test_each_of_a_pools_devices_is_refused_for_its_own_reason():
    cluster = Cluster([node("A100", "A100", "A100", "A100")])
    needs = Needs(2, barred=("g0", "g2"), hidden_gpus=("g1",))
    assert list(cluster.refusals(needs)) == [
        (("g0", "g2"), Refusal.RESERVED),
        (("g1",), Refusal.HIDDEN),
        (("g3",), Refusal.TOO_FEW),
    ]

"""Under `pack`, a prompt goes where its beginning is likely to be cached."""

import json
from types import SimpleNamespace

import pytest

from wattshed.serve.gateway.request_fields import prefix_of
from wattshed.serve.routing.replica import Kind, Replica
from wattshed.serve.routing.router import Router
from wattshed.serve.slo import parse_slo


def chat(*texts, path=b"/v1/chat/completions", **more):
    body = json.dumps({**more, "messages": [{"content": text * 600} for text in texts]})
    return prefix_of(SimpleNamespace(path=path, body=body.encode()))


@pytest.fixture
def router():
    """Each of its first two replicas has seen one conversation, and holds one request at a time."""
    router = Router("pack", parse_slo("p99=1s"), 1024)
    kind = Kind(router.slo, 1024)
    for name in "xyz":
        router.join(replica := Replica(name, kind, metered=False))
        router.set_ready(replica, True)
    for replica in [router.admit(0, prefix=chat(text)) for text in "ab"]:
        replica.leave(0)
    return router


def test_only_the_model_and_the_prompt_decide_what_matches():
    first = chat("a")
    assert first and chat("a", "b", temperature=0.5)[: len(first)] == first
    assert not set(first) & {*chat("b", "a"), *chat("a", model="other")}
    assert chat("a", path=b"/v1/embeddings") == []


def test_a_conversation_stays_with_its_replica_until_that_is_full(router):
    assert [router.admit(1, prefix=chat("b", "c")).name for _ in range(2)] == ["y", "x"]


def test_a_cache_keeps_no_spare_at_work(router):
    assert router.admit(60, prefix=chat("b", "c")).name == "x"


def test_a_replica_that_was_away_has_lost_its_cache(router):
    second = router.order[1]
    router.set_ready(second, False)
    assert second.prefixes.match(chat("b")) == 0


def test_the_gateway_gives_its_router_the_prompt(serve, new_replica):
    gateway = serve([new_replica(), new_replica()], 'slo = "p99=1m"')
    gateway.until('replicas{state="ready"}', 2)
    gateway.post(body=json.dumps({"messages": [{"content": "a" * 600}]}).encode())
    replicas = gateway.gateway.dispatcher.endpoints
    assert sorted(each.prefixes.match(chat("a", "b")) for each in replicas) == [0, 2]


def test_new_prompts_leave_room_for_those_that_return_but_take_no_spare_for_that(router):
    router.order[0].kind.capacity.limit = 8
    names = [router.admit(60, prefix=chat(str(number))).name for number in range(9)]
    assert names == ["x"] * 8 + ["y"]
    router.order[0].leave(60)
    assert [router.admit(60, prefix=chat(text, "c")).name for text in "z0"] == ["y", "x"]

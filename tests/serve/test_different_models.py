"""Several models behind one address, on replicas that are already running."""

import json

import pytest

from tests.serve.backend.models import backend, perceptron
from tests.serve.driver import answer
from tests.standin.waiting import eventually

FORM = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nother\r\n--x--\r\n'


def naming(model, **more):
    return json.dumps({"messages": [{"model": "tiny"}], "model": model, **more}).encode()


def listed(gateway, **headers):
    return [each["id"] for each in json.loads(gateway.get("/v1/models", **headers).body)["data"]]


@pytest.fixture
def pair(new_replica):
    first, second = new_replica(), new_replica()
    second.model = "other"
    return first, second


@pytest.mark.parametrize("settings", ["", 'policy = "round-robin"', 'slo = "p99=1m"'])
def test_a_request_reaches_only_a_replica_of_its_model(serve, pair, settings):
    gateway = serve(pair, settings)
    gateway.until('replicas{state="ready"}', 2)
    for model in ("tiny", "other", "other", "tiny") * 2:
        assert gateway.post(body=naming(model)).headers["x-model"] == model
    assert listed(gateway) == ["other", "tiny"]
    assert gateway.metrics()['model_ready_replicas{model="other"}'] == 1


def test_the_model_may_be_in_the_path_the_query_or_a_form(serve, pair):
    gateway = serve(pair)
    gateway.until('replicas{state="ready"}', 2)
    for path, body in [("/v2/models/other/infer", b"\xff"), ("/a?model=other", b""), ("/a", FORM)]:
        response = gateway.post(path, body, content_type="multipart/form-data; boundary=x")
        assert response.headers["x-model"] == "other"


@pytest.mark.parametrize(
    ("body", "status"),
    [(naming("absent"), 404), (naming(7), 400), (b"{}", 400), (b"\xff{", 400), (b"[" * 9999, 400)],
    ids=range(5),
)
def test_no_model_answers_in_the_name_of_another(serve, pair, body, status):
    gateway = serve(pair)
    gateway.until('replicas{state="ready"}', 2)
    response = gateway.post(body=body)
    assert response.status == status and b"GET /v1/models" in response.body
    assert not any(each.posts for each in pair)


def test_replicas_of_one_model_are_sent_any_name_but_an_adapter_goes_to_its_own(serve, new_replica):
    replicas = new_replica(), new_replica()
    replicas[1].adapters = ["tuned"]
    gateway = serve(replicas, 'policy = "round-robin"')
    gateway.until('replicas{state="ready"}', 2)
    for model, count in [("any", 2), ("tiny", 2), ("tuned", 1)]:
        ports = {gateway.post(body=naming(model)).headers["x-port"] for _ in range(4)}
        assert len(ports) == count and str(replicas[1].port) in ports


def test_a_request_waits_for_its_replica_to_load_and_holds_up_no_other_model(serve, pair):
    pair[1].loaded = False
    gateway = serve(pair)
    gateway.until('replicas{state="ready"}', 1)
    waiting = gateway.send(body=naming("other"))
    gateway.until("queued_requests", 1)
    assert gateway.post(body=naming("tiny")).status == 200
    pair[1].loaded = True
    assert answer(waiting).headers["x-model"] == "other"


def test_a_replica_that_lists_nothing_can_be_given_its_model(serve, replica):
    replica.model = None
    assert b'model="a"' in serve([replica], each='model = "a"').get("/metrics").body


def test_lists_behind_the_clients_key_are_read_with_it_and_shown_to_nobody_else(serve, pair):
    for each in pair:
        each.key = "sesame"
    gateway = serve(pair, 'policy = "round-robin"')
    gateway.until('replicas{state="ready"}', 2)
    assert listed(gateway, authorization="Bearer sesame") == ["other", "tiny"]
    assert listed(gateway) == listed(gateway, authorization="Bearer wrong") == []
    for _ in range(2):
        response = gateway.post(body=naming("other"), authorization="Bearer sesame")
        assert response.headers["x-model"] == "other"
    assert gateway.post(body=naming("other")).status == 401
    assert b"model=" not in gateway.get("/metrics").body


def guesses(gateway, path=None, **headers):
    """The answers to the name of a model that is there, and to one that is not."""

    def ask(name):
        if path:
            return gateway.get(path + name, **headers)
        return gateway.post(body=naming(name), **headers)

    answers = {name: ask(name) for name in ("other", "ether")}
    return {(each.status, each.body.replace(name.encode(), b"")) for name, each in answers.items()}


@pytest.mark.parametrize("path", [None, "/v1/models/", "/metrics/?model="])
def test_a_client_without_a_replicas_key_cannot_confirm_its_models_name(serve, pair, path):
    pair[0].key, pair[1].key = "sesame", "simsim"
    gateway = serve(pair)
    gateway.until('replicas{state="ready"}', 2)
    assert listed(gateway, authorization="Bearer sesame") == ["tiny"]
    assert listed(gateway, authorization="Bearer simsim") == ["other"]
    for key, status in [(None, 401), ("wrong", 401), ("sesame", 404)]:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        assert [each[0] for each in guesses(gateway, path, **headers)] == [status]
    assert not pair[1].posts


def test_a_key_that_is_new_to_the_gateway_is_tried_before_its_request_is_routed(serve, pair):
    pair[1].key = "sesame"
    gateway = serve(pair)
    gateway.until('replicas{state="ready"}', 2)
    assert listed(gateway, authorization="Bearer sesame") == ["other", "tiny"]
    assert gateway.post(body=naming("tiny")).status == 200
    pair[1].key = "simsim"
    response = gateway.post(body=naming("other"), authorization="Bearer simsim")
    assert (response.status, response.headers["x-model"]) == (200, "other")
    pair[1].die()
    gateway.until('replicas{state="down"}', 1)
    assert [each[0] for each in guesses(gateway, authorization="Bearer third")] == [503]


def test_a_probe_that_needs_no_key_cannot_confirm_a_models_name(serve, pair):
    gateway = serve(pair, 'api_key = "sesame"')
    eventually(lambda: listed(gateway, authorization="Bearer sesame") == ["other", "tiny"])
    for each in pair:
        each.loaded = False
    eventually(lambda: gateway.get("/health").status == 503)
    assert [each[0] for each in guesses(gateway, "/health?model=")] == [503]


def test_a_key_that_a_replica_has_taken_once_is_used_to_read_its_list(serve, replica):
    replica.key = "sesame"
    gateway = serve([replica])
    assert gateway.post(authorization="Bearer sesame").status == 200
    dispatcher = gateway.gateway.dispatcher
    eventually(lambda: "tiny" in dispatcher.groups.by_model)
    assert b"tiny" not in gateway.get("/metrics").body
    dispatcher.note_learned()
    assert not dispatcher.learned.models


def test_back_ends_with_different_models_share_an_address(serve, tmp_path):
    path = perceptron(tmp_path / "net.onnx")
    with backend(path) as (first, _), backend(path, "--name", "other") as (second, _):
        gateway = serve([first, second])
        gateway.until('replicas{state="ready"}', 2)
        index = json.loads(gateway.post("/v2/repository/index").body)
        assert [each["name"] for each in index] == ["net", "other"]
        assert json.loads(gateway.get("/v2/models/other").body)["name"] == "other"


@pytest.mark.parametrize("settings", ["", 'policy = "round-robin"', 'slo = "p99=1m"'])
def test_where_replicas_list_nothing_a_404_is_passed_on_only_if_all_give_it(
    serve, new_replica, settings
):
    replicas = [new_replica() for _ in range(3)]
    for replica, status in zip(replicas, (404, 404, 0), strict=True):
        replica.model, replica.fails_with = None, status
    gateway = serve(replicas, settings)
    gateway.until('replicas{state="ready"}', 3)
    assert [gateway.post().status for _ in range(12)] == [200] * 12
    replicas[2].fails_with = 404
    assert gateway.post(body=b"nowhere").status == 404
    assert [[post[2] for post in each.posts].count(b"nowhere") for each in replicas] == [1, 1, 1]

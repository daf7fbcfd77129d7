import gzip
import http.client
import json
import signal
import subprocess

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.queue_driver import COMMAND
from tests.serve.backend.models import backend, perceptron, write_model

X = np.arange(8, dtype="f").reshape(2, 4) - 3
INFER = "/v2/models/net/infer"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return perceptron(tmp_path_factory.mktemp("model") / "net.onnx")


@pytest.fixture(scope="module")
def url(path):
    with backend(path) as (url, _):
        yield url


@pytest.fixture
def client(url):
    with triton.InferenceServerClient(url.removeprefix("http://"), concurrency=16) as client:
        yield client


def tensor(name, array, binary=True):
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary_data=binary)


def call(url, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def body(**changes):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4], **changes}
    return json.dumps({"inputs": [{key: v for key, v in x.items() if v is not None}]}).encode()


def test_as_a_managed_replica_it_wants_the_key_that_its_gateway_gave_it(path, monkeypatch):
    monkeypatch.setenv("WATTSHED_JOB_API_KEY", "hunter2")
    with backend(path) as (url, _):
        assert call(url, "POST", INFER, body())[0] == 401
        assert call(url, "POST", INFER, body(), {"authorization": "Bearer hunter2"})[0] == 200


def test_tritonclient_reads_health_metadata_and_config(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("net") and client.is_model_ready("net", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("net", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    inputs = client.get_model_metadata("net")["inputs"]
    assert inputs == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    config = client.get_model_config("net")
    assert config["max_batch_size"] == 32
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [4]}]


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_tritonclient_gets_what_onnx_runtime_gives(client, path, binary_in, binary_out):
    scores, label = onnxruntime.InferenceSession(path).run(None, {"x": X})
    outputs = [
        triton.InferRequestedOutput("label"),
        triton.InferRequestedOutput("scores", binary_out),
    ]
    result = client.infer("net", [tensor("x", X, binary_in)], outputs=outputs, request_id="a")
    np.testing.assert_array_equal(result.as_numpy("scores"), scores)
    np.testing.assert_array_equal(result.as_numpy("label"), label)
    assert result.get_response()["id"] == "a"
    assert ("data" in result.get_output("scores")) != binary_out


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_a_compressed_request_is_understood(client, coding):
    result = client.infer("net", [tensor("x", X)], request_compression_algorithm=coding)
    assert result.as_numpy("scores").shape == (2, 3)


def test_concurrent_requests_each_get_their_own_answer(client, path):
    random = np.random.default_rng(1)
    inputs = [random.normal(size=(1 + n % 40, 4)).astype("f") for n in range(64)]
    pending = [client.async_infer("net", [tensor("x", x)]) for x in inputs]
    session = onnxruntime.InferenceSession(path)
    for x, answer in zip(inputs, pending, strict=True):
        expected = session.run(["scores"], {"x": x})[0]
        np.testing.assert_allclose(answer.get_result().as_numpy("scores"), expected, atol=1e-4)
    counts = client.get_inference_statistics("net")["model_stats"][0]
    assert counts["inference_count"] >= sum(map(len, inputs))


def test_every_datatype_comes_back_as_it_went(tmp_path):
    arrays = {
        "bool": np.array([True, False]),
        "float16": np.array([0.5, -2], "f2"),
        "double": np.array([0.1, 1e300]),
        "int8": np.array([-128, 127], "i1"),
        "uint64": np.array([0, 2**64 - 1], "u8"),
        "string": np.array(["é☃".encode(), b""], object),
    }
    ins, outs = (", ".join(f"{t}[N] {side}_{t}" for t in arrays) for side in ("in", "out"))
    nodes = "\n".join(f"out_{t} = Identity(in_{t})" for t in arrays)
    path = write_model(tmp_path / "é cho.onnx", f"echo ({ins}) => ({outs}) {{ {nodes} }}")
    with backend(path) as (url, _), triton.InferenceServerClient(url[7:]) as client:
        for binary in (True, False):
            inputs = [tensor(f"in_{t}", array, binary) for t, array in arrays.items()]
            result = client.infer("é cho", inputs)
            for t, array in arrays.items():
                np.testing.assert_array_equal(result.as_numpy(f"out_{t}"), array)
        with pytest.raises(InferenceServerException, match='"in_float16" is missing'):
            client.infer("é cho", inputs[:1])


def test_nested_data_reads_like_flat(url):
    nested = call(url, "POST", INFER, body(data=[[1, 2, 3, 4]]))
    assert nested == call(url, "POST", INFER, body()) and nested[0] == 200


SIZED = body(data=None, parameters={"binary_data_size": 16})
LENGTH = {"Inference-Header-Content-Length": str(len(SIZED))}


@pytest.mark.parametrize(
    ("sent", "headers", "status", "said"),
    [
        (b"{", {}, 400, "not an inference request"),
        (b"[" * 100_000, {}, 400, "not an inference request"),
        (body(name="xx"), {}, 400, 'Did you mean "x"?'),
        (body(datatype="FP64"), {}, 400, "takes FP32"),
        (body(shape=[1, 5]), {}, 400, "takes the shape [-1, 4], not [1, 5]"),
        (body(shape=[-1, 4]), {}, 400, "negative"),
        (body(shape=[10**15, 4]), {}, 400, "limit"),
        (body(data=[1, 2]), {}, 400, "needs 4 values"),
        (body(data=[1, 2, "3", 4]), {}, 400, "not a list of FP32"),
        (body(data=None), {}, 400, "either"),
        (SIZED + bytes(15), LENGTH, 400, "15 bytes left"),
        (SIZED + bytes(17), LENGTH, 400, "belong to no input"),
        (SIZED, {"Inference-Header-Content-Length": "9999"}, 400, "within the body"),
        (body(), {"Content-Encoding": "gzip"}, 400, "not compressed"),
        (body(), {"Content-Encoding": "br"}, 415, "gzip"),
        (None, {"Content-Encoding": "gzip"}, 413, "64 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why_and_harms_no_other(url, sent, headers, status, said):
    found, answer = call(url, "POST", INFER, sent or gzip.compress(bytes(65 << 20), 1), headers)
    assert found == status and said in answer["error"]
    assert call(url, "POST", INFER, body())[0] == 200


def test_a_wrong_route_says_what_there_is(url):
    status, answer = call(url, "POST", "/v2/models/nat/infer", body())
    assert status == 404 and '"net"' in answer["error"]
    assert call(url, "GET", INFER)[0] == call(url, "POST", "/v2/health/live")[0] == 405
    assert call(url, "GET", "/v2/models/net/nothing")[0] == 404


def test_a_signal_ends_it_cleanly(path):
    with backend(path, stderr=subprocess.PIPE) as (url, child):
        assert "net runs on cpu" in child.stderr.readline()
        assert call(url, "POST", INFER, body())[0] == 200
        child.send_signal(signal.SIGTERM)
        assert (child.wait(60), child.stderr.read()) == (0, "")


def test_a_file_that_is_no_model_is_refused_without_a_traceback(tmp_path):
    (tmp_path / "bad.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    command = [*COMMAND, "serve", tmp_path / "bad.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "bad.onnx is not a model" in done.stderr and "Traceback" not in done.stderr

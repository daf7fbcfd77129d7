"""The protocols' own clients, through the gateway."""

import numpy as np
import onnxruntime
import openai
import pytest
import tritonclient.http as triton
from huggingface_hub import hf_hub_download
from tritonclient.utils import InferenceServerException

from tests.queue_driver import COMMAND
from tests.serve.backend.models import perceptron
from tests.serve.replica import WORDS
from tests.standin.running import started

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An ONNX file, and the URL at which `wattshed serve` serves it."""
    path = perceptron(tmp_path_factory.mktemp("model") / "net.onnx", inputs=784, hidden=64)
    with started([*COMMAND, "serve", path, "--listen", "127.0.0.1:0"]) as child:
        yield path, child.stdout.readline().strip()


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
def test_tritonclient_gets_what_onnx_runtime_computes(serve, model, binary):
    gateway = serve([model[1]], 'slo = "p99=1s"')
    rows = np.random.default_rng(1).normal(size=(200, 784)).astype("f")
    expected = onnxruntime.InferenceSession(model[0]).run(None, {"x": rows})
    with triton.InferenceServerClient(f"127.0.0.1:{gateway.port}") as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("net") and not client.is_model_ready("other")
        assert client.get_model_metadata("net")["inputs"][0]["shape"] == [-1, 784]
        given = triton.InferInput("x", rows.shape, "FP32").set_data_from_numpy(rows, binary)
        wanted = [triton.InferRequestedOutput(name, binary) for name in ("scores", "label")]
        result = client.infer("net", [given], outputs=wanted)
        with pytest.raises(InferenceServerException, match="other"):
            client.infer("other", [given])
    assert ("data" not in result.get_output("scores")) == binary
    np.testing.assert_allclose(result.as_numpy("scores"), expected[0], rtol=1e-4, atol=1e-3)
    np.testing.assert_array_equal(result.as_numpy("label"), expected[1])


def test_tritonclient_gets_a_published_models_embeddings(serve):
    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    except OSError as error:
        pytest.skip(f"needs all-MiniLM-L6-v2 from Hugging Face: {type(error).__name__}")
    ids = np.array([[101, 7592, 2088, 102]])  # "hello world"
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feed)
    with started([*COMMAND, "serve", path, "--listen", "0", "--name", "minilm"]) as child:
        gateway = serve([child.stdout.readline().strip()])
        with triton.InferenceServerClient(f"127.0.0.1:{gateway.port}") as client:
            for binary in (False, True):
                given = [
                    triton.InferInput(name, ids.shape, "INT64").set_data_from_numpy(value, binary)
                    for name, value in feed.items()
                ]
                wanted = [triton.InferRequestedOutput("last_hidden_state", binary)]
                result = client.infer("minilm", given, outputs=wanted)
                np.testing.assert_allclose(result.as_numpy(wanted[0].name()), expected, atol=1e-4)


def chat(gateway, key="none", act="stream"):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0)
    return client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=MESSAGES,
        stream=True,
        extra_headers={"x-act": act},
    )


def test_the_openai_client_gets_each_token_as_it_comes(serve, replica):
    gateway = serve([replica], 'slo = "ttft_p99=1s,itl_p99=50ms"')
    stream = chat(gateway, act="held_stream")
    assert next(stream).choices[0].delta.content == WORDS[0]
    replica.released.set()
    assert [chunk.choices[0].delta.content for chunk in stream] == WORDS[1:]
    gateway.until("tokens_total", len(WORDS))
    assert gateway.metrics()["first_token_seconds_count"] == 1


def test_the_openai_client_raises_when_a_replica_dies_mid_stream(serve, replica):
    stream = chat(serve([replica]), act="broken_stream")
    assert next(stream).choices[0].delta.content == WORDS[0]
    with pytest.raises(openai.APIError, match="may have run"):
        next(stream)


def test_the_openai_client_understands_a_wrong_key(serve, replica):
    gateway = serve([replica], 'api_key = "sesame"')
    assert len(list(chat(gateway, "sesame"))) == len(WORDS)
    with pytest.raises(openai.AuthenticationError, match="needs the API key"):
        chat(gateway, "sesam")

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from wattshed.model.errors import BadInputError
from wattshed.predict import predict
from wattshed.predict.capture.onnx_file import capture_onnx, load_onnx

node = helper.make_node


def saved(tmp_path, nodes, shape, constants, **options):
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("lab", 1)]
    path = tmp_path / "model.onnx"
    onnx.save(helper.make_model(graph, opset_imports=opsets), path, **options)
    return str(path)


def classifier(tmp_path, batch, side=8, **options):
    """With an open batch it computes its shape as exporters do. Otherwise that is a constant."""
    constants = {"w": np.zeros((16, 3, 3, 3), "f"), "m": np.zeros((1024, 10), "f")}
    nodes = [node("Conv", ["x", "w"], ["c"], pads=[1] * 4), node("Relu", ["c"], ["r"])]
    if batch == "N":
        constants |= {"first": [0], "rest": [-1]}
        nodes += [node("Shape", ["r"], ["s"]), node("Gather", ["s", "first"], ["n"])]
        nodes += [node("Concat", ["n", "rest"], ["flat"], axis=0)]
    else:
        constants["flat"] = [batch, 1024]
    nodes += [node("Reshape", ["r", "flat"], ["f"]), node("Gemm", ["f", "m"], ["y"], name="head")]
    return saved(tmp_path, nodes, [batch, 3, side, side], constants, **options)


@pytest.mark.parametrize("own_batch", ["N", 1, 4])
def test_a_file_is_predicted_at_any_batch_whatever_its_own(tmp_path, own_batch):
    path = classifier(tmp_path, own_batch)
    graph = capture_onnx(load_onnx(path), 32)
    assert [(one.operator.kind, one.operator.flops) for one in graph.nodes] == [
        ("convolution", 2 * 32 * 64 * 16 * 27),
        ("elementwise", 32 * 1024),
        ("matmul", 2 * 32 * 1024 * 10),
    ]
    assert [(edge.source, edge.target) for edge in graph.edges] == [(0, 1), (1, 2)]
    assert predict(path, gpus="T4", batch=32)[0].largest_batch > 100_000


def test_weights_in_another_file_are_not_needed(tmp_path):
    path = classifier(tmp_path, "N", save_as_external_data=True, location="weights.data")
    (tmp_path / "weights.data").unlink()
    assert predict(path, gpus="T4").parameters == pytest.approx(432 + 10240, abs=2)


def test_an_unknown_operator_is_costed_by_its_bytes_with_a_warning(tmp_path):
    path = saved(tmp_path, [node("Twist", ["x"], ["y"], domain="lab")], ["N", 2**20], {})
    with pytest.warns(UserWarning, match='"lab.Twist" is unknown'):
        (one,) = predict(path, gpus="A100", batch=1000)
    assert one.step_s == pytest.approx(2 * 4 * 1000 * 2**20 / 1555e9, rel=0.3)


@pytest.mark.parametrize(
    ("side", "shape", "cause"),
    [
        ("side", None, '"x" is Nx3xsidexside. Give the shape'),
        (8, "3x9x9", "one sample cannot be 3x9x9"),
        ("side", "3x9x9", r'node "head" \(Gemm\).*1296'),
    ],
)
def test_a_missing_or_wrong_input_shape_is_refused(tmp_path, side, shape, cause):
    with pytest.raises(BadInputError, match=cause):
        predict(classifier(tmp_path, "N", side), shape, "T4")


@pytest.mark.parametrize("length", [0, 300])
def test_a_file_that_is_cut_off_is_refused(tmp_path, length):
    classifier(tmp_path, "N")
    path = tmp_path / "model.onnx"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(BadInputError, match=r"model\.onnx: it is not a"):
        predict(path, gpus="T4")

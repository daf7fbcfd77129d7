"""The part of the Open Inference Protocol's gRPC messages that the generator needs.

They are in a pool of their own, since tritonclient and MLServer each claim the protocol's names
in the default one.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from wattshed.model.errors import BadInputError, MissingExtraError, located
from wattshed.model.text import counted
from wattshed.serve import tensors
from wattshed.serve.load import oip
from wattshed.serve.load.bodies import Body
from wattshed.serve.load.oip import InputSpec, Tensor
from wattshed.serve.load.workload import Workload, in_turn

try:
    from google.protobuf import (  # type: ignore[import-untyped, unused-ignore]
        descriptor_pb2,
        descriptor_pool,
        message,
        message_factory,
    )
except ModuleNotFoundError:
    raise MissingExtraError("serve", "protobuf") from None

METADATA = "/inference.GRPCInferenceService/ModelMetadata"
INFER = "/inference.GRPCInferenceService/ModelInfer"

# Each field's number, and its type. A star marks a list, and on the wire a map is a list of pairs.
_MESSAGES = {
    "Named": {"name": (1, "string")},
    "Tensor": {"name": (1, "string"), "datatype": (2, "string"), "shape": (3, "*int64")},
    "Metadata": {"inputs": (4, "*Tensor")},
    "Value": {
        "bool": (1, "bool"),
        "int": (2, "int64"),
        "str": (3, "string"),
        "float": (4, "double"),
    },
    "Parameter": {"key": (1, "string"), "value": (2, "Value")},
    "Infer": {
        "model_name": (1, "string"),
        "id": (3, "string"),
        "parameters": (4, "*Parameter"),
        "inputs": (5, "*Tensor"),
        "outputs": (6, "*Named"),
        "raw_input_contents": (7, "*bytes"),
    },
}


def metadata_request(model: str) -> bytes:
    return bytes(_message("Named")(name=model).SerializeToString())


def from_metadata(model: str, response: bytes) -> Workload:
    try:
        listed = _message("Metadata").FromString(response).inputs
    except message.DecodeError:
        listed = []
    inputs = oip.made_up([InputSpec(str(t.name), str(t.datatype), list(t.shape)) for t in listed])
    return Workload(INFER, in_turn([_infer_request(model, inputs, {})]), oip.description_of(inputs))


def from_bodies(model: str, bodies: Sequence[Body]) -> Workload:
    """They are written as for HTTP."""
    raw = []
    for body in bodies:
        inputs = oip.tensors_of(body)
        with located(body.place):
            raw.append(_infer_request(model, inputs, body.fields))
    return Workload(INFER, in_turn(raw), f"{counted(len(raw), 'request')} from a file")


def _infer_request(model: str, inputs: Sequence[Tensor], fields: dict[str, Any]) -> bytes:
    try:
        request = _message("Infer")(
            model_name=model,
            id=fields.get("id"),
            parameters=[
                {"key": key, "value": {type(value).__name__: value}}
                for key, value in (fields.get("parameters") or {}).items()
            ],
            inputs=[tensor.heading() for tensor in inputs],
            outputs=[{"name": output["name"]} for output in fields.get("outputs") or ()],
            raw_input_contents=[tensors.to_bytes(tensor.values) for tensor in inputs],
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadInputError(
            'gRPC needs "id" to be text, "parameters" to be plain values by name, and each of '
            '"outputs" to have a "name".'
        ) from None
    return bytes(request.SerializeToString())


@cache
def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


@cache
def _pool() -> Any:
    # Version 2 of the syntax writes a field even when it is false or 0, as a parameter needs.
    file = descriptor_pb2.FileDescriptorProto(name="load.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field_name, (number, spelled) in fields.items():
            field, kind = described.field.add(name=field_name, number=number), spelled.lstrip("*")
            field.label = field.LABEL_REPEATED if spelled[0] == "*" else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool

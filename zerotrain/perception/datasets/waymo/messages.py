"""The fields that we use of Waymo's scenario, map and motion_submission.proto, and of TensorFlow's example.proto.

The protobuf library builds the classes from this table, so no generated file ties the package to one of its versions.
Enums are declared as int32 and maps as lists of entries, which are the same on the wire.
"""

from functools import cache
from typing import Any

from zerotrain.errors import require

# message -> field -> (number, type). A type in brackets is repeated.
SCHEMA = {
    "Scenario": {
        "tracks": (2, "[Track]"),
        "scenario_id": (5, "bytes"),
        "dynamic_map_states": (7, "[DynamicMapState]"),
        "map_features": (8, "[MapFeature]"),
        "current_time_index": (10, "int32"),
        "tracks_to_predict": (11, "[RequiredPrediction]"),
    },
    "Track": {"id": (1, "int32"), "object_type": (2, "int32"), "states": (3, "[ObjectState]")},
    "ObjectState": {
        "center_x": (2, "double"),
        "center_y": (3, "double"),
        "heading": (8, "float"),
        "velocity_x": (9, "float"),
        "velocity_y": (10, "float"),
        "valid": (11, "bool"),
    },
    "RequiredPrediction": {"track_index": (1, "int32")},
    "DynamicMapState": {"lane_states": (1, "[TrafficSignalLaneState]")},
    "TrafficSignalLaneState": {"lane": (1, "int64"), "state": (2, "int32")},
    "MapFeature": {"id": (1, "int64"), "lane": (3, "LaneCenter")},
    "LaneCenter": {"type": (2, "int32"), "polyline": (8, "[MapPoint]")},
    "MapPoint": {"x": (1, "double"), "y": (2, "double")},
    "Submission": {
        "scenario_predictions": (1, "[ScenarioPredictions]"),
        "submission_type": (2, "int32"),
        "account_name": (3, "string"),
        "unique_method_name": (4, "string"),
        "authors": (5, "[string]"),
        "affiliation": (6, "string"),
        "description": (7, "string"),
        "method_link": (8, "string"),
        "uses_lidar_data": (9, "bool"),
        "uses_camera_data": (10, "bool"),
        "uses_public_model_pretraining": (11, "bool"),
        "num_model_parameters": (12, "string"),
        "public_model_names": (13, "[string]"),
    },
    "ScenarioPredictions": {"scenario_id": (1, "string"), "single_predictions": (2, "PredictionSet")},
    "PredictionSet": {"predictions": (1, "[ObjectPrediction]")},
    "ObjectPrediction": {"object_id": (1, "int32"), "trajectories": (2, "[ScoredTrajectory]")},
    "ScoredTrajectory": {"trajectory": (1, "Trajectory"), "confidence": (2, "float")},
    "Trajectory": {"center_x": (2, "[float]"), "center_y": (3, "[float]")},
    "Example": {"features": (1, "Features")},
    "Features": {"feature": (1, "[FeatureEntry]")},
    "FeatureEntry": {"key": (1, "string"), "value": (2, "Feature")},
    "Feature": {"bytes_list": (1, "BytesList"), "float_list": (2, "FloatList"), "int64_list": (3, "Int64List")},
    "BytesList": {"value": (1, "[bytes]")},
    "FloatList": {"value": (1, "[float]")},
    "Int64List": {"value": (1, "[int64]")},
}


class MalformedRecordError(Exception):
    """A payload with a sound checksum does not hold what it should. The message says what is wrong."""


class PastLimitError(Exception):
    """A record holds more than is read. The message says of what."""


def parse(name: str, payload: bytes) -> Any:
    """The payload as the message of that name."""
    decode_error = require("google.protobuf.message", "waymo").DecodeError
    try:
        return message_classes()[name].FromString(payload)
    except decode_error:
        raise MalformedRecordError(f"it does not parse as the message {name}") from None


@cache
def message_classes() -> dict[str, Any]:
    """The classes, by name. They live in a pool of their own, apart from any that TensorFlow registers."""
    descriptors = require("google.protobuf.descriptor_pb2", "waymo")
    kinds = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="waymo_motion.proto", syntax="proto2")
    for message_name, fields in SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind = declared.strip("[]")
            label = kinds.LABEL_OPTIONAL if kind == declared else kinds.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if kind in SCHEMA:
                field.type = kinds.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            if declared == "[float]":
                field.options.packed = True
    return require("google.protobuf.message_factory", "waymo").GetMessages([file])

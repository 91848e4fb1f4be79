"""From the payload of a Scenario or tf.Example record to a Scene."""

from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from zerotrain.perception.datasets.waymo.messages import MalformedRecordError, PastLimitError, parse
from zerotrain.perception.datasets.waymo.scene import CURRENT, FUTURE_STEPS, STEPS, Lane, Scene, Signal
from zerotrain.perception.limits import MAX_ID, MAX_LANE_METRES, MAX_MAP_FEATURES, MAX_NUMBER, MAX_TARGETS, MAX_TRACKS

# One row of a state table, as each kind of record names it.
SCENARIO_STATE = ("center_x", "center_y", "velocity_x", "velocity_y", "heading", "valid")
EXAMPLE_STATE = ("x", "y", "velocity_x", "velocity_y", "bbox_yaw", "valid")

BIKE_LANE = 3
LANE_TYPES = (0, 1, 2, BIKE_LANE)  # the road samples' other types are painted lines, edges and signs
SIGNALS = {**dict.fromkeys((1, 2, 4, 5, 7, 8), Signal.STOP), **dict.fromkeys((3, 6), Signal.GO)}


def decode_scenario(payload: bytes) -> Scene:
    """Read a Scenario. Steps that it lacks, like the test split's future, are not valid."""
    scenario = parse("Scenario", payload)
    if not scenario.tracks:
        raise MalformedRecordError("it has no tracks")
    _check_count(len(scenario.tracks), MAX_TRACKS, "tracks")
    _check_count(len(scenario.map_features), MAX_MAP_FEATURES, "map features")
    now = scenario.current_time_index
    first = max(now - CURRENT, 0)
    states = np.zeros((len(scenario.tracks), STEPS, len(SCENARIO_STATE)))
    for table, track in zip(states, scenario.tracks, strict=True):
        if not 0 <= now < len(track.states):
            raise MalformedRecordError(f"its current step is {now}, and a track has {len(track.states)} states")
        rows = _table(track.states[first : now + 1 + FUTURE_STEPS], SCENARIO_STATE)
        table[CURRENT - (now - first) :][: len(rows)] = rows

    light_of_lane = {}
    if now < len(scenario.dynamic_map_states):
        light_of_lane = {light.lane: light.state for light in scenario.dynamic_map_states[now].lane_states}
    lanes = []
    for feature in scenario.map_features:
        if feature.lane.polyline:
            points = _table(feature.lane.polyline, ("x", "y"))
            lanes.append(_lane(points, feature.lane.type, light_of_lane.get(feature.id, 0)))
    object_type = np.array([track.object_type for track in scenario.tracks])
    targets = [required.track_index for required in scenario.tracks_to_predict]
    scene = _scene(scenario.scenario_id, states, object_type, targets, lanes)
    return replace(scene, track_ids=np.array([track.id for track in scenario.tracks]))


def decode_example(payload: bytes) -> Scene:
    """Read a tf.Example. The numbers of agents and road samples differ by release, so they come from the record."""
    features = _Features(payload)
    object_type = features.integers("state/type")
    agents = len(object_type)
    _check_count(agents, MAX_TRACKS, "tracks")
    states = np.zeros((agents, STEPS, len(EXAMPLE_STATE)))
    periods = {"past": states[:, :CURRENT], "current": states[:, CURRENT : CURRENT + 1]}
    if "state/future/valid" in features.by_name:
        periods["future"] = states[:, CURRENT + 1 :]
    for period, table in periods.items():
        for column, name in enumerate(EXAMPLE_STATE):
            table[..., column] = features.array(f"state/{period}/{name}", table.shape[:2])
    targets = np.flatnonzero(features.array("state/tracks_to_predict", (agents,)) > 0).tolist()
    scene = _scene(features.text("scenario/id"), states, object_type, targets, _example_lanes(features))
    if "state/id" not in features.by_name:
        return scene
    return replace(scene, track_ids=features.integers("state/id", (agents,)))


class _Features:
    """A tf.Example's features, turned into arrays on demand."""

    def __init__(self, payload: bytes) -> None:
        self.by_name = {entry.key: entry.value for entry in parse("Example", payload).features.feature}

    def array(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        feature = self._feature(name)
        values = np.array(feature.float_list.value or feature.int64_list.value)
        # Some bit patterns of NaN would warn at each later cast.
        if values.dtype.kind == "f":
            values[np.isnan(values)] = np.nan
        if shape is None:
            return values
        if values.size != np.prod(shape):
            raise MalformedRecordError(f"its feature {name} has {values.size} values, not {np.prod(shape)}")
        return values.reshape(shape)

    def integers(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Waymo stores them as floats, and a submission as int32."""
        values = self.array(name, shape)
        if not ((values > -(2**31)) & (values < 2**31)).all():
            raise MalformedRecordError(f"its feature {name} holds a number that does not fit 32 bits")
        return values.astype(np.int64)

    def text(self, name: str) -> bytes:
        values = self._feature(name).bytes_list.value
        if len(values) != 1:
            raise MalformedRecordError(f"its feature {name} has {len(values)} texts, not 1")
        return values[0]

    def _feature(self, name: str) -> Any:
        if name not in self.by_name:
            raise MalformedRecordError(f"it has no feature {name}")
        return self.by_name[name]


def _example_lanes(features: _Features) -> list[Lane]:
    ids = features.array("roadgraph_samples/id")
    types = features.array("roadgraph_samples/type", ids.shape)
    points = features.array("roadgraph_samples/xyz", (len(ids), 3))[:, :2].astype(np.float64)
    valid = features.array("roadgraph_samples/valid", ids.shape) > 0
    on_lanes = np.flatnonzero(valid & np.isin(types, LANE_TYPES))
    on_lanes = on_lanes[np.argsort(ids[on_lanes], kind="stable")]
    _, firsts = np.unique(ids[on_lanes], return_index=True)
    _check_count(len(firsts), MAX_MAP_FEATURES, "lanes")

    lit_lanes = features.array("traffic_light_state/current/id")
    lights = features.array("traffic_light_state/current/state", lit_lanes.shape)
    seen = features.array("traffic_light_state/current/valid", lit_lanes.shape) > 0
    light_of_lane = dict(zip(lit_lanes[seen], lights[seen], strict=True))
    return [
        _lane(points[rows], types[rows[0]], light_of_lane.get(ids[rows[0]], 0))
        for rows in np.split(on_lanes, firsts)
        if len(rows)
    ]


def _table(messages: Iterable[Any], fields: tuple[str, ...]) -> np.ndarray:
    return np.fromiter(map(attrgetter(*fields), messages), dtype=(np.float64, len(fields)))


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise PastLimitError(f"{count:,} {what}, and the limit is {most:,}")


def _check_numbers(values: np.ndarray, holder: str) -> None:
    if not (np.abs(values) <= MAX_NUMBER).all():
        raise MalformedRecordError(f"{holder} holds a number that is not finite, or past the limit of {MAX_NUMBER:g}")


def _lane(points: np.ndarray, lane_type: int, light: int) -> Lane:
    _check_numbers(points, "a lane")
    return Lane(points, for_bikes=bool(lane_type == BIKE_LANE), signal=SIGNALS.get(light, Signal.NONE))


def _scene(name: bytes, states: np.ndarray, object_type: np.ndarray, targets: list[int], lanes: list[Lane]) -> Scene:
    valid = states[..., -1] > 0
    states[~valid] = 0
    _check_numbers(states, "a valid state")
    _check_count(len(name), MAX_ID, "bytes in its id")
    _check_count(len(targets), MAX_TARGETS, "tracks to predict")
    # Lanes are cut into pieces of one length, so two far points would cost as much as a large map.
    metres = sum(np.hypot(*np.diff(lane.points, axis=0).T).sum() for lane in lanes)
    _check_count(round(metres), MAX_LANE_METRES, "metres of lanes")
    for track in targets:
        if not 0 <= track < len(states):
            raise MalformedRecordError(f"it asks for track {track}, and has {len(states)} tracks")
        if not valid[track, CURRENT]:
            raise MalformedRecordError(f"it asks for track {track}, which has no valid state at the current step")
    return Scene(
        id=name.decode(errors="replace"),
        position=states[..., 0:2],
        velocity=states[..., 2:4],
        heading=states[..., 4],
        valid=valid,
        object_type=object_type.astype(np.int64),
        targets=targets,
        lanes=lanes,
    )

"""Writes records byte by byte, sharing no code or library with the reader."""

import struct

import numpy as np


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def framed(payload):
    def checked(data):
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def write_shard(path, payloads):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(framed, payloads)))
    return path


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def integer(number, value):
    return varint(number << 3) + varint(int(value))


def double(number, value):
    return varint(number << 3 | 1) + struct.pack("<d", value)


def single(number, value):
    return varint(number << 3 | 5) + struct.pack("<f", value)


def nested(number, *parts):
    return varint(number << 3 | 2) + varint(sum(map(len, parts))) + b"".join(parts)


def scenario(name="scene", tracks=None, targets=(0,), now=10, lanes=(), lights=()):
    """A track is (type, rows of x, y, vx, vy, heading, valid); a lane (id, type, points); a light (lane, state)."""
    parts = [nested(5, name.encode()), integer(10, now)]
    for kind, rows in tracks or [(1, [(0, 0, 0, 0, 0, 1)] * 11)]:
        states = [
            nested(3, double(2, x), double(3, y), single(8, yaw), single(9, vx), single(10, vy), integer(11, valid))
            for x, y, vx, vy, yaw, valid in rows
        ]
        parts.append(nested(2, integer(2, kind), *states))
    for lane, kind, points in lanes:
        polyline = [nested(8, double(1, x), double(2, y)) for x, y in points]
        parts.append(nested(8, integer(1, lane), nested(3, integer(2, kind), *polyline)))
    if lights:
        parts += [nested(7)] * now
        parts.append(nested(7, *(nested(1, integer(1, lane), integer(2, state)) for lane, state in lights)))
    return b"".join(parts + [nested(11, integer(1, track)) for track in targets])


def example_features(name, tracks, targets, lanes, lights):
    """The same content as a tf.Example's features, with one padded road sample and light."""
    states = np.array([rows for _, rows in tracks], float)
    samples = [(lane, kind, (x, y, 0.0), 1) for lane, kind, points in lanes for x, y in points]
    ids, kinds, points, valid = zip(*samples, (lanes[0][0], 2, (-1.0,) * 3, 0), strict=True)
    features = {
        "scenario/id": name.encode(),
        "state/type": np.array([kind for kind, _ in tracks], float),
        "state/tracks_to_predict": np.isin(range(len(tracks)), targets).astype(int),
        "roadgraph_samples/id": ids,
        "roadgraph_samples/type": kinds,
        "roadgraph_samples/xyz": points,
        "roadgraph_samples/valid": valid,
        "traffic_light_state/current/id": [lane for lane, _ in lights] + [lanes[0][0]],
        "traffic_light_state/current/state": [state for _, state in lights] + [-1],
        "traffic_light_state/current/valid": [1] * len(lights) + [0],
    }
    for period, table in zip(("past", "current", "future"), np.split(states, [10, 11], axis=1), strict=True):
        if table.size:
            for column, key in enumerate(("x", "y", "velocity_x", "velocity_y", "bbox_yaw")):
                features[f"state/{period}/{key}"] = table[..., column]
            features[f"state/{period}/valid"] = table[..., 5].astype(int)
    return features


def example(features):
    def feature(values):
        if isinstance(values, bytes):
            return nested(1, nested(1, values))
        values = np.ravel(values)
        if values.dtype.kind == "f":
            return nested(2, nested(1, values.astype("<f4").tobytes()))
        return nested(3, nested(1, *map(varint, values.tolist())))

    return nested(1, *(nested(1, nested(1, k.encode()), nested(2, feature(v))) for k, v in features.items()))

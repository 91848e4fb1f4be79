"""The submission against motion_submission.proto, read with no code or library of the writer's."""

import struct
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.perception.datasets.waymo.records import scenario, write_shard
from tests.quick import quick
from zerotrain.errors import InputError
from zerotrain.perception.metrics.motion import MotionMetrics
from zerotrain.recipes.motion import MotionTransformer, WaymoMotion


def fields(content):
    """A message's values by field number."""
    found = defaultdict(list)
    at = 0

    def varint():
        nonlocal at
        end = next(i for i in range(at, len(content)) if content[i] < 128) + 1
        value = sum((byte & 127) << 7 * i for i, byte in enumerate(content[at:end]))
        at = end
        return value

    while at < len(content):
        number, kind = divmod(varint(), 8)
        size = {0: lambda: 0, 2: varint, 5: lambda: 4}[kind]()
        found[number].append(content[at : (at := at + size)] if kind else varint())
    return found


def scenes_of(path):
    """By scenario and object, pairs of a confidence and a path."""

    def scored(message):
        path = fields(message[1][0])
        return struct.unpack("<f", message[2][0])[0], np.stack([np.frombuffer(path[n][0], "<f4") for n in (2, 3)], 1)

    return {
        scene[1][0].decode(): {
            one[1][0]: [scored(fields(message)) for message in one[2]] for one in map(fields, fields(scene[2][0])[1])
        }
        for scene in map(fields, fields(path.read_bytes())[1])
    }


@pytest.mark.parametrize("records", ["scenario", "tf_example"])
def test_the_true_future_comes_back_in_the_world_at_steps_15_to_90(samples, tmp_path, records):
    data = WaymoMotion(str(samples("waymo")), "validation", records)
    batch = data.collate([data[0]])
    scene = data.scenes[0]
    details = dict(account_name="me@example.org", unique_method_name="ours", num_model_parameters="2M")
    metric = MotionMetrics(details)
    truth = {"trajectories": batch["future"][:, None], "scores": torch.ones(len(scene.targets), 1)}
    metric.write(metric.process(truth, batch), tmp_path)
    (objects,) = scenes_of(tmp_path / "submission.binproto").values()
    assert list(objects) == scene.track_ids[scene.targets].tolist() != scene.targets
    for track, ((confidence, path),) in zip(scene.targets, objects.values(), strict=True):
        valid = scene.valid[track, 15::5]
        np.testing.assert_allclose(path[valid], scene.position[track, 15::5][valid], atol=2e-3)
        assert confidence == 1 and path.shape == (16, 2)
    with tarfile.open(tmp_path / "submission.tar.gz") as archive:
        header = fields(archive.extractfile("submission.binproto").read())
    assert [header[n] for n in (2, 3, 4, 9, 10, 11, 12)] == [
        [1],
        [b"me@example.org"],
        [b"ours"],
        [0],
        [0],
        [0],
        [b"2M"],
    ]


@pytest.mark.parametrize(
    "inputs", ["download", "test", "download/scenario/testing", "download/scenario/testing/a.tfrecord"]
)
def test_the_test_split_which_has_no_futures(tmp_path, inputs):
    tracks = [(1, [(100 * track, step, 0, 10, np.pi / 2, 1) for step in range(11)]) for track in range(2)]
    write_shard(tmp_path / "download/scenario/testing/a.tfrecord", [scenario(name, tracks, [1]) for name in "abc"])
    torch.save(MotionTransformer(width=8, depth=1).state_dict(), tmp_path / "weights.pth")
    flags = ["--out", "out", "--data-root", "download", "--cfg-options", "model.width=8", "model.depth=1"]
    flags += ["evaluation.batch_size=1", "--nproc", 2, "--draw"] if inputs == "download" else []
    done = quick("predict", "motion/waymo", "weights.pth", inputs, *flags, cwd=tmp_path)
    scenes = scenes_of(tmp_path / "out/submission.binproto")
    assert list(scenes) == list("abc") and "also asks for account_name" in done.stdout
    (modes,) = scenes["c"].values()
    assert len(modes) == 6 and sum(confidence for confidence, _ in modes) == pytest.approx(1)
    assert all(np.hypot(*(path[0] - [100, 10])) < 30 for _, path in modes)
    assert (tmp_path / "out/pictures/c.png").exists() == (inputs == "download")


def test_an_unknown_detail_is_named():
    with pytest.raises(InputError, match="acount_name"):
        MotionMetrics(dict(acount_name="me"))


def test_some_of_a_splits_shards_give_forecasts_but_no_submission(tmp_path, cache):
    tracks = [(1, [(0, step, 0, 10, np.pi / 2, 1) for step in range(11)])]
    shards = [tmp_path / f"scenario/testing/testing.tfrecord-0000{number}-of-00002" for number in range(2)]

    def written(inputs):
        data = WaymoMotion.for_inputs(inputs, root="", split="test", records="scenario", max_agents=2, max_lanes=2)
        batch = data.collate([data[0]])
        metric = MotionMetrics()
        out = Path(tempfile.mkdtemp(dir=tmp_path))
        metric.write(metric.process(MotionTransformer(width=8, depth=1).predict(batch), batch), out)
        assert list(scenes_of(next(out.glob("*.binproto")))) == ["a"]
        return sorted(path.name for path in out.iterdir())

    write_shard(shards[0], [scenario("a", tracks, [0])])
    with torch.no_grad():
        assert written(tmp_path) == ["forecasts.binproto"]
        write_shard(shards[1], [scenario("b", tracks, [0])])
        assert written(tmp_path) == ["submission.binproto", "submission.tar.gz"]
        assert written(shards[0]) == ["forecasts.binproto"]

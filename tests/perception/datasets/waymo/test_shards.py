import numpy as np
import pytest

from tests.perception.datasets.waymo.records import scenario, write_shard
from zerotrain.errors import InputError
from zerotrain.perception.datasets.waymo import WaymoScenes


def test_the_real_scenario_gives_the_known_answers(samples):
    (scene,) = WaymoScenes(samples("waymo"), "validation")
    assert (scene.id, len(scene.position), len(scene.lanes)) == ("637f20cafde22ff8", 83, 199)
    assert scene.targets == [72, 43, 42]
    assert scene.position.dtype == scene.lanes[0].points.dtype == np.float64
    errors = []
    for track in scene.targets:
        last = np.flatnonzero(scene.valid[track])[-1]
        held = scene.position[track, 10] + scene.velocity[track, 10] * (last - 10) / 10
        errors.append(np.linalg.norm(held - scene.position[track, last]))
    assert errors == pytest.approx([1.7321, 4.7246, 9.6084], abs=1e-4)


@pytest.mark.parametrize(("records", "tracks"), [("scenario", 83), ("tf_example", 128)])
def test_real_cars_drive_forwards_along_the_real_lanes(samples, records, tracks):
    (scene,) = WaymoScenes(samples("waymo"), "validation", records)
    assert scene.position.shape == (tracks, 91, 2)
    moving = scene.valid[:, 9:12].all(axis=1) & (scene.object_type == 1) & (np.hypot(*scene.velocity[:, 10].T) > 3)
    assert moving.sum() > 5
    position = scene.position[moving]
    velocity = scene.velocity[moving, 10]
    assert np.median(np.linalg.norm((position[:, 11] - position[:, 9]) / 0.2 - velocity, axis=1)) < 0.5
    assert np.cos(np.arctan2(velocity[:, 1], velocity[:, 0]) - scene.heading[moving, 10]).min() > 0.95
    points = np.concatenate([lane.points for lane in scene.lanes])
    assert np.median(np.linalg.norm(position[:, 10, None] - points, axis=-1).min(axis=1)) < 1
    assert max(np.hypot(*np.diff(lane.points, axis=0).T).max(initial=0) for lane in scene.lanes) < 0.51


@pytest.mark.parametrize(("held", "asked"), [("scenario", "tf_example"), ("tf_example", "scenario")])
def test_the_other_kind_of_record_names_the_way_out(samples, held, asked):
    with pytest.raises(InputError, match=f'tfrecord-00000-of-00001: the record at offset 0 .* records="{held}"'):
        WaymoScenes(samples("waymo") / held, "validation", asked)[0]


@pytest.mark.parametrize("folder", ["scenario/training", "uncompressed/scenario/training", "training"])
def test_a_partial_download_is_read_in_order_without_its_litter(tmp_path, caplog, folder):
    folder = tmp_path / "data [v1]" / folder
    write_shard(folder / "training.tfrecord-00007-of-01000", [scenario("c")])
    write_shard(folder / "training.tfrecord-00002-of-01000", [scenario("a"), scenario("b")])
    for litter in ("._training.tfrecord-00002-of-01000", "training.tfrecord-00008-of-01000_.gstmp", "LICENSE"):
        (folder / litter).write_text("not a shard")
    assert [scene.id for scene in WaymoScenes(tmp_path / "data [v1]")] == ["a", "b", "c"]
    assert "2 of the split's 1000 shards" in caplog.text


def test_a_wrong_folder_split_or_kind_says_what_was_expected(tmp_path):
    with pytest.raises(InputError, match=r"absent holds no .* scenario/training/training.tfrecord.*--data-root"):
        WaymoScenes(tmp_path / "absent")
    write_shard(tmp_path / "scenario/validation/validation.tfrecord-00000-of-00001", [scenario()])
    with pytest.raises(InputError, match=r"split 'val'.*It has scenario/validation"):
        WaymoScenes(tmp_path, "val")
    with pytest.raises(InputError, match="scenario, tf_example"):
        WaymoScenes(tmp_path, records="example")

import hashlib
import json
import shutil

import numpy as np
import pytest

from zerotrain.errors import InputError
from zerotrain.perception.datasets import nuscenes
from zerotrain.perception.datasets.nuscenes import NUSCENES, list_scans, val_scenes

TRAINVAL = "v1.0-trainval"


def write_download(root, version=TRAINVAL):
    """Three scenes of two samples in the published schema, with a sweep and a picture beside each labelled scan."""
    tables = {"scene": [], "sample": [], "sample_data": [], "lidarseg": []}
    for number in (553, 103, 61):
        scene = f"scene{number}"
        tables["scene"].append(dict(token=scene, name=f"scene-{number:04d}", log_token="log", nbr_samples=2))
        for time in (2, 1):
            token = f"{number}_{time}"
            tables["sample"].append(dict(token=f"sample{token}", timestamp=time, prev="", next="", scene_token=scene))
            scan = f"samples/LIDAR_TOP/{token}.pcd.bin"
            labels = f"lidarseg/{version}/{token}_lidarseg.bin"
            for kind, name in [("sweep", "sweeps/LIDAR_TOP/a.pcd.bin"), ("", scan), ("cam", "samples/CAM_BACK/a.jpg")]:
                record = dict(token=kind + token, sample_token=f"sample{token}", timestamp=time, filename=name)
                tables["sample_data"].append(dict(record, is_key_frame=kind != "sweep", width=0, height=0))
            tables["lidarseg"].append(dict(token=token, sample_data_token=token, filename=labels))
            for name, content in [(scan, np.ones((32, 5), np.float32)), (labels, np.arange(32, dtype=np.uint8))]:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                content.tofile(root / name)
    (root / version).mkdir()
    for name, records in tables.items():
        (root / version / f"{name}.json").write_text(json.dumps(records, indent=0))


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROTRAIN_CACHE", str(tmp_path / "cache"))
    write_download(tmp_path / "nuscenes")
    return tmp_path / "nuscenes"


def ids(root, split, version=TRAINVAL):
    return [files.id for files in list_scans(root, split, version)]


def test_the_validation_scenes_are_the_devkits():
    names = sorted(val_scenes(TRAINVAL))
    assert len(names) == 150
    # The digest of the sorted `val` list in nuscenes-devkit 1.2.0.
    assert hashlib.sha256(" ".join(names).encode()).hexdigest().startswith("d3693b41245bb2a3")


def test_each_version_has_its_own_split_in_scene_and_time_order(root):
    assert (ids(root, "train"), ids(root, "val")) == (["61_1", "61_2"], ["103_1", "103_2", "553_1", "553_2"])
    write_download(root, "v1.0-mini")
    assert ids(root, "train", "v1.0-mini") == ["61_1", "61_2", "553_1", "553_2"]
    assert ids(root, "val", "v1.0-mini") == ["103_1", "103_2"]


def test_all_32_raw_ids_map_to_the_benchmarks_classes(root):
    labels = NUSCENES.read(list_scans(root, "train", TRAINVAL)[0])[1]
    assert labels[:16].tolist() == [0, 0, 7, 7, 7, 0, 7, 0, 0, 1, 0, 0, 8, 0, 2, 3]
    assert labels[16:].tolist() == [3, 4, 5, 0, 0, 6, 9, 10, 11, 12, 13, 14, 15, 0, 16, 0]


def test_real_scans_give_the_known_counts(root, samples):
    small, full = list_scans(root, "train", TRAINVAL)
    real_full, real_small = sorted(samples("nuscenes").glob("samples/LIDAR_TOP/*.bin"))
    shutil.copyfile(real_small, small.scan)
    shutil.copyfile(next(samples("nuscenes").glob("lidarseg/*/*.bin")), small.labels)
    labels = NUSCENES.read(small)[1].tolist()
    assert {label: labels.count(label) for label in labels} == {4: 2, 11: 15, 14: 1, 15: 12, 16: 1, 0: 9}
    shutil.copyfile(real_full, full.scan)
    full.labels.write_bytes(bytes(34_688))
    assert NUSCENES.read(full)[0].shape == (34_688, 4)


def test_tables_are_read_once_until_they_change(root, monkeypatch):
    before = ids(root, "train")
    with monkeypatch.context() as patch:
        patch.setattr(nuscenes, "_read_table", None)
        assert ids(root, "train") == before
    table = root / TRAINVAL / "lidarseg.json"
    table.write_text(json.dumps(json.loads(table.read_text())[:-1]), encoding="utf-8-sig")
    assert ids(root, "train") == ["61_2"]


def test_a_partial_download_warns_and_an_absent_one_stops(root, caplog):
    (root / "samples/LIDAR_TOP/61_1.pcd.bin").unlink()
    assert ids(root, "train") == ["61_2"]
    assert "only 1 of its 2 train scans" in caplog.text
    shutil.rmtree(root / "samples")
    with pytest.raises(InputError, match="none is in"):
        ids(root, "train")


@pytest.mark.parametrize("table", nuscenes.TABLES)
@pytest.mark.parametrize("content", [None, b"", b'[{"token": "a', b"\xff\x00\x80", b"null", b"[1]", b'[{"token": 1}]'])
def test_a_bad_table_is_named(root, table, content):
    path = root / TRAINVAL / f"{table}.json"
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=rf"{table}\.json.*Unpack"):
        ids(root, "train")


@pytest.mark.parametrize("table", ["scene", "sample", "sample_data"])
def test_a_token_that_leads_nowhere_is_named(root, table):
    (root / TRAINVAL / f"{table}.json").write_text("[]")
    with pytest.raises(InputError, match=rf"{table}\.json has no record '\w*553"):
        ids(root, "train")


def test_an_unknown_label_id_split_or_version_is_refused(root):
    files = list_scans(root, "train", TRAINVAL)[0]
    files.labels.write_bytes(bytes([32] * 32))
    with pytest.raises(InputError, match=r"61_1_lidarseg.bin holds unknown label ids, such as \[32\]"):
        NUSCENES.read(files)
    for split, version in [("test", TRAINVAL), ("val", "v1.0-test")]:
        with pytest.raises(InputError, match="has labels for"):
            ids(root, split, version)

import numpy as np
import pytest

from zerotrain.errors import InputError
from zerotrain.perception.datasets.semantickitti import SEMANTICKITTI, list_scans

POINTS = np.arange(16, dtype=np.float32).reshape(4, 4)
RAW = np.array([40, 252 + (7 << 16), 99, 81], np.uint32)


def write_scan(root, sequence="08", frame="000000"):
    for folder, suffix, content in [("velodyne", "bin", POINTS), ("labels", "label", RAW)]:
        path = root / "sequences" / sequence / folder / f"{frame}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        content.tofile(path)


@pytest.fixture
def files(tmp_path):
    write_scan(tmp_path)
    return list_scans(tmp_path, "val")[0]


def test_a_real_scan_gives_the_known_counts(samples):
    train, val = (list_scans(samples("semantickitti"), split) for split in ("train", "val"))
    assert [files.id for files in train] == ["00_000000", "00_000001", "01_000000", "05_000000"]
    assert [files.id for files in val] == ["08_000000", "08_000009"]
    points, labels = SEMANTICKITTI.read(train[0])
    counts = dict(zip(SEMANTICKITTI.classes, np.bincount(labels, minlength=20)[1:], strict=True))
    lane_markings = np.sum(np.fromfile(train[0].labels, np.uint32) == 60)
    assert points.shape == (124_668, 4)
    assert (counts["road"] - lane_markings, counts["car"], counts["motorcyclist"]) == (34_228, 4_234, 88)


def test_instance_numbers_are_dropped_and_moving_classes_merged(files):
    points, labels = SEMANTICKITTI.read(files)
    np.testing.assert_array_equal(points, POINTS)
    assert labels.tolist() == [9, 1, 0, 19]


def test_nan_points_are_dropped_with_their_labels_and_counted(files, caplog):
    points = POINTS.copy()
    points[0, 1] = np.nan
    points[2, 3] = np.inf
    points.tofile(files.scan)
    points, labels = SEMANTICKITTI.read(files)
    np.testing.assert_array_equal(points, POINTS[[1, 3]])
    assert labels.tolist() == [1, 19]
    assert str(files.scan) in caplog.text
    assert " 2 " in caplog.text


@pytest.mark.parametrize(
    ("which", "content", "expected"),
    [
        ("scan", b"", "float32"),
        ("scan", POINTS.tobytes()[:-3], "float32"),
        ("scan", POINTS.tobytes()[:-16], "one uint32 for each point"),
        ("scan", np.ones((4, 5), np.float32).tobytes(), "float32"),
        ("labels", b"", "one uint32 for each point"),
        ("labels", RAW.tobytes()[:-1], "one uint32 for each point"),
        ("labels", RAW.astype(np.int64).tobytes(), "one uint32 for each point"),
        ("labels", np.array([40, 9, 9, 300], np.uint32).tobytes(), r"unknown label ids, such as \[9, 300\]"),
        ("labels", None, "a download of their own"),
    ],
)
def test_a_bad_file_is_named_with_the_expected_layout(files, which, content, expected):
    path = getattr(files, which)
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=expected) as error:
        SEMANTICKITTI.read(files)
    assert str(path) in str(error.value)


def test_the_archives_own_folder_is_found_and_absent_sequences_are_named(tmp_path, caplog):
    for sequence, frame in [("10", "000001"), ("10", "._000001"), ("00", "000002"), ("08", "000000"), ("11", "000000")]:
        write_scan(tmp_path / "dataset", sequence, frame)
    assert [files.id for files in list_scans(tmp_path, "train")] == ["00_000002", "10_000001"]
    assert "01, 02, 03, 04, 05, 06, 07, 09" in caplog.text


def test_a_wrong_root_or_split_says_what_is_expected(tmp_path):
    with pytest.raises(InputError, match=r"sequences/00/velodyne.*--data-root"):
        list_scans(tmp_path, "train")
    with pytest.raises(InputError, match="'train', 'val'"):
        list_scans(tmp_path, "test")

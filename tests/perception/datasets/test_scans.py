import numpy as np
import pytest

from zerotrain.errors import InputError
from zerotrain.perception.datasets.scans import check_scan, finite_rows, read_scan


def scan(columns, rows=600):
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 1, (rows, columns))
    points[:, :3] = rng.uniform([0, -40, -2], [70, 40, 1], (rows, 3))
    return points.astype(np.float32)


@pytest.mark.parametrize("columns", [4, 5])
def test_a_sound_scan_is_read_as_written(tmp_path, columns):
    scan(columns).tofile(tmp_path / "a.bin")
    check_scan(tmp_path / "a.bin", columns)
    np.testing.assert_array_equal(read_scan(tmp_path / "a.bin", columns), scan(columns))


@pytest.mark.parametrize("reader", [read_scan, check_scan])
@pytest.mark.parametrize(
    ("content", "columns", "cause"),
    [
        (None, 4, "Cannot read"),
        (b"", 4, "is empty"),
        (scan(4).tobytes()[:-6], 4, "cut short"),
        (scan(5, 601).tobytes(), 4, "another number of columns"),
        (scan(5).tobytes(), 4, "does not seem to have 4 columns"),
        (scan(3).tobytes(), 4, "does not seem to have 4 columns"),
        (scan(6).tobytes(), 4, "does not seem to have 4 columns"),
        (scan(4).tobytes(), 5, "does not seem to have 5 columns"),
        (scan(4).astype(np.float64).tobytes(), 4, "does not seem to have 4 columns"),
    ],
    ids=["missing", "empty", "cut", "5", "5-divides", "3-divides", "6-divides", "4-as-5", "float64"],
)
def test_a_bad_scan_is_named_with_the_layout(tmp_path, reader, content, columns, cause):
    path = tmp_path / "bad scan.bin"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause) as error:
        reader(path, columns)
    assert str(path) in str(error.value)
    assert f"{columns} float32 values" in str(error.value)


def test_a_real_scan_with_a_fifth_column_is_refused(samples, tmp_path):
    points = read_scan(samples("kitti") / "training/velodyne/000000.bin", 4)
    assert len(points) == 115_384
    np.pad(points, ((0, 0), (0, 1))).tofile(tmp_path / "five.bin")
    with pytest.raises(InputError, match="does not seem to have 4 columns"):
        check_scan(tmp_path / "five.bin", 4)


def test_points_that_are_not_finite_are_counted_once(tmp_path, caplog):
    points = scan(4)
    points[3, 0] = np.nan
    points[7, 3] = np.inf
    for _ in range(2):
        assert np.flatnonzero(~finite_rows(points, tmp_path / "a.bin")).tolist() == [3, 7]
    assert caplog.text.count("dropped 2 of 600 points") == 1

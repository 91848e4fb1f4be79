import base64
import contextlib
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.perception.datasets.lidar_files import FORMATS, pcd_bytes, save_scan
from zerotrain.errors import InputError
from zerotrain.perception.datasets.clouds import CloudReader, files_by_name

POINTS = np.random.default_rng(0).uniform([-40, -40, -2, 0], [40, 40, 1, 1], (60, 4)).astype(np.float32)
XYZI = "FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nPOINTS {}\nDATA {}\n"
# Written by pypcd4 1.5.1, which compresses with liblzf. It has literal runs, and short, long and far copies.
PACKED = XYZI.format(150, "binary_compressed").encode() + base64.b64decode(
    "TwAAAGAJAAABAABAAAGAPyAFAEAgAiADAIAgA0AA4P8T4f8X4icbACAiR+D/A+H/B+E7B+C/AAGAv+C9AwEAwOC+A0AAJwdm90AA4P8L4f8H4SoHAYA/"
)


def npy(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


def read(folder, name, content, **settings):
    (folder / name).write_bytes(content)
    CloudReader(**settings).check(folder / name)
    return CloudReader(**settings).read(folder / name)


@given(st.sampled_from(FORMATS), st.integers(1, 60))
def test_every_format_gives_the_points_as_written(tmp_path_factory, kind, count):
    points = CloudReader().read(save_scan(POINTS[:count], tmp_path_factory.mktemp("scans"), "1.5 a", kind))
    np.testing.assert_array_equal(points, POINTS[:count], strict=True)


def test_a_file_that_liblzf_compressed(tmp_path):
    n = np.arange(150)
    expected = np.column_stack([n % 5, np.full(150, 2.5), -(n // 50), n % 3 / 2])
    np.testing.assert_array_equal(read(tmp_path, "a.pcd", PACKED), expected)


@given(st.integers(0, 86), st.integers(0, 255))
def test_a_changed_byte_of_compressed_data_gives_a_cloud_or_a_message(tmp_path_factory, place, value):
    content = bytearray(PACKED)
    content[-1 - place] = value
    with contextlib.suppress(InputError), np.errstate(invalid="ignore"):
        assert len(read(tmp_path_factory.mktemp("scans"), "a.pcd", content)) <= 150


@pytest.mark.parametrize(
    ("name", "content", "settings", "intensity"),
    [
        ("a.bin", np.pad(POINTS, ((0, 0), (0, 1))).tobytes(), dict(columns=5), 1),
        ("a.bin", POINTS[:, :3].tobytes(), dict(columns=3), 0),
        ("a.BIN", POINTS.tobytes(), dict(max_intensity=4), 0.25),
        ("a.npy", npy(POINTS[:, :3]), {}, 0),
        ("a.npy", npy(np.asfortranarray(np.pad(POINTS, ((0, 0), (0, 2))), dtype=">f8")), {}, 1),
        ("a.npy", npy(np.rec.fromarrays(POINTS.T[::-1], names="reflectivity,z,y,x").reshape(6, 10)), {}, 1),
        ("a.pcd", b"\xef\xbb\xbf" + pcd_bytes(POINTS, "ascii").replace(b"\n", b"\r\n") + b"\r\n", {}, 1),
        ("a.pcd", pcd_bytes(np.vstack([POINTS, [[np.nan] * 4]]), "ascii"), {}, 1),
        ("a.pcd", pcd_bytes(POINTS, "binary").replace(b"normal ring", b"_ _") + bytes(100), {}, 1),
        ("a.pcd", pcd_bytes(POINTS, "binary").replace(b"intensity", b"rgb"), {}, 0),
    ],
    ids=["five", "three", "scaled", "xyz", "wide-fp64", "records", "windows", "nan", "padded", "colour"],
)
def test_scans_as_other_programs_write_them(tmp_path, name, content, settings, intensity):
    np.testing.assert_array_equal(read(tmp_path, name, content, **settings), POINTS * [1, 1, 1, intensity])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *(("a.pcd", pcd_bytes(POINTS, kind)[:-9], "does not hold the 60 points") for kind in FORMATS[2:]),
        ("a.pcd", b"", "no line for FIELDS"),
        ("a.pcd", POINTS.tobytes(), "no line for FIELDS"),
        ("a.pcd", XYZI.format(0, "ascii").encode(), "holds no points"),
        ("a.pcd", XYZI.format(1, "zip").encode(), "its DATA is 'zip'"),
        ("a.pcd", XYZI.format("many", "ascii").encode(), "do not describe a table"),
        ("a.pcd", XYZI.format(1, "ascii").replace("F F F F", "F F F").encode(), "do not describe a table"),
        ("a.pcd", PACKED.replace(b"POINTS 150", b"POINTS 1500000"), "does not hold"),
        ("a.pcd", PACKED.replace(b"POINTS 150", b"POINTS 15000000000"), "limit for a lidar scan"),
        ("a.pcd", pcd_bytes(POINTS, "binary").replace(b" x y ", b" range y "), "Expected x, y and z"),
        ("a.npy", npy(POINTS)[:-9], "Cannot read"),
        ("a.npy", b"", "Cannot read"),
        ("a.npy", npy(POINTS, np.savez), "Cannot read"),
        ("a.npy", npy(np.array({"points": POINTS})), "Cannot read"),
        ("a.npy", npy(POINTS.T), r"shape \(4, 60\)"),
        ("a.npy", npy(POINTS.ravel()), r"shape \(240,\)"),
        ("a.npy", npy(POINTS[:0]), "holds no points"),
        ("a.ply", b"ply", r"ends in \.bin, \.npy, \.pcd"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_scan_is_named_by_the_check(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause) as error:
        CloudReader().check(tmp_path / name)
    assert str(tmp_path / name) in str(error.value)


def test_a_bad_number_in_a_text_scan_is_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.pcd.*'1,5'"):
        read(tmp_path, "a.pcd", XYZI.format(1, "ascii").encode() + b"1,5 2 3 4")


def test_two_scans_of_one_name_are_refused(tmp_path):
    for name in ("a.bin", "._a.bin", "a.txt"):
        (tmp_path / name).touch()
    assert files_by_name(tmp_path) == {"a": tmp_path / "a.bin"}
    (tmp_path / "a.pcd").touch()
    with pytest.raises(InputError, match="both the frame a"):
        files_by_name(tmp_path)

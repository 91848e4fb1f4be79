"""A file's paths stay in its folder, and a small file costs little. Each costly case runs under a cap."""

import os
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as masks

from tests.capped import capped
from tests.perception.datasets import lidar_files
from tests.perception.datasets.coco_files import HEIGHT, WIDTH, box, read_instances
from tests.perception.datasets.fuzzing import POINTS, framed
from tests.perception.datasets.test_coco_tools import export
from tests.perception.datasets.test_nuscenes import TRAINVAL, write_download
from tests.perception.datasets.waymo import records
from zerotrain.errors import InputError
from zerotrain.perception import limits
from zerotrain.perception.datasets import nuscenes
from zerotrain.perception.datasets.clouds import CloudReader
from zerotrain.perception.datasets.coco import read_picture
from zerotrain.perception.datasets.coco.parsing import read_categories
from zerotrain.perception.datasets.coco.pictures import upright_size
from zerotrain.perception.datasets.kitti import Kitti
from zerotrain.perception.datasets.kitti.camera import read_camera
from zerotrain.perception.datasets.kitti.labels import Objects, read_objects
from zerotrain.perception.datasets.kitti.plain_labels import read_boxes, write_frame
from zerotrain.perception.datasets.kitti.scene import Scene
from zerotrain.perception.datasets.kitti.splits import read_listing
from zerotrain.perception.datasets.lidar_folder import LidarFolder
from zerotrain.perception.datasets.point_labels import ScanPaths
from zerotrain.perception.datasets.semantickitti import SEMANTICKITTI
from zerotrain.perception.datasets.waymo import WaymoScenes
from zerotrain.perception.metrics.coco import MaskAP
from zerotrain.perception.metrics.kitti import score_folders
from zerotrain.recipes.motion.views import make_sample

LINE = "20 0.5 -0.9 4 1.6 1.5 0.3 Car"


def refusal(function, *arguments):
    with pytest.raises(InputError) as error:
        capped(function, *arguments, mib=256)
    return str(error.value)


@pytest.mark.parametrize(
    "name", ["../a.png", "..\\a.png", "%2e%2e/a.png", "day/../../a.png", "x?d=../a.png", "{}/a.png"]
)
def test_a_picture_outside_the_folder_is_never_read(tmp_path, name):
    file, folder = export(tmp_path / "images", ["../a.png", "day/b.png"], [{"file_name": name.format(tmp_path)}])
    with pytest.raises(InputError, match=r"result\.json lists.*outside that folder"):
        read_instances(file, folder)
    Image.new("L", (WIDTH, HEIGHT), 7).save(folder / "a.png")
    assert read_picture(folder, read_instances(file, folder)[1][0]).getpixel((0, 0)) == (7, 7, 7)


def test_pictures_and_their_folders_may_be_links(tmp_path):
    names = [{"file_name": name} for name in ("a.png", "day/b.png")]
    file, store = export(tmp_path / "store", ["a.png", "day/b.png"], names)
    (tmp_path / "links").mkdir()
    for name in ("a.png", "day"):
        (tmp_path / "links" / name).symlink_to(store / name)
    folder = tmp_path / "images"
    folder.symlink_to(tmp_path / "links")
    assert [read_picture(folder, image).getpixel((0, 0))[0] for image in read_instances(file, folder)[1]] == [0, 1]


@pytest.mark.parametrize(
    ("old", "new", "table"),
    [
        ("samples/LIDAR_TOP/61_1", "../61_1", "sample_data"),
        ("samples/LIDAR_TOP/61_1", "..\\\\61_1", "sample_data"),
        ("samples/LIDAR_TOP/61_1", "/61_1", "sample_data"),
        ("samples/LIDAR_TOP/61_1", "\\u0000", "sample_data"),
        (f"lidarseg/{TRAINVAL}/61_1", "lidarseg/../../61_1", "lidarseg"),
        (f"lidarseg/{TRAINVAL}/61_1", "\\ud800", "lidarseg"),
        ('61_1"', '../../61_1"', "sample_data"),
        ('61_1"', "x" * 300 + '"', "sample_data"),
    ],
    ids=lambda value: value[:20],
)
def test_a_nuscenes_table_cannot_lead_out_of_the_root_or_the_results(tmp_path, old, new, table):
    write_download(tmp_path)
    for path in (tmp_path / TRAINVAL).iterdir():
        path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"{table}\.json (names|has the)"):
        nuscenes.list_scans(tmp_path, "train", TRAINVAL)


def test_nuscenes_folders_may_be_links(tmp_path):
    write_download(tmp_path / "store")
    (tmp_path / "root").mkdir()
    for path in (tmp_path / "store").iterdir():
        (tmp_path / "root" / path.name).symlink_to(path)
    scans = nuscenes.list_scans(tmp_path / "root", "train", TRAINVAL)
    assert [len(nuscenes.NUSCENES.read(files)[0]) for files in scans] == [32, 32]


@pytest.mark.parametrize("name", ["../../outside/points/a", "../labels/a", "{}/outside/points/a.npy"])
def test_a_list_names_only_the_folders_own_scans(tmp_path, name):
    for root in ("outside", "data"):
        lidar_files.plain_frame(tmp_path / root, "a", [("Car", (9, 0, 0, 4, 2, 1, 0))])
    (tmp_path / "data/ImageSets").mkdir()
    (tmp_path / "data/ImageSets/train.txt").write_text(name.format(tmp_path))
    with pytest.raises(InputError, match=r"train\.txt names the frame"):
        LidarFolder(str(tmp_path / "data"))


def point_labels(path):
    return SEMANTICKITTI.read(ScanPaths("a", lidar_files.save_scan(POINTS, path.parent, "a", "bin"), path))


def nuscenes_table(path):
    return nuscenes.check_categories(path.parent)


FILES = [
    ("a.json", limits.COCO_FILE, read_categories),
    ("a.png", limits.PICTURE, upright_size),
    ("category.json", limits.NUSCENES_TABLE, nuscenes_table),
    *((name, limits.SCAN, CloudReader().read) for name in ("a.bin", "a.npy", "a.pcd")),
    ("a.label", limits.POINT_LABELS, point_labels),
    ("kitti.txt", limits.BOX_FILE, read_objects),
    ("plain.txt", limits.BOX_FILE, read_boxes),
    ("calib.txt", limits.CALIBRATION, lambda path: read_camera(path, (9, 9))),
    ("train.txt", limits.FRAME_LIST, lambda path: list(read_listing(path))),
]


@pytest.mark.parametrize(("name", "limit", "read"), FILES, ids=[name for name, *_ in FILES])
def test_a_file_past_its_limit_or_with_no_end_is_not_read(tmp_path, name, limit, read):
    path = tmp_path / name
    path.touch()
    os.truncate(path, limit.size + 16)
    assert f"{path} takes {limit.size + 16:,} bytes, and the limit for {limit.kind}" in refusal(read, path)
    if read is not nuscenes_table:
        path.unlink()
        os.mkfifo(path)
        assert f"{path} is not a plain file" in refusal(read, path)


@pytest.mark.parametrize("table", [*nuscenes.TABLES, "category"])
def test_deeply_nested_json_is_named(tmp_path, table):
    write_download(tmp_path)
    path = tmp_path / TRAINVAL / f"{table}.json"
    path.write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(InputError, match=rf"{table}\.json is nested"):
        nuscenes.check_categories(path.parent)
        nuscenes.list_scans(tmp_path, "train", TRAINVAL)
    with pytest.raises(InputError, match=rf"{table}\.json is nested"):
        read_categories(path)


def coco_with(root, segmentations, side=None, **entry):
    size = {"width": side, "height": side} if side else {}
    annotations = [{"image_id": 0, "category_id": 0, "segmentation": each, **entry} for each in segmentations]
    return export(root, ["a.png"], [{"file_name": "a.png", **size}], annotations)


def scores_of(file, folder, contour):
    categories, (image,) = read_instances(file, folder)
    found = {"labels": torch.tensor([0]), "scores": torch.ones(1), "contours": torch.tensor(contour).view(1, -1, 2)}
    records = MaskAP().process([found], {"truth": [image.to_json(categories)]})
    return MaskAP().compute(records), records[0]


@pytest.mark.parametrize(
    ("segmentations", "side", "reason"),
    [
        (
            [{"size": [60_000] * 2, "counts": [5, 5, 60_000**2 - 10]}],
            60_000,
            "its size is 60000 x 60000, and the limit",
        ),
        ([{"size": [60_000] * 2, "counts": "55"}], None, "its RLE has size"),
        ([[box(-99_000, -99_000, 99_000, 99_000) * 3]], None, "pixels long, and the limit"),
        ([[box(0, 0, 10**400, 9)]], None, "too large"),
        ([[box(0, 0, 9, 9)[:6]]] * 20_001, None, "more than 20,000 objects"),
    ],
    ids=["image", "mask", "outline", "number", "objects"],
)
def test_a_coco_file_that_claims_too_much_is_named(tmp_path, segmentations, side, reason):
    message = refusal(read_instances, *coco_with(tmp_path, segmentations, side))
    assert "result.json, " in message and reason in message


def test_a_mask_costs_by_its_runs_and_not_by_the_size_that_is_claimed(tmp_path):
    side = 11_000
    corners = {"size": [side, side], "counts": [0, 1, side**2 - 2, 1]}
    files = coco_with(tmp_path, [corners] * 300 + [[box(1, 1, 9, 9), box(20, 1, 29, 9)]], side)
    _, record = capped(scores_of, *files, box(0.0, 0, 9, 9), mib=384)
    assert [masks.area(truth["segmentation"]) for truth in record["truths"]] == [2] * 300 + [8 * 8 + 9 * 8]


def test_polygons_far_beyond_the_picture_cost_no_more_than_near_ones(tmp_path):
    files = coco_with(tmp_path, [[box(-99_000, 8, 99_000, 40)]] * 1000)
    _, record = capped(scores_of, *files, box(-1e9, -1e9, 1e9, 1e9) * 63, mib=384)
    assert masks.area(record["results"][0]["segmentation"]) == WIDTH * HEIGHT
    assert {int(masks.area(truth["segmentation"])) for truth in record["truths"]} == {WIDTH * 32}


@pytest.mark.parametrize("area", [-400, float("nan"), 1e30])
def test_an_object_with_an_impossible_area_is_still_scored(tmp_path, area):
    scores, _ = scores_of(*coco_with(tmp_path, [[box(4, 4, 24, 24)]], area=area), box(4.0, 4, 24, 24))
    assert scores["AP"] == scores["APs"] == pytest.approx(1)
    assert "APl" not in scores


@pytest.mark.parametrize(("name", "reason"), [("\ud800", "surrogates"), ("x" * 1001, "limit")], ids=["half", "long"])
def test_a_category_whose_name_cannot_be_shown_is_named(tmp_path, name, reason):
    file, _ = export(tmp_path, [], [{"file_name": "a.png"}], categories=[{"id": 1, "name": name}])
    with pytest.raises(InputError, match=rf"categories\[0\]: .*{reason}"):
        read_categories(file)


def claim_size(path, width, height):
    """Changes only the header of a PNG."""
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize(
    ("size", "reason"),
    [
        ((60_000, 60_000), "too large"),
        ((13_000, 13_000), "too large"),
        ((200_000, 1), "too large"),
        ((11_000, 11_000), "are for 64 x 48"),
    ],
)
def test_a_picture_is_judged_by_its_header(tmp_path, size, reason):
    (image,) = read_instances(*export(tmp_path, ["a.png"], [{"file_name": "a.png"}]))[1]
    claim_size(tmp_path / "a.png", *size)
    message = refusal(read_picture, tmp_path, image)
    assert "a.png" in message and reason in message


def test_a_cameras_picture_has_the_same_limit(tmp_path):
    lidar_files.rig_frame(tmp_path / "training")
    claim_size(tmp_path / "training/image_2/000000.png", 60_000, 60_000)
    assert "000000.png is too large" in refusal(Kitti, str(tmp_path))


def test_postscript_is_not_run(tmp_path):
    Image.new("L", (WIDTH, HEIGHT)).save(tmp_path / "a.png", "EPS")
    with pytest.raises(InputError, match=r"a\.png is a PostScript program"):
        upright_size(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("fields", "points", "encoding"),
    [
        ("SIZE 1 1 1\nTYPE U U U", 10**8, "binary_compressed"),
        ("SIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 500000000", 1, "ascii"),
        ("SIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 60000", 2000, "ascii"),
        ("SIZE 4 4 4\nTYPE F F 04,", 1, "binary"),
        ("SIZE 4 4 4\nTYPE F F F", 10**400, "binary"),
    ],
    ids=["unpacked", "count", "rows", "type", "points"],
)
def test_a_pcd_header_sizes_no_array(tmp_path, fields, points, encoding):
    body = (
        b"1 2 3\n" * 1999 + b"1 " * 60_002
        if encoding == "ascii"
        else struct.pack("<II", 2**22, 3 * 10**8) + bytes(2**22)
    )
    (tmp_path / "a.pcd").write_bytes(f"FIELDS x y z\n{fields}\nPOINTS {points}\nDATA {encoding}\n".encode() + body)
    assert "a.pcd" in refusal(CloudReader().read, tmp_path / "a.pcd")


@pytest.mark.parametrize("kind", lidar_files.FORMATS)
def test_a_point_that_is_marked_with_a_vast_number_is_dropped(tmp_path, kind):
    points = POINTS.copy()
    points[3, 0] = points[5, 3] = np.finfo(np.float32).max
    read = CloudReader().read(lidar_files.save_scan(points, tmp_path, "a", kind))
    np.testing.assert_array_equal(read, np.delete(POINTS, [3, 5], axis=0))


@pytest.mark.parametrize("field", ["S4", "4f4", "c8"])
def test_a_record_arrays_axes_must_be_numbers(tmp_path, field):
    np.save(tmp_path / "a.npy", np.zeros(5, [("x", "f4"), ("y", "f4"), ("z", field)]))
    with pytest.raises(InputError, match=r"field z of the scan .*a\.npy"):
        CloudReader().check(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{LINE}\n" * 2001, "more than 2,000 objects"),
        (LINE + "x" * 100, "limit of 100 characters"),
        ("1 " * 2**20, "limit of 10,000 characters"),
        (LINE.replace("20", "1e39"), "past the limit"),
        (LINE.replace("1.6", "1e-60"), "not positive"),
    ],
    ids=["objects", "name", "line", "far", "thin"],
)
def test_a_label_file_that_holds_too_much_is_named(tmp_path, text, reason):
    (tmp_path / "a.txt").write_text(text)
    message = refusal(read_boxes, tmp_path / "a.txt")
    assert "a.txt" in message and reason in message


def write_folders(root, labels, results):
    for folder, lines in {"labels": labels, "results": results}.items():
        (root / folder).mkdir()
        (root / folder / "a.txt").write_text("\n".join(lines))
    return root / "labels", root / "results", None, False


def test_the_fullest_frame_is_scored_without_holding_every_pair(tmp_path):
    lines = [f"{x * 9} {y * 9} 0 4 2 1 0 Car" for x in range(100) for y in range(100)]
    folders = write_folders(tmp_path, lines[:2000], [f"{line} {-place}" for place, line in enumerate(lines[1000:])])
    scores = capped(score_folders, *folders, mib=384, seconds=60)
    assert scores["Car/3d/all/recall"] == 50
    assert scores["Car/3d/all/R40"] == pytest.approx(50)


def test_results_cannot_name_any_number_of_classes(tmp_path):
    folders = write_folders(tmp_path, [LINE], [f"{LINE}{number} 1" for number in range(10_000)])
    assert "10,001 classes, and the limit is 500" in refusal(score_folders, *folders)


def test_many_boxes_are_tested_against_a_scan_in_groups():
    boxes = np.array([[9 * place, 0, 0, 4, 2, 1, 0] for place in range(500)], np.float32)
    scene = Scene(np.tile(boxes[:, :4], (40, 1)), boxes, np.full(500, "Car"))
    group_indices = capped(lambda: np.nonzero(scene.points_in(boxes))[1], mib=256)
    assert group_indices.tolist() == list(range(500)) * 40


@pytest.mark.parametrize("name", ["traffic cone", "Car\nCar", "#1"])
def test_a_class_that_would_break_a_result_line_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot stand in a line"):
        write_frame(Objects.of([name], np.ones((1, 15))), tmp_path, "a", has_camera=True)


def first_sample(path):
    return make_sample(WaymoScenes(path, anywhere=True)[0], 8, 8)


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (records.scenario(lanes=[(1, 2, [(0, 0), (1e9, 0)])]), "1,000,000,000 metres of lanes"),
        (records.scenario(lanes=[(1, 2, [(0, 0), (1e300, 0)])]), "past the limit"),
        (records.scenario() + records.nested(2) * 10**6, "1,000,001 tracks"),
        (records.scenario() + records.nested(8) * 10**5, "100,000 map features"),
        (records.scenario(targets=[0] * 10**4), "10,000 tracks to predict"),
        (records.scenario("x" * 5000), "5,000 bytes in its id"),
    ],
    ids=["long lane", "far lane", "tracks", "features", "targets", "id"],
)
def test_a_scenario_that_holds_too_much_is_named(tmp_path, payload, reason):
    (tmp_path / "a.tfrecord").write_bytes(framed(payload))
    message = refusal(first_sample, tmp_path / "a.tfrecord")
    assert "a.tfrecord: the record at offset 0" in message and reason in message


def test_a_record_past_the_limit_is_not_read(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(framed(bytes(limits.WAYMO_RECORD.size + 1)))
    assert "limit for a Waymo record" in refusal(first_sample, tmp_path / "a.tfrecord")

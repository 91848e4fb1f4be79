"""Damages valid files at random, and reads them. Each must give a sound value, or an error that names the file.

For a longer run than the tests make: python -m tests.perception.datasets.fuzzing SECONDS [READER ...]
"""

import itertools
import json
import os
import random
import struct
import warnings

import google_crc32c
import numpy as np
import torch
from PIL import ExifTags, Image

from tests.fuzzing import damaged_bytes, damaged_json, damaged_text, damaged_value, fuzz
from tests.perception.datasets import coco_files, lidar_files
from tests.perception.datasets.test_nuscenes import TRAINVAL, write_download
from tests.perception.datasets.waymo import records
from zerotrain.errors import InputError
from zerotrain.perception.datasets import nuscenes
from zerotrain.perception.datasets.clouds import CloudReader
from zerotrain.perception.datasets.coco import CocoImage, read_picture
from zerotrain.perception.datasets.coco.parsing import parse_instances
from zerotrain.perception.datasets.coco.pictures import PICTURE_SUFFIXES, upright_size
from zerotrain.perception.datasets.kitti.camera import read_camera, read_road
from zerotrain.perception.datasets.kitti.labels import read_objects
from zerotrain.perception.datasets.kitti.plain_labels import read_boxes
from zerotrain.perception.datasets.point_labels import ScanPaths
from zerotrain.perception.datasets.semantickitti import SEMANTICKITTI
from zerotrain.perception.datasets.waymo import WaymoScenes
from zerotrain.perception.metrics.coco import MaskAP
from zerotrain.perception.metrics.kitti.protocol import average_precisions
from zerotrain.perception.ops.normals import scrambled_normals, surface_normals
from zerotrain.recipes.e2ec.contours import make_targets
from zerotrain.recipes.motion.views import make_sample

POINTS = lidar_files.points_in((10, 0, 0, 4, 2, 1.5, 0.3), count=24)
BOX = np.array([[20, 0, -1, 4, 1.6, 1.5, 0.3]], np.float32)


def assert_finite(*arrays):
    assert all(np.isfinite(np.asarray(array)).all() for array in arrays)


def scans(name, content, head=None):
    def reader(folder):
        def case(rng):
            yield folder / name, damaged_text(content, rng, head) if rng.random() < 0.5 else damaged_bytes(content, rng)
            CloudReader().check(folder / name)
            points = CloudReader().read(folder / name)
            assert points.shape[1] == 4
            assert_finite(np.square(points))

        return case

    return reader


def pcd(encoding):
    content = lidar_files.pcd_bytes(POINTS, encoding)
    return scans("a.pcd", content, None if encoding == "ascii" else content.index(b"DATA") + 10)


def npy(folder):
    return scans("a.npy", lidar_files.save_scan(POINTS, folder, "a", "npy").read_bytes(), 70)(folder)


def point_labels(folder):
    files = ScanPaths("a", folder / "a.bin", folder / "a.label")
    valid = {files.scan: POINTS.tobytes(), files.labels: np.full(len(POINTS), 10, "<u4").tobytes()}

    def case(rng):
        for path, content in valid.items():
            path.write_bytes(content)
        path = rng.choice(list(valid))
        yield path, damaged_bytes(valid[path], rng)
        points, labels = SEMANTICKITTI.read(files)
        assert len(points) == len(labels)
        assert set(labels.tolist()) <= set(range(20))
        assert_finite(np.square(points), scrambled_normals(points[:, :3]))
        if rng.random() < 0.02:
            assert_finite(surface_normals(points[:, :3]))

    return case


def labels(read, line):
    def reader(folder):
        def case(rng):
            scored = rng.random() < 0.5
            yield folder / "a.txt", damaged_text(2 * (line + (b" 0.9\n" if scored else b"\n")), rng)
            objects = read(folder / "a.txt", scored)
            assert_finite(np.square(objects.upright_boxes.astype(np.float32)))
            assert_finite(list(average_precisions([(objects, objects)], ["Car"], None, read is read_objects).values()))

        return case

    return reader


def calibration(folder):
    lidar_files.rig_frame(folder, picture=None)
    files = [folder / "calib" / "000000.txt", folder / "plane.txt"]
    valid = {files[0]: files[0].read_bytes(), files[1]: b"# Plane\nWidth 4\nHeight 1\n0.01 -1 0.02 1.7\n"}
    objects = read_objects(folder / "label_2" / "000000.txt")

    def case(rng):
        for path, content in valid.items():
            path.write_bytes(content)
        path = rng.choices(files, [3, 1])[0]
        yield path, damaged_text(valid[path], rng)
        camera = read_camera(files[0], (1920, 1200))
        found = camera.objects(BOX, np.array(["Car"]), np.ones(1))
        assert_finite(np.square(camera.lidar_boxes(objects)), np.square(camera.prepare(POINTS)), found.values)
        if path == files[1]:
            assert_finite(np.square(read_road(path, camera).astype(np.float32)))

    return case


def framed(payload):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def waymo(kind):
    def payload(rng):
        def number(usual):
            return rng.choice([1e7, 1e19, 3e38, -1e9, float("nan"), 0.5]) if rng.random() < 0.02 else usual

        row = [number(value) for value in (1.0, 2.0, 3.0, 0.0, 0.1)] + [1]
        tracks = [(1, [row] * 11), (2, [(5, 5, 0, 0, 0, 1)] * 11)]
        lanes = [(7, 2, [(number(0), 0), (number(30), 1), (60, number(2))])]
        if kind == "scenario":
            return records.scenario("a", tracks, [0], lanes=lanes, lights=[(7, 4)])
        features = records.example_features("a", tracks, [0], lanes, [(7, 4)])
        if rng.random() < 0.5:
            key = rng.choice(list(features))
            shape = np.shape(features[key])
            features[key] = rng.choice([b"a", [], np.full(shape, np.nan), np.full(shape, 1e30), np.full(shape, 2**62)])
        return records.example(features)

    def reader(folder):
        def case(rng):
            content = payload(rng)
            if rng.random() < 0.6:
                content = damaged_bytes(content, rng)
            shard = damaged_bytes(framed(content), rng) if rng.random() < 0.1 else framed(content)
            yield folder / "a.tfrecord", shard
            scenes = WaymoScenes(folder / "a.tfrecord", records=kind, anywhere=True)
            try:
                for index in range(len(scenes)):
                    sample = make_sample(scenes[index], 8, 8)
                    assert_finite(*(np.square(values) for view in sample.views for values in view.values()))
                    assert all(-(2**31) <= track < 2**31 for track in sample.track_ids)
            finally:
                # The next shard may have this one's size and time.
                scenes.index.path.unlink()

        return case

    return reader


def coco(folder):
    file, pictures = coco_files.write_coco(folder)
    valid = file.read_bytes()
    metric = MaskAP()
    square = torch.tensor(coco_files.box(4.0, 4, 24, 24)).view(1, 4, 2)
    found = {"labels": torch.zeros(1, dtype=torch.long), "scores": torch.ones(1), "contours": square}

    def case(rng):
        content = json.loads(valid)
        # Most damage elsewhere is refused before it reaches a mask.
        entry = rng.choice(content["annotations"])
        entry["segmentation"] = damaged_value(entry["segmentation"], rng)
        yield file, damaged_json(valid, rng) if rng.random() < 0.5 else json.dumps(content).encode()
        categories, images, summary = parse_instances(file, pictures, None)
        " ".join([summary, *categories.values()]).encode()
        for image in images:
            read_picture(pictures, image)
            outlines = [(0, part) for item in image.objects for part in item.outlines]
            assert_finite(*make_targets(outlines, image.width, image.height).values())
        truths = [image.to_json(categories) for image in images]
        results = metric.process([found] * len(images), {"truth": truths})
        assert_finite(list(metric.compute(results).values()))

    return case


def pictures(folder):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.XResolution] = 72
    exif[ExifTags.Base.Make] = "camera"
    valid = {}
    for suffix in PICTURE_SUFFIXES:
        path = folder / f"a{suffix}"
        Image.new("RGB", (8, 6)).save(path, exif=exif)
        valid[path] = path.read_bytes()

    def case(rng):
        path = rng.choice(list(valid))
        yield path, damaged_bytes(valid[path], rng)
        width, height = upright_size(path)
        if width * height < 2**20:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                picture = read_picture(folder, CocoImage(1, path.name, height, width, []))
            assert picture.size == (width, height)

    return case


def nuscenes_tables(folder):
    write_download(folder)
    (folder / TRAINVAL / "category.json").write_text(
        json.dumps([{"index": 17, "name": "vehicle.car"}, {"index": 24, "name": "flat.driveable_surface"}])
    )
    valid = {path: path.read_bytes() for path in sorted((folder / TRAINVAL).iterdir())}
    times = itertools.count()

    def case(rng):
        for path, content in valid.items():
            path.write_bytes(content)
        path = rng.choice(list(valid))
        yield path, damaged_json(valid[path], rng)
        # The index is cached by the tables' sizes and times.
        os.utime(folder / TRAINVAL / "scene.json", (0, next(times)))
        nuscenes.check_categories(folder / TRAINVAL)
        for files in nuscenes.list_scans(folder, "val", TRAINVAL):
            assert files.scan.resolve().is_relative_to(folder)
            assert files.labels.resolve().is_relative_to(folder)
            nuscenes.NUSCENES.read(files)
        for scan in nuscenes.list_inputs(None, folder, "val", TRAINVAL)[0]:
            assert (folder / scan.result).resolve().is_relative_to(folder / "lidarseg/val")
            (folder / scan.result.name).touch()

    return case


READERS = {
    "pcd_ascii": pcd("ascii"),
    "pcd_binary": pcd("binary"),
    "pcd_compressed": pcd("binary_compressed"),
    "npy": npy,
    "point_labels": point_labels,
    "kitti_labels": labels(read_objects, b"Car 0 0 0.1 800 620 1100 760 1.5 1.6 4 0.5 1.7 20 -1.8"),
    "plain_labels": labels(read_boxes, b"20 0.5 -0.9 4 1.6 1.5 0.3 Car"),
    "calibration": calibration,
    "scenario": waymo("scenario"),
    "tf_example": waymo("tf_example"),
    "coco": coco,
    "pictures": pictures,
    "nuscenes": nuscenes_tables,
}
# Their files name other files, so an error may rightly be about one of those.
NAME_OTHERS = ("coco", "nuscenes")


def outcome(name, case, seed, folder):
    """It is "read" or "refused". Any other outcome raises."""
    steps = case(random.Random(seed))
    path, content = next(steps)
    path.write_bytes(content)
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            next(steps, None)
    except InputError as error:
        if str(folder if name in NAME_OTHERS else path) not in str(error):
            raise
        return "refused"
    return "read"


if __name__ == "__main__":
    fuzz(READERS, outcome)

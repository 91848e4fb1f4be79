"""nuScenes-lidarseg (Caesar et al., 2020) as downloaded, read from its JSON tables without the devkit."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zerotrain.cache import built_once, stamps
from zerotrain.errors import InputError
from zerotrain.perception.datasets.point_labels import LabelFormat, ScanFiles

log = logging.getLogger(__name__)

NUSCENES = LabelFormat(
    name="nuScenes-lidarseg",
    columns=5,
    dtype="u1",
    classes={
        "barrier": (9,),
        "bicycle": (14,),
        "bus": (15, 16),
        "car": (17,),
        "construction_vehicle": (18,),
        "motorcycle": (21,),
        "pedestrian": (2, 3, 4, 6),
        "traffic_cone": (12,),
        "trailer": (22,),
        "truck": (23,),
        "driveable_surface": (24,),
        "other_flat": (25,),
        "sidewalk": (26,),
        "terrain": (27,),
        "manmade": (28,),
        "vegetation": (30,),
    },
    ignored=(0, 1, 5, 7, 8, 10, 11, 13, 19, 20, 29, 31),
)

# The official validation scenes, as runs of scene numbers. A version's other scenes are its training split.
# The numbers are those of nuscenes-devkit 1.2.0, utils/splits.py (Motional, Apache License 2.0).
VAL_SCENES = {
    "v1.0-trainval": "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 "
    "770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073",
    "v1.0-mini": "103 916",
}
# The text fields that are used, by table.
TABLES = {
    "scene": ("token", "name"),
    "sample": ("token", "scene_token"),
    "sample_data": ("token", "sample_token", "filename"),
    "lidarseg": ("sample_data_token", "filename"),
}
UNPACK = "Unpack the nuScenes metadata, its lidar scans and then nuScenes-lidarseg, all of one version, into one folder"


def val_scenes(version: str) -> set[str]:
    """The names of a version's validation scenes."""
    runs = [[int(end) for end in run.split("-")] for run in VAL_SCENES[version].split()]
    return {f"scene-{number:04d}" for run in runs for number in range(run[0], run[-1] + 1)}


def list_scans(root: Path, split: str, version: str) -> list[ScanFiles]:
    """The labelled scans of a split, by scene and time. The download comes in parts, so absent scans only warn."""
    if version not in VAL_SCENES or split not in ("train", "val"):
        raise InputError(
            f"nuScenes-lidarseg has labels for the splits 'train' and 'val' of the versions {list(VAL_SCENES)}, "
            f"not for split={split!r} of version={version!r}."
        )
    held_out = val_scenes(version)
    listed = [
        ScanFiles(token, root / scan, root / labels)
        for scene, scan, labels, token in _cached_index(root / version)
        if (scene in held_out) == (split == "val")
    ]
    present = [files for files in listed if files.scan.exists()]
    if not present:
        raise InputError(
            f"The tables in {root / version} list {len(listed):,} labelled {split} scans, and none is in "
            f"{root / 'samples' / 'LIDAR_TOP'}. {UNPACK}."
        )
    if len(present) < len(listed):
        log.warning("%s holds only %d of its %d %s scans. Using those.", root, len(present), len(listed), split)
    return present


def _cached_index(folder: Path) -> list[list[str]]:
    """The full sample_data table is over a gigabyte, so one rank reads it, once."""
    paths = [folder.resolve() / f"{table}.json" for table in TABLES]
    if absent := [path.name for path in paths if not path.is_file()]:
        raise InputError(
            f"{folder} lacks the nuScenes tables {', '.join(absent)}. {UNPACK}, and give that with --data-root. "
            f"The data set's `version` key picks one of {list(VAL_SCENES)}."
        )

    def write(path: Path) -> None:
        log.info("Indexing the nuScenes tables in %s.", folder)
        path.write_text(json.dumps(_join_tables(folder)))

    return json.loads(built_once("nuscenes", stamps(paths), ".json", write).read_bytes())


def _join_tables(folder: Path) -> list[list[str]]:
    """A sorted row per labelled scan: its scene's name, its file (named by time), its label file and its token."""
    labels = _read_table(folder, "lidarseg")
    tables = {name: _read_table(folder, name) for name in ("scene", "sample")}
    tables["sample_data"] = _read_table(folder, "sample_data", wanted=labels.__contains__)

    def follow(table: str, token: str) -> tuple[str, ...]:
        if token not in tables[table]:
            raise InputError(f"{folder / table}.json has no record {token!r}, which another table names. {UNPACK}.")
        return tables[table][token]

    rows = []
    for token, (label_file,) in labels.items():
        sample, scan_file = follow("sample_data", token)
        (scene,) = follow("sample", sample)
        (name,) = follow("scene", scene)
        rows.append([name, scan_file, label_file, token])
    return sorted(rows)


def _read_table(
    folder: Path, table: str, wanted: Callable[[str], bool] = lambda token: True
) -> dict[str, tuple[str, ...]]:
    """Map a table's first field to its other fields. Records are cut down as they are parsed, to save memory."""
    path, fields = folder / f"{table}.json", TABLES[table]
    layout = f"It should be a JSON list of records, each with the text fields {', '.join(fields)}. {UNPACK}."

    def cut(record: dict[str, Any]) -> tuple[Any, ...]:
        values = tuple(map(record.get, fields))
        if not all(isinstance(value, str) for value in values):
            raise InputError(f"{path} has a record with {dict(zip(fields, values, strict=True))}. {layout}")
        return values if wanted(record[fields[0]]) else ()

    try:
        records = json.loads(path.read_bytes(), object_hook=cut)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. {layout}") from None
    if not isinstance(records, list) or not all(isinstance(record, tuple) for record in records):
        raise InputError(f"{path} is not a nuScenes table. {layout}")
    return {record[0]: record[1:] for record in records if record}

"""nuScenes-lidarseg (Caesar et al., 2020) as downloaded, read from its JSON tables without the devkit."""

import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import inside, read_json
from zerotrain.perception.datasets.listing import files_in
from zerotrain.perception.datasets.point_labels import LabelFormat, ScanPaths, ScanToLabel
from zerotrain.perception.limits import MAX_ID, NUSCENES_TABLE
from zerotrain.perception.sample_files import sample_file
from zerotrain.utils.cache import built_once, stamps
from zerotrain.utils.phrases import some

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

# The official validation scenes, as ranges of scene numbers. A version's other scenes are its training split.
# The numbers are those of nuscenes-devkit 1.2.0, utils/splits.py (Motional, Apache License 2.0).
VAL_SCENES = {
    "v1.0-trainval": "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 "
    "770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073",
    "v1.0-mini": "103 916",
}
TEST_VERSION = "v1.0-test"
_RESULT = "_lidarseg.bin"
# Two of nuScenes' own ids, by which its table of categories is known.
_LANDMARKS = {17: "vehicle.car", 24: "flat.driveable_surface"}

# The text fields that are used, by table.
TABLES = {
    "scene": ("token", "name"),
    "sample": ("token", "scene_token"),
    "sample_data": ("token", "sample_token", "filename"),
    "lidarseg": ("sample_data_token", "filename"),
}
_UNPACK = (
    "Unpack the nuScenes metadata, its lidar scans and then nuScenes-lidarseg, all of one version, into one folder"
)
# JSON can spell a null and half a character, which no path can hold.
_NOT_IN_A_PATH = re.compile(r"[\0\ud800-\udfff]")
# Raise it when the index gets another layout, or is checked in another way.
_CACHE_VERSION = 3


class Row(NamedTuple):
    """Paths are as the tables give them. Scans are named by time, so rows sort by scene and time."""

    scene: str
    scan: str
    labels: str
    token: str


class Index(NamedTuple):
    scenes: list[str]
    rows: list[Row]


def val_scenes(version: str) -> set[str]:
    """The names of a version's validation scenes."""
    names = set()
    for span in VAL_SCENES[version].split():
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            names.add(f"scene-{number:04d}")
    return names


def check_categories(folder: Path) -> None:
    """Refuse tables that give the raw ids other meanings than nuScenes does."""
    names = _category_names(folder)
    if names and any(names.get(index) != name for index, name in _LANDMARKS.items()):
        raise InputError(
            f"{folder / 'category.json'} does not number its categories as nuScenes-lidarseg does: {names}. "
            "Give the data sets `classes`, which lists the ids of each class, as in dict(road=[1], car=[2, 3])."
        )


def with_classes(classes: Mapping[str, Sequence[int]]) -> LabelFormat:
    """The format with one's own classes, each a list of raw ids. The other ids are ignored."""
    well_formed = isinstance(classes, Mapping) and all(isinstance(ids, list | tuple) for ids in classes.values())
    ids = []
    if well_formed:
        ids = [raw for group in classes.values() for raw in group]
    if not ids or not all(isinstance(raw, int) and 0 <= raw < 256 for raw in ids) or len(set(ids)) < len(ids):
        raise InputError(
            "The data set's classes must give each name its own ids from 0 to 255, as in dict(road=[1], car=[2, 3]), "
            f"not {classes!r}."
        )
    return replace(NUSCENES, classes=dict(classes), ignored=None)


def list_scans(root: Path, split: str, version: str, val_scenes: Sequence[str] | None = None) -> list[ScanPaths]:
    """The labelled scans of a split, by scene and time. The download comes in parts, so absent scans only warn.

    `val_scenes` names the scenes that are held out, in place of the official ones.
    """
    if split not in ("train", "val") or version == TEST_VERSION:
        raise InputError(
            f"nuScenes-lidarseg has labels for the splits 'train' and 'val' of the versions {list(VAL_SCENES)}, "
            f"not for split={split!r} of version={version!r}."
        )
    rows = _of_split(root / version, split, val_scenes, labelled=True)
    present = _present(root, version, split, rows)
    table = root / version / "lidarseg.json"
    return [ScanPaths(row.token, scan, inside(root, row.labels, table)) for row, scan in present]


def list_inputs(
    inputs: Path | None, root: Path, split: str, version: str, val_scenes: Sequence[str] | None = None
) -> tuple[list[ScanToLabel], str | None]:
    """The scans of a file, a folder or a download's test split, or with no `inputs` those of `split`.

    For a whole split it also gives the devkit's name of it. The test split of one's own version is all its key scans.
    """
    if inputs is not None and not any((inputs / name).is_dir() for name in (version, TEST_VERSION, *VAL_SCENES)):
        scans = [(scan.stem.removesuffix(".pcd"), scan) for scan in files_in(inputs, (".bin",), "scan")]
        return [ScanToLabel(name, scan, sample_file(name, _RESULT)) for name, scan in scans], None
    if inputs is not None:
        root = inputs
        split = "test"
    if split == "test":
        if version in VAL_SCENES:
            version = TEST_VERSION
        rows = _read_index(root / version, labelled=False).rows
    else:
        rows = _of_split(root / version, split, val_scenes, labelled=False)
    name = f"mini_{split}" if version == "v1.0-mini" else split
    present = _present(root, version, split, rows)
    results = Path("lidarseg", name)
    listed = [ScanToLabel(row.token, scan, results / sample_file(row.token, _RESULT)) for row, scan in present]
    if len(present) < len(rows):
        log.warning("A part of a split is no submission, so no submission.json is written.")
        return listed, None
    return listed, name


def submission_notes(name: str) -> dict[Path, str]:
    """The file that tells the server which sensors made the results of the split `name`."""
    meta = {f"use_{source}": source == "lidar" for source in ("camera", "lidar", "radar", "map", "external")}
    return {Path(name, "submission.json"): json.dumps({"meta": meta})}


def _of_split(folder: Path, split: str, chosen: Sequence[str] | None, labelled: bool) -> list[Row]:
    scenes, rows = _read_index(folder, labelled)
    known = f"Its scenes are {some(scenes, 5)}."
    advice = "Name the validation scenes in `val_scenes`, in both data.train and data.val, or give [] for none."
    if chosen is not None:
        if isinstance(chosen, str):
            raise InputError(f"val_scenes must be a list of scene names, such as [{chosen!r}].")
        if unknown := [name for name in chosen if name not in scenes]:
            raise InputError(f"val_scenes names {unknown[0]!r}, which {folder / 'scene.json'} lacks. {known}")
    elif folder.name not in VAL_SCENES:
        raise InputError(f"{folder} is no official version, so it has no official split. {advice} {known}")
    held_out = val_scenes(folder.name) if chosen is None else set(chosen)
    if chosen is None and split == "train" and held_out.isdisjoint(scenes):
        log.warning(
            "%s has none of the official validation scenes, so all its scenes are trained on. %s", folder, advice
        )
    rows = [row for row in rows if (row.scene in held_out) == (split == "val")]
    if not rows:
        raise InputError(f"The tables in {folder} list no scan of a {split} scene. {advice} {known}")
    return rows


def _present(root: Path, version: str, split: str, rows: list[Row]) -> list[tuple[Row, Path]]:
    """The rows whose scans are there, each with its scan."""
    table = root / version / "sample_data.json"
    scans = [inside(root, row.scan, table) for row in rows]
    # `Path.exists` raises for a name that is too long.
    present = [(row, scan) for row, scan in zip(rows, scans, strict=True) if os.path.exists(scan)]  # noqa: PTH110
    if not present:
        folder = scans[0].parent if rows else root
        raise InputError(
            f"The tables in {root / version} list {len(rows):,} {split} scans, and none is in {folder}. {_UNPACK}."
        )
    if len(present) < len(rows) and split == "test":
        raise InputError(
            f"{root} holds only {len(present):,} of its {len(rows):,} test scans. A submission needs the whole split. "
            f"Unpack the scans again, or give {present[0][1].parent} to predict on those that are there."
        )
    if len(present) < len(rows):
        log.warning("%s holds only %d of its %d %s scans. Using those.", root, len(present), len(rows), split)
    return present


def _read_index(folder: Path, labelled: bool) -> Index:
    """The scans that have labels, or else all key scans.

    The full sample_data table is over a gigabyte, so one rank reads it, once.
    """
    paths = [folder.resolve() / f"{table}.json" for table in TABLES if labelled or table != "lidarseg"]
    if absent := [path.name for path in paths if not path.is_file()]:
        raise InputError(
            f"{folder} lacks the nuScenes tables {', '.join(absent)}. {_UNPACK}, and give that with --data-root. "
            "The data set's `version` key names the folder of the tables, such as v1.0-trainval or v1.0-mini."
        )

    def write(path: Path) -> None:
        log.info("Indexing the nuScenes tables in %s.", folder)
        path.write_text(json.dumps(_join_tables(folder, labelled)))

    cached = built_once("nuscenes", (_CACHE_VERSION, stamps(paths)), ".json", write)
    scenes, rows = json.loads(cached.read_bytes())
    return Index(scenes, [Row(*row) for row in rows])


def _category_names(folder: Path) -> dict[int, str]:
    """The name of each raw label id. It is empty if the tables do not say, as before nuScenes-lidarseg is unpacked."""
    path = folder / "category.json"
    if not path.is_file():
        return {}
    try:
        records = read_json(path, NUSCENES_TABLE)
        return {int(record["index"]): record["name"] for record in records if "index" in record}
    except (OSError, ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(f"Cannot read {path} as a JSON list of categories with names: {error}. {_UNPACK}.") from None


def _join_tables(folder: Path, labelled: bool) -> Index:
    tables = {name: _read_table(folder, name) for name in ("scene", "sample")}
    if labelled:
        labels = _read_table(folder, "lidarseg")
        tables["sample_data"] = _read_table(folder, "sample_data", lambda record: record["token"] in labels)
    else:
        tables["sample_data"] = _read_table(folder, "sample_data", _is_key_scan)
        labels = dict.fromkeys(tables["sample_data"], ("",))

    def follow(table: str, token: str) -> tuple[str, ...]:
        if token not in tables[table]:
            raise InputError(f"{folder / table}.json has no record {token!r}, which another table names. {_UNPACK}.")
        return tables[table][token]

    rows = []
    for token, (label_file,) in labels.items():
        sample, scan_file = follow("sample_data", token)
        (scene,) = follow("sample", sample)
        (name,) = follow("scene", scene)
        _check_token(token, folder / "sample_data.json")
        scan_path = _path(scan_file, folder / "sample_data.json")
        label_path = _path(label_file, folder / "lidarseg.json")
        rows.append(Row(name, scan_path, label_path, token))
    return Index(sorted(name for (name,) in tables["scene"].values()), sorted(rows))


def _path(name: str, table: Path) -> str:
    if _NOT_IN_A_PATH.search(name):
        raise InputError(f"{table} has the filename {name!r}, which no file can have. {_UNPACK}.")
    # Converters on Windows write backslashes.
    return name.replace("\\", "/")


def _check_token(token: str, table: Path) -> None:
    """A scan's result and its picture are named after its token."""
    if _NOT_IN_A_PATH.search(token) or len(token.encode()) > MAX_ID or {"", ".", ".."} & set(token.split("/")):
        raise InputError(
            f"{table} has the token {token!r}, which cannot name a file inside the folder of results. "
            f"Use a plain name of up to {MAX_ID} bytes."
        )


def _is_key_scan(record: dict[str, Any]) -> bool:
    """The cameras' files are pictures, and the radars' end in .pcd."""
    return bool(record.get("is_key_frame", True)) and record["filename"].endswith(".bin")


def _read_table(
    folder: Path, table: str, wanted: Callable[[dict[str, Any]], bool] = lambda record: True
) -> dict[str, tuple[str, ...]]:
    """Map a table's first field to its other fields. Records are cut down as they are parsed, to save memory."""
    path = folder / f"{table}.json"
    fields = TABLES[table]
    layout = f"It should be a JSON list of records, each with the text fields {', '.join(fields)}. {_UNPACK}."

    def cut(record: dict[str, Any]) -> tuple[Any, ...]:
        values = tuple(map(record.get, fields))
        if not all(isinstance(value, str) for value in values):
            raise InputError(f"{path} has a record with {dict(zip(fields, values, strict=True))}. {layout}")
        return values if wanted(record) else ()

    try:
        records = read_json(path, NUSCENES_TABLE, object_hook=cut)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. {layout}") from None
    if not isinstance(records, list) or not all(isinstance(record, tuple) for record in records):
        raise InputError(f"{path} is not a nuScenes table. {layout}")
    return {record[0]: record[1:] for record in records if record}

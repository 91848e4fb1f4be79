"""Joins nuScenes' JSON tables into a row for each lidar scan."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import read_json
from zerotrain.perception.limits import MAX_ID, NUSCENES_TABLE
from zerotrain.utils.cache import built_once, stamps

log = logging.getLogger(__name__)

# The text fields that are used, by table.
TABLES = {
    "scene": ("token", "name"),
    "sample": ("token", "scene_token"),
    "sample_data": ("token", "sample_token", "filename"),
    "lidarseg": ("sample_data_token", "filename"),
}
UNPACK = "Unpack the nuScenes metadata, its lidar scans and then nuScenes-lidarseg, all of one version, into one folder"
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


def read_index(folder: Path, labelled: bool) -> Index:
    """The scans that have labels, or else all key scans.

    The full sample_data table is over a gigabyte, so one rank reads it, once.
    """
    paths = [folder.resolve() / f"{table}.json" for table in TABLES if labelled or table != "lidarseg"]
    if absent := [path.name for path in paths if not path.is_file()]:
        raise InputError(
            f"{folder} lacks the nuScenes tables {', '.join(absent)}. {UNPACK}, and give that with --data-root. "
            "The data set's `version` key names the folder of the tables, such as v1.0-trainval or v1.0-mini."
        )

    def write(path: Path) -> None:
        log.info("Indexing the nuScenes tables in %s.", folder)
        path.write_text(json.dumps(_join_tables(folder, labelled)))

    scenes, rows = json.loads(built_once("nuscenes", (_CACHE_VERSION, stamps(paths)), ".json", write).read_bytes())
    return Index(scenes, [Row(*row) for row in rows])


def category_names(folder: Path) -> dict[int, str]:
    """The name of each raw label id. It is empty if the tables do not say, as before nuScenes-lidarseg is unpacked."""
    path = folder / "category.json"
    if not path.is_file():
        return {}
    try:
        records = read_json(path, NUSCENES_TABLE)
        return {int(record["index"]): record["name"] for record in records if "index" in record}
    except (OSError, ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(f"Cannot read {path} as a JSON list of categories with names: {error}. {UNPACK}.") from None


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
            raise InputError(f"{folder / table}.json has no record {token!r}, which another table names. {UNPACK}.")
        return tables[table][token]

    rows = []
    for token, (label_file,) in labels.items():
        sample, scan_file = follow("sample_data", token)
        (scene,) = follow("sample", sample)
        (name,) = follow("scene", scene)
        _check_token(token, folder / "sample_data.json")
        rows.append(
            Row(name, _path(scan_file, folder / "sample_data.json"), _path(label_file, folder / "lidarseg.json"), token)
        )
    return Index(sorted(name for (name,) in tables["scene"].values()), sorted(rows))


def _path(name: str, table: Path) -> str:
    if _NOT_IN_A_PATH.search(name):
        raise InputError(f"{table} has the filename {name!r}, which no file can have. {UNPACK}.")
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
    layout = f"It should be a JSON list of records, each with the text fields {', '.join(fields)}. {UNPACK}."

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

"""SemanticKITTI (Behley et al., 2019) as downloaded, with the classes and splits of its single-scan task."""

import logging
from pathlib import Path

from zerotrain.errors import InputError
from zerotrain.perception.datasets.point_labels import LabelFormat, ScanFiles

log = logging.getLogger(__name__)

SEMANTICKITTI = LabelFormat(
    name="SemanticKITTI",
    columns=4,
    dtype="<u4",
    classes={
        "car": (10, 252),
        "bicycle": (11,),
        "motorcycle": (15,),
        "truck": (18, 258),
        "other-vehicle": (13, 16, 20, 256, 257, 259),
        "person": (30, 254),
        "bicyclist": (31, 253),
        "motorcyclist": (32, 255),
        "road": (40, 60),
        "parking": (44,),
        "sidewalk": (48,),
        "other-ground": (49,),
        "building": (50,),
        "fence": (51,),
        "vegetation": (70,),
        "trunk": (71,),
        "terrain": (72,),
        "pole": (80,),
        "traffic-sign": (81,),
    },
    ignored=(0, 1, 52, 99),
)
SPLITS = {"train": ("00", "01", "02", "03", "04", "05", "06", "07", "09", "10"), "val": ("08",)}
LAYOUT = "sequences/00/velodyne/000000.bin and sequences/00/labels/000000.label"


def list_scans(root: Path, split: str) -> list[ScanFiles]:
    """The scans of a split, in order. `root` holds `sequences`, or the archives' own `dataset/sequences`."""
    if split not in SPLITS:
        raise InputError(f"SemanticKITTI has labels for the splits {list(SPLITS)}, not for split={split!r}.")
    sequences = root / "sequences" if (root / "sequences").is_dir() else root / "dataset" / "sequences"
    found = {name: sorted((sequences / name / "velodyne").glob("[!.]*.bin")) for name in SPLITS[split]}
    absent = [name for name, scans in found.items() if not scans]
    if len(absent) == len(found):
        raise InputError(
            f"{root} holds no SemanticKITTI scan of the {split} split (sequences {', '.join(absent)}). "
            f"The layout is {LAYOUT}. Give the folder that holds `sequences` with --data-root."
        )
    if absent:
        log.warning("%s has no scans for the %s sequences %s. Using the others.", sequences, split, ", ".join(absent))
    return [
        ScanFiles(f"{name}_{scan.stem}", scan, sequences / name / "labels" / f"{scan.stem}.label")
        for name, scans in found.items()
        for scan in scans
    ]

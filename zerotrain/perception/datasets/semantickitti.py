"""SemanticKITTI (Behley et al., 2019) as downloaded, with the classes and splits of its single-scan task."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import read_bytes
from zerotrain.perception.datasets.listing import files_in
from zerotrain.perception.datasets.point_labels import LabelFormat, ScanPaths, ScanToLabel
from zerotrain.perception.limits import FRAME_LIST
from zerotrain.perception.sample_files import sample_file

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
    result_ids=(10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81),
)
SPLITS = {"train": ("00", "01", "02", "03", "04", "05", "06", "07", "09", "10"), "val": ("08",)}
TEST_SEQUENCES = tuple(map(str, range(11, 22)))
LAYOUT = "sequences/00/velodyne/000000.bin and sequences/00/labels/000000.label"


def list_scans(root: Path, split: str) -> list[ScanPaths]:
    """The scans of a split, in order. `root` holds `sequences`, or the archives' own `dataset/sequences`."""
    if split not in SPLITS:
        raise InputError(f"SemanticKITTI has labels for the splits {list(SPLITS)}, not for split={split!r}.")
    return [
        ScanPaths(f"{name}_{scan.stem}", scan, scan.parents[1] / "labels" / f"{scan.stem}.label")
        for name, scan in _scans(root, split)
    ]


def list_inputs(inputs: Path | None, root: Path, split: str) -> list[ScanToLabel]:
    """The scans of a file, a folder, a sequence or a download's test split. With no `inputs`, those of `split`."""
    if inputs is None:
        return [_in_sequence(*found) for found in _scans(root, split)]
    if _sequences(inputs).is_dir():
        return list_inputs(None, inputs, "test")
    folder = inputs / "velodyne" if (inputs / "velodyne").is_dir() else inputs
    # Not resolved, since a sequence's folder may be a link to one of another name.
    scans = [Path(os.path.abspath(scan)) for scan in files_in(folder, (".bin",), "scan")]  # noqa: PTH100
    if scans[0].parent.name == "velodyne" and scans[0].parents[1].name.isdecimal():
        return [_in_sequence(scan.parents[1].name, scan) for scan in scans]
    return [ScanToLabel(scan.stem, scan, sample_file(scan.stem, ".label")) for scan in scans]


def _in_sequence(name: str, scan: Path) -> ScanToLabel:
    result = Path("sequences", name, "predictions", sample_file(scan.stem, ".label"))
    return ScanToLabel(f"{name}_{scan.stem}", scan, result)


def _sequences(root: Path) -> Path:
    if (root / "sequences").is_dir():
        return root / "sequences"
    return root / "dataset" / "sequences"


def _scans(root: Path, split: str) -> list[tuple[str, Path]]:
    """Each scan of a split, after its sequence's name."""
    sequences = _sequences(root)
    names = TEST_SEQUENCES if split == "test" else SPLITS[split]
    found = {name: sorted((sequences / name / "velodyne").glob("[!.]*.bin")) for name in names}
    absent = [name for name, scans in found.items() if not scans]
    if len(absent) == len(found):
        raise InputError(
            f"{root} holds no SemanticKITTI scan of the {split} split (sequences {', '.join(absent)}). "
            f"The layout is {LAYOUT}. Give the folder that holds `sequences` with --data-root."
        )
    gaps = []
    if absent:
        gaps.append(f"no scans for the {split} sequences {', '.join(absent)}")
    for name, scans in found.items():
        if not scans:
            continue
        length = _length(sequences / name, scans)
        if len(scans) < length:
            gaps.append(f"{len(scans):,} of the {length:,} scans of sequence {name}")
    if gaps and split == "test":
        raise InputError(
            f"{sequences} has {', and '.join(gaps)}. A submission needs the whole test split. Unpack the scans again, "
            "or give one sequence's folder to predict on that alone."
        )
    if gaps:
        log.warning("%s has %s. Using what is there.", sequences, ", and ".join(gaps))
    return [(name, scan) for name, scans in found.items() for scan in scans]


def _length(sequence: Path, scans: Sequence[Path]) -> int:
    """Scans are numbered from 0, and each has a line in the files of times and poses."""
    lengths = [int(scan.stem) + 1 for scan in scans if len(scan.stem) == 6 and scan.stem.isdecimal()]
    for path in (sequence / "times.txt", sequence / "poses.txt"):
        if path.is_file():
            lengths.append(len(read_bytes(path, FRAME_LIST).strip().splitlines()))
    return max(lengths, default=0)

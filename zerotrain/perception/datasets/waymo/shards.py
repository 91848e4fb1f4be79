"""One split of the download, as a sequence of scenes."""

import logging
import re
from pathlib import Path

from zerotrain.errors import InputError
from zerotrain.perception.datasets.waymo.decode import decode_example, decode_scenario
from zerotrain.perception.datasets.waymo.messages import MalformedRecordError, PastLimitError
from zerotrain.perception.datasets.waymo.scene import Scene
from zerotrain.perception.datasets.waymo.tfrecord import RecordIndex, read_record

log = logging.getLogger(__name__)

DECODERS = {"scenario": decode_scenario, "tf_example": decode_example}
# Leaves out hidden files and a downloader's unfinished ones, such as NAME_.gstmp.
SHARD_NAME = re.compile(r"[^.].*\.tfrecords?(-\d+-of-(?P<total>\d+))?")


class WaymoScenes:
    """The scenes in ROOT/RECORDS/SPLIT, in the order of the shards' names. Each is read when it is asked for.

    With `anywhere`, `root` may also be one shard or a folder of them, whatever their split. `is_whole` says that no
    shard of the split is missing.
    """

    def __init__(
        self, root: str | Path, split: str = "training", records: str = "scenario", anywhere: bool = False
    ) -> None:
        if records not in DECODERS:
            raise InputError(f"records={records!r} is no kind of Waymo record. Use one of: {', '.join(DECODERS)}.")
        self.records = records
        shards = _find_shards(Path(root).expanduser().absolute(), split, records, anywhere)
        total = max(map(_shards_in_split, shards))
        self.is_whole = len(shards) >= total
        if not self.is_whole:
            log.warning("%s: using %d of the split's %d shards.", shards[0].parent, len(shards), total)
        self.index = RecordIndex(shards)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: int) -> Scene:
        path, offset = self.index[index]
        try:
            return DECODERS[self.records](read_record(path, offset))
        except PastLimitError as error:
            raise InputError(f"{path}: the record at offset {offset} has {error}.") from None
        except MalformedRecordError as error:
            other = next(kind for kind in DECODERS if kind != self.records)
            raise InputError(
                f"{path}: the record at offset {offset} is not a Waymo Open Motion {self.records} record: {error}. "
                f'If the shard holds {other} records, set records="{other}"; if not, move it out of the folder.'
            ) from None


def _shards_in_split(shard: Path) -> int:
    """It is 0 if the name does not say."""
    match = SHARD_NAME.fullmatch(shard.name)
    return int(match["total"] or 0) if match else 0


def _find_shards(root: Path, split: str, records: str, anywhere: bool) -> list[Path]:
    if anywhere and root.is_file():
        return [root]
    folders = [root / records / split, root / "uncompressed" / records / split, root / split]
    if anywhere:
        folders.append(root)
    for folder in folders:
        names = sorted(path.name for path in folder.glob("*"))
        shards = [folder / name for name in names if SHARD_NAME.fullmatch(name)]
        if shards:
            return shards
    present = sorted(str(path.relative_to(root)) for kind in DECODERS for path in root.glob(f"{kind}/*/"))
    problem = (
        f"{root} holds no Waymo Open Motion shards for the split {split!r}. Expected uncompressed files like "
        f"{records}/{split}/{split}.tfrecord-00000-of-01000 under it."
    )
    if present:
        problem += f" It has {', '.join(present)}: check `split` and `records`."
    raise InputError(f"{problem} Download the data from https://waymo.com/open, and name its folder with --data-root.")

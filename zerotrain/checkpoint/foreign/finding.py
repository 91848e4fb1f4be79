"""Tells which other trainer has written a folder."""

from pathlib import Path

from zerotrain.checkpoint.foreign import of_transformers
from zerotrain.checkpoint.foreign.contents import ForeignCheckpoint
from zerotrain.checkpoint.foreign.of_deepspeed import read_deepspeed
from zerotrain.checkpoint.foreign.of_state_dicts import optimizer_in, read_state_dicts
from zerotrain.weights.files import model_in, tagged_in, weights_in
from zerotrain.weights.zero import MODEL_FILES

_BOOSTER = "ColossalAI's Booster"


def is_foreign(path: Path) -> bool:
    folder = _newest(path)
    if (folder / of_transformers.STATE_FILE).is_file() or _deepspeeds_in(folder):
        return True
    return bool(optimizer_in(folder) and (model_in(folder) or weights_in(folder)))


def open_foreign(path: Path) -> ForeignCheckpoint:
    """Each rank reads it for itself."""
    folder = _newest(path)
    of_deepspeed = _deepspeeds_in(folder)
    checkpoint = read_deepspeed(of_deepspeed) if of_deepspeed else read_state_dicts(folder, _BOOSTER)
    if (folder / of_transformers.STATE_FILE).is_file():
        of_transformers.add_trainers_state(checkpoint, folder)
    return checkpoint


def _newest(folder: Path) -> Path:
    return of_transformers.newest_in(folder) or folder


def _deepspeeds_in(folder: Path) -> Path | None:
    tagged = tagged_in(folder) or folder
    return tagged if any(tagged.glob(MODEL_FILES)) else None

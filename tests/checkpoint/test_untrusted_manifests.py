"""Anybody can compute a manifest's checksum, so what it says is checked too."""

import json
import shutil

import pytest

from tests.capped import capped
from tests.project import one_message
from tests.weights.fuzzing import STORED, read_checkpoint, signed
from zerotrain.checkpoint.manifest import MANIFEST
from zerotrain.errors import InputError

FILE = "weights-00000.safetensors"


def move_file(name):
    return lambda values: values["files"].update({name: values["files"].pop(FILE)})


def enlarge(values):
    entry = values["entries"]["frozen.bias"]
    entry["shape"] = entry["kinds"]["weight"]["shape"] = [10**12]


def enlarge_with_pieces(values):
    enlarge(values)
    values["files"]["weights-00001.safetensors"]["pieces"]["weight/frozen.bias"][1] = 10**12


def change_type(values):
    values["entries"]["frozen.bias"]["kinds"]["weight"]["dtype"] = "int64"


def copy_a_tensor(values):
    values["entries"]["first.bias"]["optimizer"] = {"state": [{"__tensor__": "weight"}] * 2}


CHANGES = {
    "up": (move_file(f"../{FILE}"), "no file of a checkpoint's own folder"),
    "absolute": (move_file(f"/{FILE}"), "no file of a checkpoint's own folder"),
    "shape": (enlarge, "do not make up its shape"),
    "pieces": (enlarge_with_pieces, "too short for its pieces"),
    "type": (change_type, "as the manifest says"),
    "copies": (copy_a_tensor, "garbled"),
    "deep": (lambda values: values.update(hooks=json.loads("[" * 300 + "]" * 300)), "nested more than 256"),
    "lacking": (lambda values: values.pop("updates"), "not as zerotrain writes it"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_changed_manifest_with_the_right_checksum_is_refused(tmp_path, case):
    change, words = CHANGES[case]
    folder = shutil.copytree(STORED / "format_2" / "step_00000003", tmp_path / "copy")
    values = json.loads((folder / MANIFEST).read_text())
    change(values)
    (folder / MANIFEST).write_bytes(signed(json.dumps(values)))
    with pytest.raises(InputError, match=f"{folder}.*{words}"):
        capped(read_checkpoint, folder)


def test_a_resume_names_a_checkpoint_whose_progress_is_odd(project):
    project.train()
    path = project.checkpoint(4) / "manifest.json"
    content = json.loads(path.read_text())
    content["progress"]["position"] = [16]
    path.write_bytes(signed(json.dumps(content)))
    one_message(project.train("--resume", "--steps", 5, ok=False), "step_00000004", "progress.position")

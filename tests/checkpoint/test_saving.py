"""`save_checkpoint` on snapshots that no engine made."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from zerotrain.checkpoint import store
from zerotrain.checkpoint.save import Contents, save_checkpoint
from zerotrain.checkpoint.snapshot import WEIGHT, Counters, Entry, Slot, Snapshot
from zerotrain.errors import InputError, TrainingError

NOTHING = Contents({}, {}, {}, {})
FORMAT_1 = Path(__file__).parent / "format_1" / "step_00000003"


def snapshot(value=0.0, count=6):
    rows = Slot((2, 1), 0, torch.tensor([3, 4], dtype=torch.uint8))
    slots = {"w": {WEIGHT: Slot((2, 3), 0, torch.full((count,), value)), "rows": rows}}
    state = {"w": {"state": {"rows": {"__tensor__": "rows"}}}}
    return Snapshot({"w": Entry((2, 3), torch.float32, ["tied"])}, slots, state, Counters(1, None, "skip"))


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_new_path_an_empty_folder_and_a_checkpoint_are_written(tmp_path):
    (tmp_path / "empty").mkdir()
    for value, name in enumerate(["new/and/deep.ckpt", "empty", "empty"]):
        save_checkpoint(tmp_path / name, snapshot(float(value)), NOTHING)
        if value == 1:
            (tmp_path / name / "weights-of-mine.safetensors").touch()
        source = store.open_sound(tmp_path / name, of_trainer=False)
        assert source.whole("tied", WEIGHT).tolist() == [[value] * 3] * 2
        assert source.whole("w", "rows").tolist() == [[3], [4]] and source.dtype("w", "rows") == torch.uint8
        assert source.optimizer("w") == snapshot().optimizer["w"]
    assert {path.name for path in (tmp_path / "empty").iterdir()} == {
        *source.manifest.files,
        "manifest.json",
        "weights-of-mine.safetensors",
    }


def test_what_is_not_a_checkpoint_is_refused_and_left_alone(tmp_path):
    for name in ("file", "folder/notes.txt", "app/manifest.json", "new.partial/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    shutil.copytree(FORMAT_1, tmp_path / "of a run")
    before = contents_of(tmp_path)
    for name in ("file", "folder", "app", "new", "of a run"):
        with pytest.raises(InputError, match=f"{name}: .*another path"):
            save_checkpoint(tmp_path / name, snapshot(), NOTHING)
    assert contents_of(tmp_path) == before


def test_runs_that_leave_a_gap_are_not_committed(tmp_path):
    with pytest.raises(TrainingError, match="weight/w"):
        save_checkpoint(tmp_path / "gap", snapshot(count=5), NOTHING)
    assert not any(tmp_path.iterdir())


def test_a_format_1_checkpoint_stays_sound_when_it_is_revised(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / FORMAT_1.name)
    old = store.open_sound(folder).manifest
    assert (old.format_version, old.idle, old.requires_grad) == (1, "zero", {})
    save_checkpoint(folder, snapshot(), Contents(old.progress, old.config, {}, {}), weights=False)
    source = store.open_sound(folder)
    assert source.manifest.format_version == 2 and source.optimizer("first.weight")["state"]["step"] == 3
    for stem, kind in [("weights", "weight"), ("weights", "mask"), ("optimizer", "exp_avg_sq")]:
        runs = [load_file(path)[f"{kind}/first.weight"] for path in sorted(FORMAT_1.glob(f"{stem}-*"))]
        torch.testing.assert_close(source.whole("first.weight", kind), torch.cat(runs).view(9, 5), atol=0, rtol=0)


def test_a_checkpoint_without_a_run_cannot_be_resumed_but_gives_its_weights(project):
    save_checkpoint(project.folder / "own", snapshot(2.0), NOTHING)
    assert "--finetune" in project.train("--resume", "own", ok=False).stderr
    assert "update 1" in project.zerotrain("export", "own", "out.safetensors").stdout
    assert load_file(project.folder / "out.safetensors")["tied"].tolist() == [[2.0] * 3] * 2
    for flag, words in [("ema", "no moving average"), ("best", "no best checkpoint")]:
        with pytest.raises(InputError, match=f"{words}. Leave out --{flag}"):
            store.open_weights(project.folder / "own", **{flag: True})

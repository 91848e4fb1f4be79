"""What a run says of its model, and what its files hold."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.habits.models import HABITS, WIDTH, Base
from tests.habits.runner import values_of
from tests.project import one_message
from zerotrain.checkpoint.manifest import Manifest, read_manifest, write_manifest
from zerotrain.checkpoint.tensor_file import Pending, write_tensors


class Centred(Base):
    def build(self):
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.codes = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def middle(self, hidden, batch):
        self.centre = batch["x"].mean(0)
        self.codes.data = batch["x"].sum(0)
        return hidden


def train(project, name, *flags, changes=(), **settings):
    values = values_of(name, backend="torch", zero=0) | dict(changes)
    (project.folder / "toy.json").write_text(json.dumps(values))
    return project.train(*flags, **settings)


def test_state_that_depends_on_the_split_is_refused_or_follows_rank_0(project):
    flags, changes = ["--nproc", 2, "--zero", 3], dict(model=dict(type=f"{__name__}:Centred"))
    refused = train(project, "Base", *flags, changes=changes, into="refused", ok=False)
    one_message(refused, "codes is written differently on each rank", '"split_state"')
    done = train(project, "Base", *flags, "--cfg-options", "train.accept=[split_state]", changes=changes)
    (note,), weights = project.info()["notes"], project.weights()
    assert note.startswith("codes is written differently on each rank") and done.stdout.count(note) == 1
    torch.testing.assert_close(weights["codes"], 2 * weights["centre"])


def test_the_start_names_the_optimised_entries_and_eval_scores_the_same_total(project):
    done = train(project, "TotalAndParts")
    assert "Optimising loss. Only logged: fit_loss, same_loss, size_loss, seen_loss." in done.stdout
    scores = json.loads(project.zerotrain("eval", "toy.json", "run", "--json").stdout)
    assert scores["loss"] == pytest.approx(scores["fit_loss"] + 0.1 * scores["size_loss"])
    assert scores["loss"] == pytest.approx(project.records(split="val")[-1]["loss"])


def test_a_pattern_of_train_loss_that_matches_nothing_is_refused(project):
    done = train(project, "TotalAndParts", "--cfg-options", "train.loss=[fit_loss,sise_loss]", ok=False)
    one_message(done, 'train.loss: "sise_loss" matches nothing', "Did you mean")


@pytest.mark.parametrize("name", ["ChangingBuffers", "ExtraState"])
def test_exported_weights_bring_back_what_the_run_made(project, name):
    train(project, name)
    project.zerotrain("export", "run", "out.pth")
    if name == "ExtraState":
        (model := HABITS[name]()).load_state_dict(torch.load(project.folder / "out.pth"))
        assert model.seen == ["step"] * 4
    else:
        assert project.weights()["growing"].shape == (4,)
        # A plain file cannot say that this one is a buffer, since the model as built has no place for it.
        one_message(project.zerotrain("eval", "toy.json", "out.pth", ok=False), "only saved: unannounced")
    scores = json.loads(
        project.zerotrain("eval", "toy.json", "out.pth" if name == "ExtraState" else "run", "--json").stdout
    )
    assert scores["loss"] == pytest.approx(project.records(split="val")[-1]["loss"])


def test_a_checkpoint_that_holds_compiled_names_still_resumes(project):
    """The first release saved the names of a model that was compiled in part as torch gave them."""
    train(project, "CompiledInPart", into="whole")
    assert not [name for name in project.weights("whole") if "_orig_mod" in name]
    train(project, "CompiledInPart", "--steps", 2)
    folder = project.checkpoint(2)
    rename = lambda text: text.replace('"a.', '"a._orig_mod.').replace("/a.", "/a._orig_mod.")  # noqa: E731
    manifest = json.loads(rename(json.dumps(vars(read_manifest(folder)))))
    for name, record in manifest["files"].items():
        tensors = {rename(key): Pending.of(tensor) for key, tensor in load_file(folder / name).items()}
        record["checksum"] = write_tensors(folder / "new", tensors)
        record["bytes"] = (folder / "new").replace(folder / name).stat().st_size
    write_manifest(folder, Manifest(**manifest))
    train(project, "CompiledInPart", "--resume")
    torch.testing.assert_close(project.weights(), project.weights("whole"), atol=0, rtol=0)

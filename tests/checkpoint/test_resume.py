import itertools
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.project import assert_same_weights, one_message, toy
from zerotrain.checkpoint import store
from zerotrain.checkpoint.snapshot import WEIGHT
from zerotrain.engine.backends.support import BACKENDS, STAGES

FIXTURES = Path(__file__).parent
SPARSE = dict(match=["first.weight", "middle.weight"], density=0.5, every_steps=3, final_prune_rate=0.3)
FORMAT_2 = {
    "optimizer.groups": [dict(match=["middle.*", "head.*"], optimizer=dict(type="torch.optim:Adafactor"))],
    "sparsity": SPARSE | dict(match=["first.weight"], until=2.0),
    "ema.decay": 0.8,
    "hooks": [toy("Counter")],
    "train.steps": 6,
    "checkpoint.every_steps": 3,
}


def assert_same_as_unbroken(project):
    for name in ("model.safetensors", "model_ema.safetensors"):
        assert_same_weights(load_file(project.run / name), load_file(project.folder / "unbroken" / name), 1e-5)


def slots_of(run, step):
    source = store.open_sound(store.checkpoint_path(run, step))
    return {(name, kind): source.whole(name, kind) for name in source.shapes for kind in source.kinds(name)}


def test_a_run_hops_through_every_engine_stage_and_rank_count(project):
    checkpoint = dict(every_steps=1, keep=99, background=True)
    project.configure({"sparsity": SPARSE | dict(until=2.0), "ema.decay": 0.9, "checkpoint": checkpoint})
    hops = [*itertools.product(BACKENDS, (1, 2, 3)), *itertools.product(BACKENDS, (0,))]
    project.train("--steps", 2 * len(hops), "--cfg-options", "checkpoint.background=False", into="unbroken")
    for i, (backend, zero) in enumerate(hops):
        ranks = 1 + (i + i // 3) % 3
        project.train("--resume", "--steps", 2 * i + 2, "--backend", backend, "--zero", zero, "--nproc", ranks)
        info = project.info()
        assert (info["backend"], info["zero"], info["world_size"]) == (backend, zero, ranks)
        assert info["resumed_from_step"] == 2 * i
        # Each hop's first step is saved in the background.
        ours, theirs = (slots_of(project.folder / run, 2 * i + 1) for run in ("run", "unbroken"))
        assert_same_weights(ours, theirs, 1e-5)
    assert_same_as_unbroken(project)
    assert [record["step"] for record in project.records()] == list(range(1, 2 * len(hops) + 1))
    masks = load_file(project.run / "model.masks.safetensors")
    assert sum(int(mask.sum()) for mask in masks.values()) == (45 + 81) / 2


def test_a_resume_may_change_precision_and_offload(project):
    project.train("--steps", 8, into="unbroken")
    half = ["--nproc", 2, "--cfg-options", "engine.half_weights=True", "engine.loss_scale=64"]
    project.train("--steps", 2, "--backend", "deepspeed", "--zero", 3, "--precision", "bf16", "--offload", "all", *half)
    project.train("--resume", "--steps", 4, "--backend", "colossalai", "--zero", 3, "--precision", "fp16", *half)
    project.train("--resume", "--steps", 6, "--zero", 2, "--precision", "fp16", *half[:-1])
    project.train("--resume", "--steps", 8)
    assert project.records()[5]["fp16_scale"] == 64, "the loss scale comes from the checkpoint"
    assert_same_weights(project.weights(), project.weights("unbroken"), 5e-3)
    assert_same_weights(
        {"frozen": project.weights()["frozen.weight"]}, {"frozen": project.weights("unbroken")["frozen.weight"]}
    )


QUICK = [("deepspeed", 2), ("colossalai", 3), ("torch", 0)]
SET_UPS = [pytest.param(*s, marks=() if s in QUICK else pytest.mark.slow) for s in itertools.product(BACKENDS, STAGES)]


@pytest.mark.parametrize(("backend", "zero"), SET_UPS)
def test_a_resume_is_bit_exact_and_reads_no_sample_twice(project, backend, zero):
    log = project.folder / "reads.txt"
    settings = {"model.noisy": True, "data.workers": 1, "data.train.log": str(log), "hooks": [toy("Counter")]}
    settings |= {"train.steps": 12, "schedule.type": "cosine", "engine.backend": backend, "engine.zero": zero}
    project.configure(settings)
    project.train("--nproc", 3, into="unbroken")
    # Five steps make an epoch.
    project.configure(settings | {"hooks": [toy("Act", at=7, action="SIGTERM"), toy("Counter")]})
    project.train("--nproc", 3)
    assert project.saved() == [7] and not project.info()["finished"]
    log.unlink()
    project.configure(settings)
    project.train("--nproc", 3, "--resume")
    assert_same_weights(project.weights(), project.weights("unbroken"))
    assert [r["loss"] for r in project.records()] == [r["loss"] for r in project.records("unbroken")]
    assert len(log.read_text().splitlines()) == (12 - 7) * 6
    assert (project.run / "counted.txt").read_text() == "12 12"


def test_resume_starts_anew_once_and_then_has_nothing_to_do(project):
    project.configure({"data.val": toy("Points", count=4)})
    project.train("--resume")
    assert project.info()["resumed_from_step"] == 0
    before = (project.run / "metrics.jsonl").read_text()
    project.train("--resume")
    assert project.info()["resumed_from_step"] == 4
    assert (project.run / "metrics.jsonl").read_text() == before


def test_resuming_an_older_checkpoint_keeps_the_later_ones_aside(project):
    project.configure({"checkpoint.every_steps": 2})
    project.train()
    weights = project.weights()
    project.zerotrain("train", "toy.json", "--resume", project.checkpoint(2))
    assert project.info()["resumed_from_step"] == 2
    assert project.checkpoint(4).with_suffix(".aside1").is_dir()
    assert [record["step"] for record in project.records()] == [1, 2, 3, 4]
    assert_same_weights(project.weights(), weights)
    assert_same_weights(project.weights("run/weights.aside1"), weights)
    assert [json.loads(line)["step"] for line in (project.run / "metrics.jsonl.aside1").open()] == [3, 4]
    first, second = (project.checkpoint(4).with_suffix(f".aside{number}") for number in (1, 2))
    first.rename(second)
    project.train("--resume", project.checkpoint(2), "--cfg-options", "optimizer.lr=0.5")
    assert first.is_dir() and second.is_dir()
    # Back on the first branch, whose step has a checkpoint of another branch by now.
    project.train("--resume", second)
    assert_same_weights(project.weights(), weights)
    assert project.checkpoint(4).with_suffix(".aside3").is_dir()


def test_what_cannot_resume_says_why_and_touches_nothing(project):
    project.train()
    before = project.fingerprint()
    for flags, words in [
        ([], ["already holds a run", "--resume"]),
        (
            ["--resume", "--cfg-options", "model.width=10"],
            ["model has changed", "first.weight (saved [9, 5], now [10, 5])"],
        ),
        (["--resume", "--cfg-options", "optimizer.type=sgd", "optimizer.momentum=0.9"], ["momentum_buffer"]),
        (["--resume", "--steps", 2], ["already past step 2"]),
        (["--resume", "nowhere"], ["nowhere"]),
    ]:
        one_message(project.train("--nproc", 2, *flags, ok=False), *words)
        assert project.fingerprint() == before
    manifest = project.checkpoint(4) / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 3'))
    before = project.fingerprint()
    one_message(project.train("--resume", ok=False), "format 3", "Upgrade")
    assert project.fingerprint() == before


def test_the_committed_format_1_checkpoint_goes_on_as_it_began(project):
    """Never rewrite a fixture: every later release must pass its test with it. Two ranks wrote each at step 3."""
    project.configure({"sparsity": SPARSE | dict(until=2.0), "hooks": [toy("Counter")], "train.steps": 6})
    project.train("--cfg-options", "optimizer.idle=zero", into="unbroken")
    first = shutil.copytree(FIXTURES / "format_1" / "step_00000003", project.checkpoint(3))
    # The second resume finds the old rule in a checkpoint of today's format.
    for start, steps in [(3, 4), (4, 6)]:
        assert 'optimizer.idle="zero"' in project.train("--resume", "--steps", steps).stdout
        assert project.info()["resumed_from_step"] == start
    assert (project.run / "counted.txt").read_text() == "6 6"
    assert_same_weights(project.weights(), project.weights("unbroken"), 1e-5)
    project.train("--resume", first, "--cfg-options", "optimizer.idle=skip", into="corrected")
    unused = store.open_weights(first).whole("spare.weight", WEIGHT)
    assert project.weights("corrected")["spare.weight"].equal(unused)
    assert (project.weights()["spare.weight"] - unused).abs().max() > 5e-5


def test_the_committed_format_2_checkpoint_resumes(project):
    """It has masks, a moving average, a parameter without state, and state of another shape than its weight."""
    project.configure(FORMAT_2)
    project.train(into="unbroken")
    shutil.copytree(FIXTURES / "format_2" / "step_00000003", project.checkpoint(3))
    project.train("--resume")
    assert project.info()["resumed_from_step"] == 3
    assert (project.run / "counted.txt").read_text() == "6 6"
    assert_same_as_unbroken(project)

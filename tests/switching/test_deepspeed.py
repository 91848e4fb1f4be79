"""A DeepSpeed script, its ds_config and its checkpoints give on zerotrain what they give on DeepSpeed itself."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.quick import quick, quick_python
from tests.switching.ds_script import BATCH, CASES, SAVED_AT, STEPS, ds_config
from zerotrain.engine.backends.support import BACKENDS
from zerotrain.outputs import checksum, files_under

RUNNER = ("-m", "tests.switching.ds_script")
UNIVERSAL = ("stage1", "stage3")
RESUMED = [name for name in CASES if name not in ("loader", "built_in_shards", "fp16")]


def checksums(out):
    return {path: checksum(path) for name in CASES for path in files_under(out / name)}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """DeepSpeed's results and checkpoints, on two ranks."""
    out = tmp_path_factory.mktemp("deepspeed")
    quick_python(*RUNNER, "deepspeed", 2, out, *CASES)
    for name in UNIVERSAL:
        folders = [out / each / f"global_step{SAVED_AT}" for each in (name, f"{name}_universal")]
        flags = ["--input_folder", folders[0], "--output_folder", folders[1], "--inject_missing_state"]
        quick_python("-m", "tests.switching.to_universal", *flags)
    before = checksums(out)
    yield out
    assert checksums(out) == before


@pytest.fixture(scope="module")
def wanted(out):
    results = torch.load(out / "deepspeed.pt")
    assert not [result for result in results.values() if isinstance(result, str)]
    return results


def backend_of(name, shift=0):
    return BACKENDS[(list(CASES).index(name) + shift) % len(BACKENDS)]


# By the number of ranks. Torch's case writes the checkpoint that an `again` goes on from.
WORDS = {
    # Which steps overflow in fp16 depends on a rank's share.
    2: [*(f"{name}:{backend}" for name in CASES for backend in BACKENDS), "fp16:torch:resumed", "fp16:deepspeed:again"],
    3: [
        *(f"{name}:{backend_of(name)}:resumed" for name in RESUMED),
        *(f"{name}:{backend_of(name, 1)}:universal" for name in UNIVERSAL),
    ],
    1: [f"{name}:deepspeed:again" for name in ("stage1", "stage2", "own_optimizer")],
}


@pytest.fixture(scope="module")
def found(out):
    results = {}
    for count, words in WORDS.items():
        quick_python(*RUNNER, "zerotrain", count, out, *words)
        results |= torch.load(out / "zerotrain.pt")
    return results


def assert_same_weights(weights, name, wanted):
    tolerance = CASES[name].get("tolerance", 2e-5)
    own = {key: weights[key] for key in wanted[name]["weights"]}
    torch.testing.assert_close(own, wanted[name]["weights"], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("word", [word for words in WORDS.values() for word in words])
def test_the_script_ends_as_on_deepspeed(found, wanted, word):
    name = word.partition(":")[0]
    result = found[word]
    assert isinstance(result, dict), result
    assert_same_weights(result["weights"], name, wanted)
    assert result["rates"] == pytest.approx(wanted[name]["rates"])
    assert (result["sizes"], result["skipped"]) == (wanted[name]["sizes"], wanted[name]["skipped"])


def test_the_fp16_case_has_overflows(wanted):
    assert 2 <= wanted["fp16"]["skipped"] < STEPS - 1


@pytest.fixture
def config(tmp_path):
    """It says nothing of the optimizer."""
    values = dict(
        model=dict(type="tests.switching.ds_script:Net"),
        criterion=dict(type="torch.nn:MSELoss"),
        data=dict(train=dict(type="tests.switching.ds_script:samples"), batch_size=BATCH, shuffle=False),
        train=dict(steps=STEPS, tensorboard=False),
    )
    (tmp_path / "config.json").write_text(json.dumps(values))
    return tmp_path / "config.json"


@pytest.mark.parametrize(
    ("name", "backend"), [("stage2", "torch"), ("offloaded", "colossalai"), ("torchs", "deepspeed")]
)
def test_the_trainer_takes_a_ds_config(wanted, config, tmp_path, name, backend):
    (tmp_path / "ds.json").write_text(json.dumps(ds_config(name)))
    done = quick("train", config, "--deepspeed", "ds.json", "--backend", backend, "--nproc", 2, cwd=tmp_path)
    assert_same_weights(load_file(tmp_path / "runs/config/model.safetensors"), name, wanted)
    assert done.stdout.count("zero_optimization.reduce_bucket_size") == 1


@pytest.mark.parametrize("folder", ["stage0", "stage1_universal", "stage2", "stage3/global_step3", "own_optimizer"])
def test_the_trainer_goes_on_with_the_checkpoints_settings(out, wanted, config, tmp_path, folder):
    """It stops on the way, and its own checkpoint then keeps what it has inherited."""
    name = next(name for name in CASES if folder.startswith(name))
    flags = ["--backend", "torch", "--work-dir", "run"]
    if name == "own_optimizer":
        refused = quick("train", config, "--resume", out / folder, *flags, cwd=tmp_path, ok=False)
        assert "state of a scheduler" in refused.stderr and "Give the config its `schedule`" in refused.stderr
        flags += ["--cfg-options", "schedule.type=step", "schedule.step_size=2"]
    done = quick("train", config, "--resume", out / folder, "--steps", 5, *flags, cwd=tmp_path)
    assert "not carried over: the place in the data" in done.stdout and "is not the one" not in done.stdout
    quick("train", config, "--resume", "--nproc", 2, *flags, cwd=tmp_path)
    assert_same_weights(load_file(tmp_path / "run/model.safetensors"), name, wanted)


def test_a_config_that_differs_from_the_checkpoint_is_told(out, config, tmp_path):
    flags = ["--backend", "torch", "--cfg-options", "optimizer.eps=0.5"]
    done = quick("train", config, "--resume", out / "stage2", *flags, cwd=tmp_path)
    assert "eps is 0.5 for body.0.weight, and was to be 0.0001" in done.stdout


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: next(folder.glob("*rank_1*optim_states.pt")).unlink(), "saved by 2 ranks"),
        (lambda folder: [path.unlink() for path in folder.glob("*optim_states.pt")], "use --finetune"),
        (lambda folder: next(folder.glob("*optim_states.pt")).write_bytes(b"PK\3\4"), "not a whole torch file"),
    ],
)
def test_a_damaged_checkpoint_is_refused(out, config, tmp_path, damage, words):
    shutil.copytree(out / "stage2", tmp_path / "copy")
    damage(tmp_path / "copy" / f"global_step{SAVED_AT}")
    assert words in quick("train", config, "--resume", "copy", "--nproc", 2, cwd=tmp_path, ok=False).stderr


def test_the_run_may_not_write_into_the_checkpoint(out, config, tmp_path):
    flags = ["--resume", out / "stage2", "--work-dir", out / "stage2"]
    assert str(out / "stage2") in quick("train", config, *flags, cwd=tmp_path, ok=False).stderr

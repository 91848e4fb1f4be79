"""A job of ColossalAI's Booster or of transformers' Trainer goes on as it would have there."""

import contextlib
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import zerotrain
from tests.quick import quick, quick_python
from tests.switching.ds_script import BATCH, SAVED_AT, STEPS, samples
from tests.switching.other_trainers import LORA, language_model, texts, two_groups, used_net

HERE = "tests.switching.other_trainers"
SAVED = f"checkpoint-{SAVED_AT}"


@pytest.fixture(scope="module")
def boosted(tmp_path_factory):
    out = tmp_path_factory.mktemp("booster")
    quick_python("-m", HERE, "booster", 2, out)
    return out


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trainer")
    quick_python("-m", HERE, "trainer", 1, out)
    return out


def assert_ends_as(weights, file, tolerance=2e-5, prefix=""):
    wanted = {name.removeprefix(prefix): tensor.float() for name, tensor in torch.load(file).items()}
    shared = wanted.keys() & weights.keys()
    assert len(shared) >= 6
    own = {name: weights[name] for name in shared}
    torch.testing.assert_close(own, {name: wanted[name] for name in shared}, atol=tolerance, rtol=tolerance)


def resume_booster(folder, cwd, *flags, ok=True):
    values = dict(
        model=dict(type=f"{HERE}:used_net"),
        criterion=dict(type="torch.nn:MSELoss"),
        data=dict(train=dict(type="tests.switching.ds_script:samples"), batch_size=BATCH, shuffle=False),
        train=dict(steps=STEPS, tensorboard=False),
    )
    (cwd / "config.json").write_text(json.dumps(values))
    return quick("train", "config.json", "--resume", folder, "--work-dir", "run", *flags, cwd=cwd, ok=ok)


@pytest.mark.parametrize(
    ("name", "backend", "count", "tolerance"),
    [("zero", "torch", 3, 2e-5), ("zero_in_shards", "colossalai", 1, 2e-5), ("gemini", "deepspeed", 2, 1e-2)],
)
def test_a_boosters_job_goes_on(boosted, tmp_path, name, backend, count, tolerance):
    done = resume_booster(boosted / name, tmp_path, "--backend", backend, "--zero", 3, "--nproc", count)
    assert_ends_as(load_file(tmp_path / "run/model.safetensors"), boosted / f"{name}.pt", tolerance)
    assert "any clipping" in done.stdout


def test_groups_without_names_must_be_given(boosted, tmp_path):
    assert "groups of 2 and 7 parameters" in resume_booster(boosted / "ddp", tmp_path, ok=False).stderr
    model = used_net()
    optimizer = two_groups(model)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
    with contextlib.closing(zerotrain.wrap(model, engine=dict(backend="torch"), optimizer=optimizer)) as engine:
        saved = engine.load(boosted / "ddp")
        scheduler.load_state_dict(saved["lr_scheduler"])
        for rows in torch.arange(STEPS * BATCH).view(STEPS, -1)[saved["global_steps"] :]:
            x, y = samples()[rows]
            engine.backward(F.mse_loss(model(x), y))
            engine.step()
            scheduler.step()
    assert_ends_as(model.state_dict(), boosted / "ddp.pt")


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickled_code_runs(boosted, tmp_path):
    shutil.copytree(boosted / "zero", tmp_path / "copy")
    state = torch.load(tmp_path / "copy/optimizer.pt")
    state["param_groups"][0]["note"] = RunsCode(tmp_path / "ran")
    torch.save(state, tmp_path / "copy/optimizer.pt")
    resume_booster("copy", tmp_path, "--backend", "torch")
    assert_ends_as(load_file(tmp_path / "run/model.safetensors"), boosted / "zero.pt")
    assert not (tmp_path / "ran").exists()


def config_of(model, steps=STEPS, **more):
    data = dict(train=texts(), batch_size=4, shuffle=False)
    train = dict(steps=steps, tensorboard=False)
    return dict(model=model, data=data, train=train, engine=dict(backend="torch", zero=3)) | more


def by_name(trained, **lora):
    return dict(type="huggingface", name=str(trained / "base"), **lora)


@pytest.mark.parametrize("name", ["full", "lora", "on_deepspeed"])
def test_a_trainers_job_goes_on_from_a_config(trained, tmp_path, name):
    model = by_name(trained, **dict(lora=LORA) if name == "lora" else {})
    zerotrain.train(config_of(model), work_dir=tmp_path, resume=trained / name / SAVED)
    assert_ends_as(load_file(tmp_path / "model.safetensors"), trained / f"{name}.pt", prefix="base_model.model.")


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_trainers_job_goes_on_with_a_ready_model(trained, tmp_path, name):
    """Its `output_dir` stands for its newest checkpoint. The model is a plain one afterwards."""
    shutil.copytree(trained / name, tmp_path / "output", ignore=shutil.ignore_patterns(f"checkpoint-{STEPS}"))
    model = language_model(trained, lora=name == "lora")
    zerotrain.train(config_of(model), work_dir=tmp_path / "run", resume=tmp_path / "output")
    assert_ends_as(model.state_dict(), trained / f"{name}.pt")
    assert all(type(module._parameters) is dict and "forward" not in vars(module) for module in model.modules())
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])["step"] == STEPS


def test_an_adapter_is_fine_tuned(trained, tmp_path):
    config = config_of(by_name(trained, lora=LORA), steps=1, optimizer=dict(lr=0))
    zerotrain.train(config, work_dir=tmp_path, finetune=trained / "lora" / f"checkpoint-{STEPS}")
    assert_ends_as(load_file(tmp_path / "model.safetensors"), trained / "lora.pt", prefix="base_model.model.")


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        (None, r"the model has none.*model\.lora=dict\(r=2, .*lora_alpha=6"),
        (LORA | dict(lora_alpha=2), "trained with lora_alpha=6"),
        (LORA | dict(r=4), "another rank"),
        (LORA | dict(target_modules=["c_attn"]), "no place for .*wte"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(trained, tmp_path, lora, words):
    with pytest.raises(zerotrain.InputError, match=words):
        zerotrain.train(config_of(by_name(trained, lora=lora)), work_dir=tmp_path, finetune=trained / "lora" / SAVED)


def test_another_model_is_refused(trained, tmp_path):
    config = config_of(used_net(), criterion=F.mse_loss)
    with pytest.raises(zerotrain.InputError, match=r"it is of another model(.|\n)*--finetune"):
        zerotrain.train(config, work_dir=tmp_path, resume=trained / "full" / SAVED)

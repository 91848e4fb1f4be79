"""Adapters train as in a plain loop with peft, and the base is never stored."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import launch
from tests.integrations.conftest import ENGINES, at_stage_3
from tests.integrations.runner import train_all
from tests.integrations.test_huggingface import batch_of, plain_loop
from tests.integrations.tiny_transformers import LongSentences, Sentences
from tests.quick import quick
from zerotrain.engine.model.modes import Modes
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface import HuggingFaceModel

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
LORA = dict(r=2, target_modules=["q_proj", "v_proj"])


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, tiny):
    def job(backend, *more):
        adapters = ["model.lora.r=2", "model.lora.target_modules=[q_proj,v_proj]"]
        return [tiny / "mixtral.json", *at_stage_3(backend), *adapters, *more]

    folder = tmp_path_factory.mktemp("two_ranks")
    jobs = {f"lora_{backend}": job(backend, "checkpoint.every_steps=2") for backend in dict(ENGINES)}
    jobs["lora_resumed"] = job("deepspeed", "--resume", folder / "lora_torch/checkpoints/step_00000002")
    jobs["lora_half"] = job("deepspeed", "engine.half_weights=True", "--precision", "bf16")
    train_all(folder, 2, jobs)
    return folder


def base(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny / "mixtral", dtype=torch.float32)


@pytest.mark.parametrize("run", [*(f"lora_{backend}" for backend in dict(ENGINES)), "lora_resumed"])
def test_the_export_is_the_plain_loops_adapter_and_can_be_merged(two_ranks, tiny, run):
    torch.manual_seed(0)
    expected = peft.get_peft_model(base(tiny), peft.LoraConfig(**LORA))
    plain_loop(expected, LongSentences())
    loaded = peft.PeftModel.from_pretrained(base(tiny), two_ranks / run / "huggingface")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    with torch.no_grad():
        loss = loaded.merge_and_unload()(**batch_of(LongSentences(), range(12))).loss.item()
    assert loss == pytest.approx(launch.records(two_ranks / run, "val")[-1]["loss"], rel=1e-5)


def test_no_file_of_the_run_holds_the_base(two_ranks):
    names = {name for path in (two_ranks / "lora_torch").rglob("*.safetensors") for name in load_file(path)}
    assert len(names) > 8 and all("lora_" in name for name in names)


def test_half_weights_stay_near(two_ranks):
    half, exact = ([step["loss"] for step in launch.records(two_ranks / run)] for run in ("lora_half", "lora_torch"))
    assert half == pytest.approx(exact, rel=0.01)


def test_adapters_are_refused_on_another_base(two_ranks, tiny, tmp_path):
    other = shutil.copytree(tiny / "mixtral", tmp_path / "other")
    path = min(other.glob("*.safetensors"))
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    run = two_ranks / "lora_torch"
    done = quick("eval", run / "config.json", run, "--cfg-options", f"model.name={other}", cwd=tmp_path, ok=False)
    assert "trained on other weights than" in done.stderr and "Traceback" not in done.stderr


def test_the_bases_dropout_is_on_in_training(tiny):
    assert Modes(HuggingFaceModel(str(tiny / "mixtral"), lora=LORA)).left_in_eval() == []


def test_a_new_head_must_be_saved_with_the_adapter(tiny):
    settings = dict(name=str(tiny / "gpt2"), architecture="AutoModelForSequenceClassification", pad_token_id=0)
    with pytest.raises(InputError, match=r"score would stay at random weights.*modules_to_save=\['score'\]"):
        HuggingFaceModel(**settings, lora=dict(fan_in_fan_out=True))
    for way_out in (dict(modules_to_save=["score"]), dict(task_type="SEQ_CLS")):
        model = HuggingFaceModel(**settings, lora=dict(fan_in_fan_out=True, **way_out))
        model(batch_of(Sentences(), range(2)) | dict(labels=torch.tensor([0, 1]))).backward()
        assert model.get_parameter("score.modules_to_save.default.weight").grad.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(lora=dict(lora_alfa=4)), "Unknown key model.lora.lora_alfa.*lora_alpha"),
        (dict(lora=dict(target_modules=["nothing"])), "model.lora: .*nothing"),
        (dict(lora=dict(init_lora_weights="pissa")), "changes the base"),
        (dict(lora=dict(r=2), pretrained=False), "adapts saved weights"),
    ],
)
def test_bad_settings_are_named(tiny, settings, message):
    with pytest.raises(InputError, match=message):
        HuggingFaceModel(str(tiny / "gpt2"), **settings)

"""DPO gives a plain loop's weights on any engine, and TRL's loss on the same rows."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.harness.peers import trl_library
from tests import launch
from tests.integrations.conftest import ENGINES, at_stage_3
from tests.integrations.preference_pairs import (
    LORA,
    VOCABULARY,
    as_messages,
    plain_scores,
    text_rows,
    write_model,
    write_rows,
)
from tests.integrations.test_lazy_logits import LargestTensor
from tests.quick import quick, quick_python
from zerotrain.engine.model.modes import Modes
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.dpo import DPO
from zerotrain.integrations.huggingface.preferences import Preferences

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
BACKENDS = list(dict(ENGINES))
# The ranks differ in their tokens, their micro-batches of two pairs and of one, and their shares of the five held out.
BATCH = 6
STEPS = 3
RATE = 0.5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("dpo")
    # Any dropout that were left on would show in the weights.
    write_model(made / "model", attention_dropout=0.5)
    write_rows(made / "pairs.jsonl", map(as_messages, text_rows(24)))
    return made


def pairs(folder, split="train"):
    return Preferences(str(folder / "pairs.jsonl"), str(folder / "model"), split=split, val_fraction=0.2)


def base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model")


@pytest.fixture(scope="module")
def two_ranks(folder):
    rows = dict(type="huggingface_preferences", root="pairs.jsonl", tokenizer="model", val_fraction=0.2)
    config = dict(
        model=dict(type="huggingface_dpo", name="model"),
        data=dict(train=rows, val=dict(rows, split="val"), batch_size=BATCH, shuffle=False),
        optimizer=dict(type="sgd", lr=RATE),
        train=dict(steps=STEPS),
        hooks=[dict(type="huggingface_folder")],
    )
    (folder / "full.json").write_text(json.dumps(config))
    config["model"]["lora"] = LORA
    (folder / "lora.json").write_text(json.dumps(config))
    variants = dict(
        lora_deepspeed=["engine.recompute=[blocks]"],
        lora_colossalai=["engine.recompute=[blocks]", "engine.accumulate=2"],
        lora_torch=["model.gradient_checkpointing=True"],
        full_torch=["engine.recompute=[blocks]", "checkpoint.every_steps=2"],
    )
    jobs = {
        f"{kind}_{backend}": [f"{kind}.json", *at_stage_3(backend), *variants.get(f"{kind}_{backend}", [])]
        for kind in ("lora", "full")
        for backend in BACKENDS
    }
    jobs["full_resumed"] = ["full.json", *at_stage_3("deepspeed"), "--resume", "full_torch/checkpoints/step_00000002"]
    lines = [[*map(str, words), "--work-dir", name] for name, words in jobs.items()]
    preloaded = ["zerotrain.integrations.huggingface.dpo", "peft", "transformers.models.llama.modeling_llama"]
    quick_python("-m", "tests.integrations.runner", 2, json.dumps(lines), *preloaded, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def plain_loops(folder):
    """For each kind the trained model, its losses, and its scores on the held-out pairs. The reference is a copy."""
    found = {}
    reference = base(folder)
    samples = list(pairs(folder))
    for kind in ("lora", "full"):
        policy = base(folder)
        if kind == "lora":
            torch.manual_seed(0)
            policy = peft.get_peft_model(policy, peft.LoraConfig(**LORA))
        optimizer = torch.optim.SGD(policy.parameters(), lr=RATE)
        losses = []
        for step in range(STEPS):
            optimizer.zero_grad()
            loss, _ = plain_scores(policy, reference, samples[step * BATCH : (step + 1) * BATCH])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        found[kind] = policy, losses, plain_scores(policy, reference, pairs(folder, "val"))
    return found


@pytest.mark.parametrize("run", [*(f"{kind}_{name}" for kind in ("lora", "full") for name in BACKENDS), "full_resumed"])
def test_unequal_shares_at_stage_3_equal_the_plain_loop(two_ranks, plain_loops, run):
    expected, losses, (held_out_loss, margin) = plain_loops[run.partition("_")[0]]
    saved = two_ranks / run / "huggingface"
    if run.startswith("lora"):
        trained = peft.PeftModel.from_pretrained(base(two_ranks), saved)
    else:
        trained, report = transformers.AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
        assert not any(report.values())
    torch.testing.assert_close(trained.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)
    assert launch.records(two_ranks / run)[-1]["loss"] == pytest.approx(losses[-1], rel=1e-4)
    scores = launch.records(two_ranks / run, "val")[-1]
    assert abs(margin) > 1e-3
    assert [scores["loss"], scores["reward_margin"]] == pytest.approx([held_out_loss.item(), margin], abs=1e-5)


def test_no_file_of_a_run_holds_the_reference(two_ranks):
    files = list((two_ranks / "full_torch").rglob("*.safetensors"))
    names = {name for path in files for name in load_file(path)}
    assert len(files) > 2 and any("q_proj" in name for name in names)
    assert not any("reference.model" in name for name in names)


def test_other_first_weights_than_the_references_are_refused(two_ranks):
    done = quick("train", "lora.json", "--finetune", "lora_torch", *at_stage_3("torch"), cwd=two_ranks, ok=False)
    assert "give that folder as model.name" in done.stderr and "Traceback" not in done.stderr


def test_with_lora_there_is_no_second_copy(folder):
    sizes = [sum(p.numel() for p in DPO(str(folder / "model"), lora=lora).parameters()) for lora in (LORA, None)]
    assert sizes[0] < 1.01 * base(folder).num_parameters() and sizes[1] == 2 * base(folder).num_parameters()


def test_weights_are_refused_on_another_reference(folder, tmp_path):
    other = shutil.copytree(folder / "model", tmp_path / "other")
    path = other / "model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    with pytest.raises(InputError, match=r"against another reference than .*other"):
        DPO(str(other)).load_state_dict(DPO(str(folder / "model")).state_dict())


@pytest.mark.parametrize("lora", [None, LORA | dict(modules_to_save=["model.norm"])])
def test_the_reference_has_no_dropout_and_does_not_follow_the_training(folder, lora):
    model = DPO(str(folder / "model"), lora=lora, disable_dropout=False)
    Modes(model)
    model.train()
    data = pairs(folder)
    batch = data.collate(list(data))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.1)
        found = model._reference_log_probabilities(batch)
        expected = DPO(str(folder / "model"))._log_probabilities(base(folder), None, batch)
        torch.testing.assert_close(found, expected)
        assert model(batch)["loss"] != model(batch)["loss"]


def test_new_tokens_start_alike_in_the_reference(folder):
    model = DPO(str(folder / "model"), resize_token_embeddings=VOCABULARY + 8)
    assert torch.equal(model.lm_head.weight, model.reference.model.lm_head.weight)


@pytest.mark.parametrize("lora", [None, LORA])
def test_neither_pass_holds_all_its_logits(folder, tmp_path, lora):
    data = Preferences(write_rows(tmp_path / "long.jsonl", text_rows(8, 80)), str(folder / "model"), val_fraction=0)
    batch = data.collate(list(data))
    model = DPO(str(folder / "model"), lora=lora).train()
    with LargestTensor() as largest:
        loss = model(batch)["loss"]
        loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert VOCABULARY < largest.numel < batch["completion_mask"].sum() * VOCABULARY / 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(beta=0.0), "model.beta must be above 0"),
        (dict(loss_type="sigmod"), "model.loss_type must be"),
        (dict(pretrained=False), "model.pretrained=True"),
        (dict(lora=dict(bias="all")), "the base is the reference"),
        (dict(lora=dict(lora_dropout=0.1)), "model.disable_dropout=False"),
        (dict(architecture="AutoModelForSequenceClassification"), "takes a causal language model"),
    ],
)
def test_settings_that_cannot_work_are_refused(folder, settings, message):
    with pytest.raises(InputError, match=message):
        DPO(str(folder / "model"), **settings)


def test_a_batch_of_single_texts_is_refused(folder):
    tokens = torch.ones(2, 4, dtype=torch.int64)
    with pytest.raises(InputError, match="huggingface_preferences"):
        DPO(str(folder / "model"))(dict(input_ids=tokens, labels=tokens))


@pytest.mark.slow
@pytest.mark.ci
def test_the_tokens_the_loss_and_the_gradient_are_trls(tmp_path):
    if trl_library.absence():
        pytest.skip(trl_library.absence())
    done = quick_python("-m", "tests.integrations.dpo_beside_trl", tmp_path)
    assert done.stdout.count("equals TRL") == 4

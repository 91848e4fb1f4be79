"""`export --format huggingface` gives what transformers and peft give, and destroys nothing."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import launch
from tests.quick import quick_python
from zerotrain import export
from zerotrain.cli import main
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface import shards
from zerotrain.integrations.huggingface.trained_weights import in_type

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

from tests.integrations.export_runs import ADAPTED, BATCH, CHAT_TEMPLATE, TEMPLATE  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    quick_python("-m", "tests.integrations.export_runs", cwd=folder)
    return folder


def exported(run, out, **options):
    return export(run, out, format="huggingface", **options)


def loaded(folder, **keys):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **keys)
    assert not any(report.values())
    return model


def base_of(runs, name):
    base, _, keys = ADAPTED[name]
    model = loaded(runs / base, dtype=torch.float32)
    if keys:
        model.resize_token_embeddings(keys["resize_token_embeddings"], mean_resizing=False)
    return model


def trained(runs, name):
    """peft's own model, filled from the run's plain file."""
    model = peft.get_peft_model(base_of(runs, name), peft.LoraConfig(r=2, **ADAPTED[name][1]))
    report = model.get_base_model().load_state_dict(load_file(runs / name / "model.safetensors"), strict=False)
    assert report.unexpected_keys == ["lora_base._extra_state"]
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(BATCH).logits


def files_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("name", ADAPTED)
def test_the_adapter_and_the_merged_model_are_pefts(runs, tmp_path, name):
    expected = trained(runs, name)
    assert not torch.allclose(logits(expected), logits(base_of(runs, name)), atol=0.01)
    adapter = peft.PeftModel.from_pretrained(base_of(runs, name), exported(runs / name, tmp_path / "adapter"))
    assert torch.equal(logits(adapter), logits(expected))
    merged = loaded(exported(runs / name, tmp_path / "merged", merge_lora=True, dtype="float32"))
    torch.testing.assert_close(logits(merged), logits(expected), rtol=0, atol=1e-4)
    # There peft also changes the head, which shares the embedding's weight and had no adapter.
    if name != "tied_target":
        torch.testing.assert_close(merged.state_dict(), expected.merge_and_unload().state_dict(), rtol=0, atol=0)
        assert merged.config.tie_word_embeddings == expected.config.tie_word_embeddings


@pytest.mark.parametrize("name", ["plain", "experts"])
def test_a_merged_model_has_the_type_and_the_names_of_the_bases_files(runs, tmp_path, monkeypatch, name):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    out = exported(runs / name, tmp_path, merge_lora=True)
    assert len(list(out.glob("*.safetensors"))) > 2
    written, base = files_in(out), files_in(runs / ADAPTED[name][0])
    assert {key: each.dtype for key, each in written.items()} == dict.fromkeys(base, torch.bfloat16)
    expected = trained(runs, name).merge_and_unload().bfloat16()
    torch.testing.assert_close(loaded(out).state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_pipeline_chats_with_the_adapter_and_with_the_merged_model(runs, tmp_path):
    answers = []
    for flags in ([], ["--merge-lora", "--dtype", "float32"]):
        assert main(["export", str(runs / "plain"), str(tmp_path), "--format", "huggingface", *flags]) == 0
        pipeline = transformers.pipeline("text-generation", str(tmp_path), dtype=torch.float32)
        assert pipeline.model.generation_config.repetition_penalty == 1.5
        answers.append(pipeline([dict(role="user", content="w3 w4")], max_new_tokens=4, do_sample=False))
    assert answers[0] == answers[1]
    assert not list(tmp_path.glob("adapter*"))


def test_the_best_the_last_and_the_average_need_only_the_run_folder(runs, tmp_path):
    run = shutil.copytree(runs / "full", tmp_path / "run")
    records = launch.records(run, "val")
    best = min(record["loss"] for record in records)
    assert best < records[-1]["loss"] - 0.01
    for options, loss in [
        (dict(best=True), best),
        ({}, records[-1]["loss"]),
        (dict(ema=True), records[-1]["ema/loss"]),
    ]:
        model = loaded(exported(run, tmp_path / "out", dtype=torch.float32, **options))
        assert model(BATCH[2:], labels=BATCH[2:]).loss.item() == pytest.approx(loss, rel=1e-5)
    assert loaded(run / "huggingface")(BATCH[2:], labels=BATCH[2:]).loss.item() == pytest.approx(best, rel=1e-5)
    assert loaded(exported(run, tmp_path / "out")).dtype == torch.bfloat16


@pytest.mark.parametrize(("name", "end"), [("plain", 0), ("text", 5), ("full", 7)])
def test_the_datas_tokenizer_goes_before_the_bases(runs, tmp_path, monkeypatch, name, end):
    monkeypatch.chdir(runs)
    out = exported(runs / name, tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == f"{TEMPLATE}w{end}"
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == ([end, 0] if end else 0)


def test_the_datas_chat_template_and_the_bases_processor_come_along(runs, tmp_path):
    out = exported(runs / "chat", tmp_path / "chat", tokenizer=runs / "other_tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (CHAT_TEMPLATE, "w5")
    out = exported(runs / "conv1d", tmp_path / "processor")
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"do_resize": False}
    assert not (out / "tokenizer_config.json").exists()


@pytest.mark.parametrize(("name", "base"), [("coded_at_load", "llama"), ("coded_folder", "coded")])
def test_a_quantised_base_is_merged_in_16_bits(runs, tmp_path, name, base):
    pytest.importorskip("bitsandbytes")
    model = transformers.AutoModelForCausalLM.from_pretrained(runs / base, dtype=torch.float32)
    if base == "coded":
        model = model.dequantize()
    adapted = peft.PeftModel.from_pretrained(model, exported(runs / name, tmp_path))
    merged = loaded(exported(runs / name, tmp_path, merge_lora=True))
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().bfloat16().state_dict(), rtol=0, atol=0)


def test_values_that_float16_cannot_hold_are_refused():
    with pytest.raises(InputError, match="w has values that are too large for float16"):
        in_type("w", torch.tensor([1.0, 1e5]), torch.float16)


def test_the_teacher_is_left_out_and_two_trained_models_need_a_choice(runs, tmp_path):
    with pytest.raises(InputError, match=r'trained 2 of .*--module, as "teacher" or "student"'):
        exported(runs / "both", tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    for name, module in [("distilled", None), ("both", "teacher")]:
        model = loaded(exported(runs / name, tmp_path / name, module=module, dtype="float32"))
        prefix = f"{module or 'student'}."
        whole = load_file(runs / name / "model.safetensors")
        expected = {key.removeprefix(prefix): each for key, each in whole.items() if key.startswith(prefix)}
        torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_a_peft_object_on_a_changed_base_can_only_be_merged(runs, tmp_path):
    with pytest.raises(InputError, match=r"differs from its files, as in .*ln_f.bias.*--merge-lora"):
        exported(runs / "object", tmp_path)
    merged = loaded(exported(runs / "object", tmp_path, merge_lora=True))
    torch.testing.assert_close(logits(merged), load_file(runs / "object.safetensors")["logits"], rtol=0, atol=1e-4)


def test_a_run_with_no_description_is_exported_from_its_config(runs, tmp_path, monkeypatch):
    """Earlier releases wrote none."""
    monkeypatch.chdir(runs)
    for name, options in [("text", {}), ("dora", {}), ("resized", dict(merge_lora=True))]:
        run = shutil.copytree(runs / name, tmp_path / name, ignore=shutil.ignore_patterns("huggingface"))
        expected = files_in(exported(runs / name, tmp_path / f"{name}_described", **options))
        torch.testing.assert_close(files_in(exported(run, run / "out", **options)), expected, rtol=0, atol=0)


def test_a_merge_takes_the_base_from_another_place_but_no_other_base(runs, tmp_path):
    moved = shutil.copytree(runs / "gpt2", tmp_path / "moved")
    out = exported(runs / "conv1d", tmp_path / "out", base=moved)
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == str(moved)
    exported(runs / "conv1d", out, merge_lora=True, base=moved)
    save_file({name: each + 1 for name, each in files_in(moved).items()}, moved / "model.safetensors")
    with pytest.raises(InputError, match="trained on other weights than"):
        exported(runs / "conv1d", out, merge_lora=True, base=moved)
    config = json.loads((moved / "config.json").read_text())
    (moved / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(InputError, match=r"holds quantised weights.*Leave out --merge-lora"):
        exported(runs / "conv1d", out, merge_lora=True, base=moved)


def test_nothing_of_the_users_is_replaced(runs, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(InputError, match=r"config.json is not known as zerotrain's"):
        exported(runs / "plain", tmp_path, merge_lora=True)
    with pytest.raises(InputError, match=r"config.json would be loaded in place of this export"):
        exported(runs / "plain", tmp_path, overwrite=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("config.json", "mine")]
    with pytest.raises(InputError, match="the model itself"):
        exported(runs / "plain", runs / "llama", merge_lora=True, overwrite=True)
    with pytest.raises(InputError, match="belongs to the run"):
        exported(runs / "plain", runs / "plain", merge_lora=True, overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(format="huggingface", merge_lora=True), "has no adapter to merge"),
        (dict(format="huggingface", dtype="int8"), "dtype must be one of"),
        (dict(format="huggingface", module="pupil"), '"pupil" is the place of none'),
        (dict(format="gguf"), "no format 'gguf'"),
        (dict(dtype="bfloat16"), "--dtype goes with --format huggingface"),
        ({}, "For a folder, give --format huggingface"),
    ],
)
def test_what_cannot_take_effect_is_refused(runs, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        export(runs / "distilled", tmp_path / "out", **options)

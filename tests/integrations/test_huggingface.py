"""transformers models train as in a plain loop, and load again with from_pretrained."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

from tests import launch
from tests.integrations.conftest import ENGINES, at_stage_3
from tests.integrations.runner import train_all
from tests.integrations.tiny_transformers import WORDS, LongSentences, Pictures, Sentences
from tests.quick import quick
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface import HuggingFaceModel, TokenisedText

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("two_ranks")
    jobs = {"resnet": [tiny / "resnet.json", *at_stage_3("torch")]}
    for backend in dict(ENGINES):
        jobs[f"gpt2_{backend}"] = [tiny / "gpt2.json", *at_stage_3(backend), "engine.recompute=[blocks]"]
        jobs[f"mixtral_{backend}"] = [tiny / "mixtral.json", *at_stage_3(backend)]
    train_all(folder, 2, jobs)
    return folder


def batch_of(dataset, indices):
    return default_collate([dataset[i] for i in indices])


def plain_loop(model, dataset):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.01, eps=1e-3)
    for step in range(3):
        optimizer.zero_grad()
        model(**batch_of(dataset, range(4 * step, 4 * step + 4))).loss.backward()
        optimizer.step()
    return dict(model.state_dict())


def assert_loads_with_its_loss(cls, run, dataset):
    model, report = cls.from_pretrained(run / "huggingface", output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        loss = model(**batch_of(dataset, range(len(dataset)))).loss.item()
    print(f"{run.name}: zerotrain {launch.records(run, 'val')[-1]['loss']:.6f}, from_pretrained {loss:.6f}")
    assert loss == pytest.approx(launch.records(run, "val")[-1]["loss"], rel=1e-5)
    return model


def units_of(run):
    return json.loads((run / "run.json").read_text())["units"]


@pytest.mark.parametrize("backend", dict(ENGINES))
def test_a_language_model_at_stage_3_with_recomputed_blocks(two_ranks, tiny, backend):
    run, cls = two_ranks / f"gpt2_{backend}", transformers.AutoModelForCausalLM
    expected = plain_loop(cls.from_pretrained(tiny / "gpt2"), Sentences())
    torch.testing.assert_close(load_file(run / "model.safetensors"), expected, rtol=0, atol=1e-5)
    assert units_of(run) == ["transformer.h.0", "transformer.h.1"]
    model = assert_loads_with_its_loss(cls, run, Sentences())
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.parametrize("backend", dict(ENGINES))
def test_a_model_in_bf16_files_is_loaded_by_pieces(two_ranks, tiny, backend):
    run, cls = two_ranks / f"mixtral_{backend}", transformers.AutoModelForCausalLM
    expected = plain_loop(cls.from_pretrained(tiny / "mixtral", dtype=torch.float32), LongSentences())
    torch.testing.assert_close(load_file(run / "model.safetensors"), expected, rtol=0, atol=1e-5)
    assert_loads_with_its_loss(cls, run, LongSentences())


def test_a_vision_model_at_stage_3(two_ranks, tiny):
    run, cls = two_ranks / "resnet", transformers.AutoModelForImageClassification
    expected = plain_loop(cls.from_pretrained(tiny / "resnet"), Pictures())
    torch.testing.assert_close(load_file(run / "model.safetensors"), expected, rtol=0, atol=1e-4)
    assert_loads_with_its_loss(cls, run, Pictures())


def test_a_new_head_is_reported_and_the_rest_is_kept(tiny, caplog):
    saved, model = (
        load_file(tiny / "resnet" / "model.safetensors"),
        HuggingFaceModel(str(tiny / "resnet"), num_labels=5),
    )
    name = "resnet.embedder.embedder.convolution.weight"
    assert torch.equal(model.state_dict()[name], saved[name])
    assert model.state_dict()["classifier.1.bias"].shape == (5,) and "classifier.1.weight" in caplog.text
    assert not torch.equal(HuggingFaceModel(str(tiny / "resnet"), pretrained=False).state_dict()[name], saved[name])


def test_errors_name_the_way_out(tiny, tmp_path):
    name, tokens = str(tiny / "gpt2"), torch.zeros(1, 4, dtype=torch.long)
    for message, attempt in {
        "Did you mean n_layer": lambda: HuggingFaceModel(name, n_layers=1),
        "no class AutoModelForPoems": lambda: HuggingFaceModel(name, "AutoModelForPoems"),
        "a folder that save_pretrained wrote": lambda: HuggingFaceModel(str(tmp_path)),
        'Samples need "labels"': lambda: HuggingFaceModel(name)({"input_ids": tokens}),
        "samples that are dicts": lambda: HuggingFaceModel(name).loss_weight(tokens),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()


@pytest.fixture
def texts(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("ZEROTRAIN_CACHE", str(tmp_path / "cache"))

    def read(**settings):
        dataset = TokenisedText(str(tmp_path), str(tiny / "words"), **settings)
        return [" ".join(WORDS[token] for token in sample["labels"]) for sample in dataset]

    return read


def test_text_is_cut_into_windows_and_read_again_when_it_changes(tmp_path, texts):
    (tmp_path / "a.txt").write_text("to be or\r\nnot to be", encoding="utf-8-sig")
    (tmp_path / "b.txt").write_text("that is the question")
    assert texts(length=4, val_fraction=0.25) == ["to be or not", "to be <end> that"]
    assert texts(length=3, val_fraction=0.25, split="val") == ["is the question"]
    (tmp_path / "a.txt").write_text("not to")
    assert texts(length=4, val_fraction=0) == ["not to <end> that"]


@pytest.mark.parametrize(("content", "message"), [("to be".encode("utf-16"), "not UTF-8"), (b"", "too few")])
def test_bad_text_is_named(tmp_path, texts, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        texts()


def train_from_the_hub(config, run, *words):
    hub = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_CERT"))}
    quick("train", config, "--zero", 3, "--nproc", 2, "--work-dir", run, *words, cwd=launch.REPO, env=hub)


@pytest.mark.slow
@pytest.mark.ci
def test_distilgpt2_fine_tunes_at_stage_3(samples, tmp_path):
    name, run, cls = "distilbert/distilgpt2", tmp_path / "distilgpt2", transformers.AutoModelForCausalLM
    short = ["data.train.length=64", "data.val.length=64", "data.val.val_fraction=0.001", "schedule.warmup=0"]
    words = ["--data-root", samples("text"), "--steps", 4, "--batch-size", 2, "--cfg-options", *short]
    train_from_the_hub("huggingface/distilgpt2", run, *words)
    val = TokenisedText(samples("text"), name, 64, "val", 0.001)
    model = assert_loads_with_its_loss(cls, run, val)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert units_of(run) == [f"transformer.h.{i}" for i in range(6)]
    assert transformers.AutoTokenizer.from_pretrained(run / "huggingface").eos_token_id == 50256
    with torch.no_grad():
        before = cls.from_pretrained(name)(**batch_of(val, range(len(val)))).loss.item()
    print(f"before: {before:.6f}")
    assert launch.records(run, "val")[-1]["loss"] < before


@pytest.mark.slow
@pytest.mark.ci
def test_resnet_50_learns_which_photographs_show_people(samples, tmp_path):
    from tests.integrations.photographs import People

    data, run = dict(type="tests.integrations.photographs:People", root=str(samples("coco"))), tmp_path / "resnet50"
    config = dict(
        model=dict(type="huggingface", name="microsoft/resnet-50", num_labels=2),
        data=dict(train=data, val=data, batch_size=8),
        optimizer=dict(lr=3e-4),
        engine=dict(sync_bn=True),
        train=dict(steps=8),
        hooks=[dict(type="huggingface_folder")],
    )
    (tmp_path / "resnet50.json").write_text(json.dumps(config))
    train_from_the_hub(tmp_path / "resnet50.json", run)
    assert_loads_with_its_loss(transformers.AutoModelForImageClassification, run, People(data["root"]))
    losses = [record["loss"] for record in launch.records(run)]
    print(losses)
    assert losses[-1] < 0.8 * losses[0]


def test_a_language_model_continues_texts_as_generate_does(tiny, tmp_path):
    import transformers

    (tmp_path / "prompts").mkdir()
    for name, prompt in {"a": "to be or", "b": "that", "c": "the question"}.items():
        (tmp_path / "prompts" / f"{name}.txt").write_text(prompt)
    text = ["data.val.type=huggingface_text", "data.val.root=absent", f"data.val.tokenizer={tiny / 'words'}"]
    flags = ["--out", "out", "--zero", 3, "--nproc", 2, "--cfg-options", *text, "model.generation.max_new_tokens=4"]
    quick("predict", tiny / "gpt2.json", tiny / "gpt2", "prompts", *flags, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    model, words = (
        transformers.GPT2LMHeadModel.from_pretrained(tiny / "gpt2"),
        transformers.AutoTokenizer.from_pretrained(tiny / "words"),
    )
    for path in (tmp_path / "prompts").iterdir():
        tokens = model.generate(torch.tensor([words.encode(path.read_text())]), max_new_tokens=4)[0]
        assert (tmp_path / "out" / f"{path.stem}.continued.txt").read_text() == words.decode(
            tokens, skip_special_tokens=True
        )

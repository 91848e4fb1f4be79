"""Each key of from_pretrained gives what it gives there, or is refused. The hub is a cache in a local folder."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import launch
from tests.capped import capped
from tests.integrations.runner import train_all
from tests.integrations.test_huggingface import batch_of, plain_loop
from tests.integrations.tiny_transformers import WORDS, LongSentences, Pictures
from tests.weights.test_float8 import quantised
from zerotrain.config.build import build
from zerotrain.config.tokenizer import with_models_tokenizer
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface import HuggingFaceModel
from zerotrain.integrations.huggingface.repository import Repository

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
EMBEDDING = "model.embed_tokens.weight"
LORA = dict(r=2, target_modules=["q_proj"])
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def llama(seed):
    torch.manual_seed(seed)
    sizes = dict(num_hidden_layers=2, hidden_size=16, intermediate_size=32, num_attention_heads=2)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(WORDS), **sizes))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_is(model, expected):
    weights = {name: tensor for name, tensor in model.state_dict().items() if name in expected.state_dict()}
    torch.testing.assert_close(weights, dict(expected.state_dict()), rtol=0, atol=0)


@pytest.fixture(scope="module")
def cache(tmp_path_factory, tiny):
    """The model me/tiny. Its seed, and its tokenizer's length, are 0 on main, 1 at v1, and 2 in a subfolder of v1."""
    folder = tmp_path_factory.mktemp("hub")
    repository = folder / "models--me--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "v1"]):
        (repository / "refs" / revision).write_text(commit := f"{seed:040d}")
        snapshot = repository / "snapshots" / commit
        llama(seed).save_pretrained(snapshot)
        transformers.AutoTokenizer.from_pretrained(tiny / "words", model_max_length=100 + seed).save_pretrained(
            snapshot
        )
    llama(2).save_pretrained(snapshot / "inner")
    llama(3).save_pretrained(snapshot, variant="other")
    return dict(name="me/tiny", cache_dir=str(folder), local_files_only=True)


@pytest.fixture
def folder(tmp_path):
    llama(0).save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_the_keys_that_choose_files_reach_the_weights_the_tokenizer_and_the_bases_identity(cache):
    choices = [{}, dict(revision="v1"), dict(revision="v1", subfolder="inner"), dict(revision="v1", variant="other")]
    identities = set()
    for seed, keys in enumerate(choices):
        assert_is(HuggingFaceModel(**cache, **keys), llama(seed))
        identities.add(HuggingFaceModel(**cache, **keys, lora=LORA).lora_base.digest)
        hook = dict(type="huggingface_folder", tokenizer="me/tiny")
        tokenizer = build(with_models_tokenizer(hook, dict(type="huggingface", **cache, **keys)), "hook").tokenizer
        assert tokenizer.model_max_length == 100 + min(seed, 1)
    assert len(identities) == len(choices)
    with pytest.raises(InputError, match='revision "v9"'):
        HuggingFaceModel(**cache, revision="v9")


def test_the_token_goes_with_every_request_for_a_file(cache, monkeypatch):
    tokens = {}
    real = transformers.utils.hub.cached_files

    def spy(*arguments, **named):
        for file in named.get("filenames") or arguments[1]:
            tokens.setdefault(file, set()).add(named.get("token"))
        return real(*arguments, **named)

    monkeypatch.setattr(transformers.utils.hub, "cached_files", spy)
    HuggingFaceModel(**cache, token="made-up", lora=LORA)
    assert tokens["config.json"] == tokens["model.safetensors"] == {"made-up"}


@pytest.mark.parametrize("keys", [dict(dtype="bfloat16"), dict(torch_dtype=torch.float16), dict(dtype="auto")])
def test_dtype_gives_the_weights_that_it_gives_in_transformers(folder, keys):
    assert_is(HuggingFaceModel(str(folder), **keys), transformers.LlamaForCausalLM.from_pretrained(folder, **keys))


def test_a_models_own_code_runs_only_if_it_is_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(OWN_CODE)
    auto_map = dict(AutoConfig="own.OwnConfig", AutoModelForCausalLM="own.OwnModel")
    edit_config(folder, model_type="own", architectures=["OwnModel"], auto_map=auto_map)
    with pytest.raises(InputError, match="set trust_remote_code=True"):
        HuggingFaceModel(str(folder))
    for keys in (dict(pretrained=False), dict(architecture="AutoModelForCausalLM"), {}):
        model = HuggingFaceModel(str(folder), trust_remote_code=True, **keys)
        assert type(model.original).__name__ == "OwnModel"
    assert_is(model, llama(0))


@pytest.mark.parametrize("key", ["vocab_size", "resize_token_embeddings"])
def test_a_larger_vocabulary_keeps_the_trained_rows(folder, key):
    model = HuggingFaceModel(str(folder), pad_token_id=len(WORDS), **{key: len(WORDS) + 3})
    for name in (EMBEDDING, "lm_head.weight"):
        saved = llama(0).get_parameter(name)
        old_rows, new_rows = model.get_parameter(name).split(len(WORDS))
        assert torch.equal(old_rows, saved)
        torch.testing.assert_close(new_rows, saved.mean(0).expand(3, -1))
    assert (model.original.config.vocab_size, model.original.config.pad_token_id) == (len(WORDS) + 3, len(WORDS))


def test_another_alphabet_is_a_new_head_where_no_tokens_are_embedded(tmp_path):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, conv_dim=[4] * 7)
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes)).save_pretrained(tmp_path)
    assert HuggingFaceModel(str(tmp_path), vocab_size=40).get_parameter("lm_head.weight").shape == (40, 16)
    with pytest.raises(InputError, match="no embedding of tokens"):
        HuggingFaceModel(str(tmp_path), resize_token_embeddings=40)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(revision="v1"), "is a folder"),
        (dict(revison="v1"), "Did you mean revision"),
        (dict(dtype="float64"), "model.dtype must be"),
        (dict(device_map="auto", load_in_4bit=True), "device_map cannot take effect.*\nmodel.load_in_4bit cannot"),
        (dict(vocab_size=12, resize_token_embeddings=12), "at most one of"),
        (dict(intermediate_size=64), "would be lost.*ignore_mismatched_sizes=True"),
    ],
)
def test_what_cannot_take_effect_or_would_lose_the_trained_body_is_refused(folder, keys, message):
    with pytest.raises(InputError, match=message):
        HuggingFaceModel(str(folder), **keys)


def test_a_misspelt_key_of_an_inner_config_is_refused(tmp_path):
    transformers.CLIPConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"model.text_config.attention_dropuot. Did you mean attention_dropout"):
        HuggingFaceModel(str(tmp_path), text_config=dict(attention_dropuot=0.1))


def test_weights_of_the_body_start_anew_only_on_request(folder, caplog):
    HuggingFaceModel(str(folder), intermediate_size=64, ignore_mismatched_sizes=True)
    HuggingFaceModel(str(folder), num_hidden_layers=3)
    assert "6 tensors, which start anew" in caplog.text and "9 tensors, which start anew" in caplog.text
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="lacks 1 of the 20 weights"):
        HuggingFaceModel(str(folder))
    edit_config(folder, model_type="opt", ffn_dim=8, word_embed_proj_dim=16)
    with pytest.raises(InputError, match="weights in the body of OPTForCausalLM"):
        HuggingFaceModel(str(folder), "AutoModelForCausalLM")


def test_float8_weights_get_their_scales_or_are_refused(folder):
    weights = load_file(folder / "model.safetensors")
    meant = {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name], weights[f"{name}_scale_inv"], meant[name] = quantised(weights[name], 8, 8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"weight_scale_inv.*--finetune"):
        HuggingFaceModel(str(folder))
    edit_config(folder, quantization_config=dict(quant_method="fp8", weight_block_size=[8, 8]))
    model = HuggingFaceModel(str(folder))
    torch.testing.assert_close({name: model.get_parameter(name).data for name in meant}, meant)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny, cache):
    folder = tmp_path_factory.mktemp("loading")
    config = json.loads((tiny / "gpt2.json").read_text())
    config["model"] = dict(type="huggingface", **cache, revision="v1", resize_token_embeddings=len(WORDS) + 3)
    config["hooks"][0]["tokenizer"] = cache["name"]
    (folder / "pinned.json").write_text(json.dumps(config))
    engine = ["--backend", "torch", "--zero", 3, "--cfg-options", "train.tensorboard=False"]
    jobs = {
        "still": ["pinned.json", *engine, "model.dtype=bfloat16", "optimizer.lr=0"],
        "adapted": ["pinned.json", *engine, "model.lora.r=2", "model.lora.target_modules=[q_proj]"],
        "norms": [tiny / "resnet.json", *engine, "model.lora.r=2", "model.lora.target_modules=[convolution]"],
        "half_norms": [tiny / "resnet.json", *engine, "model.dtype=bfloat16"],
        "as_saved": [tiny / "mixtral.json", *engine, "model.dtype=auto"],
    }
    train_all(folder, 2, jobs)
    return folder


def test_the_exported_folder_has_the_revision_the_type_and_the_trained_rows(runs):
    model = transformers.AutoModelForCausalLM.from_pretrained(runs / "still" / "huggingface")
    assert model.dtype == torch.bfloat16 and model.config.vocab_size == len(WORDS) + 3
    assert torch.equal(model.get_parameter(EMBEDDING)[: len(WORDS)], llama(1).get_parameter(EMBEDDING).bfloat16())
    assert transformers.AutoTokenizer.from_pretrained(runs / "still" / "huggingface").model_max_length == 101
    assert {tensor.dtype for tensor in load_file(runs / "still" / "model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize(
    ("run", "name", "cls", "samples"),
    [
        ("as_saved", "mixtral", "AutoModelForCausalLM", LongSentences()),
        ("half_norms", "resnet", "AutoModelForImageClassification", Pictures()),
    ],
)
def test_weights_loaded_in_half_train_from_those_values_in_fp32(runs, tiny, run, name, cls, samples):
    start = getattr(transformers, cls).from_pretrained(tiny / name, dtype=torch.bfloat16)
    for tensor in (*start.parameters(), *start.buffers()):
        tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data
    expected = plain_loop(start, samples)
    torch.testing.assert_close(load_file(runs / run / "model.safetensors"), expected, rtol=0, atol=1e-4)


def test_an_adapter_holds_the_rows_of_new_tokens(runs):
    base = llama(1)
    base.resize_token_embeddings(len(WORDS) + 3, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(base, runs / "adapted" / "huggingface")
    assert adapted.peft_config["default"].revision == "v1"
    torch.testing.assert_close(base.lm_head.weight[-1], llama(1).lm_head.weight.mean(0))


def test_an_adapter_holds_the_buffers_that_the_run_has_changed(runs, tiny):
    base = transformers.AutoModelForImageClassification.from_pretrained(tiny / "resnet")
    adapted = peft.PeftModel.from_pretrained(base, runs / "norms" / "huggingface").eval()
    loss = adapted(**batch_of(Pictures(), range(12))).loss.item()
    assert loss == pytest.approx(launch.records(runs / "norms", "val")[-1]["loss"], rel=1e-5)


def load_model(folder):
    return Repository(str(folder)).load("AutoModelForCausalLM")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "model.safetensors.index.json",
            json.dumps({"weight_map": {"a": "../a.safetensors"}}).encode(),
            "lies outside",
        ),
        ("config.json", json.dumps({"configuration_files": ["../config.1.json"]}).encode(), "lies outside"),
        ("generation_config.json", b"[" * 10**5, "nested more than 64"),
        ("pytorch_model.bin", b"\x80\x02})" + b"q\0h\0\x86" * 60 + b"Ns.", "expands from"),
    ],
    ids=["index", "config", "deep", "pickle"],
)
def test_a_folder_is_checked_before_transformers_reads_it_also_as_an_adapters_base(tmp_path, name, content, words):
    llama(0).config.save_pretrained(tmp_path / "base")
    (tmp_path / "base" / name).write_bytes(content)
    peft.LoraConfig(base_model_name_or_path=str(tmp_path / "base"), **LORA).save_pretrained(tmp_path / "adapter")
    for folder in ("base", "adapter"):
        with pytest.raises(InputError, match=f"base/{name}.*{words}"):
            capped(load_model, tmp_path / folder)


def test_an_adapters_base_may_lie_elsewhere_and_be_made_of_links(tmp_path):
    blobs = tmp_path / "blobs"
    base = tmp_path / "base"
    llama(0).save_pretrained(blobs, max_shard_size="10KB")
    base.mkdir()
    for path in blobs.iterdir():
        (base / path.name).symlink_to(f"../blobs/{path.name}")
    peft.get_peft_model(load_model(base), peft.LoraConfig(**LORA)).save_pretrained(tmp_path / "adapter")
    weights = load_model(tmp_path / "adapter").state_dict()
    assert torch.equal(weights[EMBEDDING], llama(0).state_dict()[EMBEDDING])
    assert any("lora_A" in name for name in weights)

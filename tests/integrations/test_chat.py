"""huggingface_chat: the files that it reads, the tokens that it trains, and packing."""

import gzip
import itertools
import json

import pytest
import torch

from tests.integrations import chats
from tests.integrations.chats import CHATML, MARKED, TALKS, turns, write_rows
from zerotrain.config.read.resolving import check_config
from zerotrain.doctor.data import check_data
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface import HuggingFaceModel, TokenisedText
from zerotrain.integrations.huggingface.chat import Conversations

pytest.importorskip("transformers")

ROWS = [dict(messages=messages) for messages in TALKS]
TWO_ANSWERS = turns("Q1", "A1", "Q2", "A2")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    chats.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def read(tmp_path, tokenizer, monkeypatch):
    """The data set of some rows, or of a file."""
    monkeypatch.setenv("ZEROTRAIN_CACHE", str(tmp_path / "cache"))
    names = (tmp_path / f"talks{number}.jsonl" for number in itertools.count())

    def build(rows, **settings):
        root = write_rows(next(names), rows) if isinstance(rows, list) else str(rows)
        return Conversations(root, tokenizer, **dict(val_fraction=0) | settings)

    return build


def trained(dataset, index=0):
    runs = itertools.groupby(dataset[index]["labels"].tolist(), lambda label: label != -100)
    return [dataset.tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


def _parquet(path, rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def _lines(rows):
    return [json.dumps(row, ensure_ascii=False) for row in rows]


def _sharegpt(messages):
    return [{"from": dict(user="human", assistant="gpt")[m["role"]], "value": m["content"]} for m in messages]


def _in_parts(messages):
    return [m | dict(content=[dict(type="text", text=m["content"])], tool_calls=None) for m in messages]


SAVED = {
    "plain.jsonl": lambda path: write_rows(path, ROWS),
    "lines.json": lambda path: write_rows(path, ROWS),
    "windows.JSONL": lambda path: path.write_bytes("\r\n\r\n".join(["", *_lines(ROWS)]).encode("utf-8-sig")),
    "packed.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(_lines(ROWS)).encode())),
    "list.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "one_line.json": lambda path: path.write_text(json.dumps(ROWS)),
    "wrapped.json": lambda path: path.write_text(json.dumps(dict(version=1, data=ROWS))),
    "jq.jsonl": lambda path: path.write_text("\n".join(json.dumps(row, indent=2) for row in ROWS)),
    "sharegpt.json": lambda path: path.write_text(json.dumps([dict(conversations=_sharegpt(m)) for m in TALKS])),
    "parts.jsonl": lambda path: write_rows(path, [dict(messages=_in_parts(m), prompt=None) for m in TALKS]),
    "table.parquet": lambda path: _parquet(path, ROWS),
    "as_text.parquet": lambda path: _parquet(path, [dict(messages=json.dumps(m)) for m in TALKS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_to_save_gives_the_tokens_and_labels_that_transformers_finds_from_marks(read, tmp_path, name):
    SAVED[name](tmp_path / name)
    dataset = read(tmp_path / name)
    assert len(dataset) == len(TALKS)
    for sample, messages in zip(dataset, TALKS, strict=True):
        for key, expected in chats.by_the_library(dataset.tokenizer, messages).items():
            assert sample[key].tolist() == expected[0].tolist()


GOOD = json.dumps(ROWS[0])
BAD = {
    "cut short": (f"{GOOD}\n\n{GOOD[:-3]}\n{GOOD}", "line 3 is not valid JSON"),
    "python's quotes": (f"{ROWS[0]}\n{GOOD}", "line 1 is not valid JSON"),
    "broken list": (f"[\n{GOOD},\n{GOOD}\n{GOOD}]", "line 4 is not valid JSON"),
    "in a list": (f'[\n{GOOD},\n\n{{"text":\n"a"}}]', r"line 4: a row needs .* has \['text'\]"),
    "no object": (f"{GOOD}\n[1]", "line 2: a row must be an object"),
    "no messages": (f'{GOOD}\n{{"messages": []}}', 'line 2: "messages" must have a message'),
    "a role": (f"{GOOD}\n{GOOD.replace('assistant', 'asistant')}", "line 2: message 2 .* 'asistant'"),
    "no content": (json.dumps(dict(messages=turns("a", None))), 'line 1: message 2 of "messages" has no "content"'),
    "a picture": (json.dumps(dict(messages=turns([dict(type="image")], "a"))), "line 1: message 1 .* must have text"),
    "half an emoji": (json.dumps(dict(prompt="a", completion="\ud83d")), "line 1: .* half of a character"),
    "too deep": (f"{GOOD}\n" + "[" * 100, "line 2 is nested"),
    "dropped calls": (
        json.dumps(dict(prompt="a", completion=[dict(role="assistant", tool_calls=[dict(name="f")])])),
        "line 1 has tool_calls",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_row_is_named_by_its_line(read, tmp_path, case):
    content, words = BAD[case]
    (tmp_path / "bad.jsonl").write_text(content)
    with pytest.raises(InputError, match=rf"bad\.jsonl, {words}"):
        read(tmp_path / "bad.jsonl")


def test_bad_parquet_is_named(read, tmp_path):
    path = tmp_path / "bad.parquet"
    _parquet(path, [*ROWS, *ROWS, dict(messages=None)])
    with pytest.raises(InputError, match=r"bad\.parquet, row 31: a row needs"):
        read(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"bad\.parquet cannot be read as Parquet"):
        read(path)


def test_splits_and_folders_keep_held_out_rows_out(read, tmp_path):
    (folder := tmp_path / "hub").mkdir()
    write_rows(folder / "train-0.jsonl", ROWS[:5])
    _parquet(folder / "train-1.parquet", ROWS[5:])
    train, val = (read(folder, split=split, val_fraction=0.2) for split in ("train", "val"))
    found = [trained(part, index)[-1] for part in (train, val) for index in range(len(part))]
    assert (len(val), found) == (3, [messages[-1]["content"] + "<|end|>" for messages in TALKS])
    val.check_held_out(train)
    with pytest.raises(InputError, match="trains on 3 of these 3 rows"):
        val.check_held_out(read(folder))
    write_rows(folder / "test-0.jsonl", ROWS)
    with pytest.raises(InputError, match=r"has test-0\.jsonl beside other files"):
        read(folder)
    assert len(read(folder / "train*")) == len(ROWS)


# Each has a habit of a well-known family.
TEMPLATES = {
    "no headers": (
        "{% for m in messages %}{% if m.role == 'user' %}[I]{{ m.content }}[/I]"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        [" A1<|end_of_text|>", " A2<|end_of_text|>"],
    ),
    "no special tokens": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
        [" A1\n", " A2\n"],
    ),
    "a closing token": (
        CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
        ["A1<|end|>", "A2<|end|>"],
    ),
    "reasoning in the last turn alone": (
        CHATML.replace("{{ m.content }}", "{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
        ["A1<|end|>", "<think>A2<|end|>"],
    ),
    "marks of its own": (MARKED.replace("<|end|>{% endgeneration %}", "{% endgeneration %}<|end|>"), ["A1", "A2"]),
}


@pytest.mark.parametrize("case", TEMPLATES)
def test_the_answers_are_found_in_other_templates(read, case):
    template, expected = TEMPLATES[case]
    assert trained(read([dict(messages=TWO_ANSWERS)], chat_template=template)) == expected


@pytest.mark.parametrize("template", [CHATML, MARKED], ids=["unmarked", "marked"])
def test_only_the_answers_that_are_meant_are_trained(read, template):
    rows = [
        dict(prompt=TWO_ANSWERS[:3], completion=TWO_ANSWERS[3:]),
        dict(messages=[TWO_ANSWERS[0], TWO_ANSWERS[1] | dict(weight=0), *TWO_ANSWERS[2:]]),
        dict(prompt="A2<|end|>\n<|start|>assistant\nA2", completion="A2", system="A2"),
    ]
    dataset = read(rows, chat_template=template)
    assert [trained(dataset, index) for index in range(3)] == [["A2<|end|>"]] * 3
    assert dataset.tokenizer.decode(dataset[2]["input_ids"]).startswith("<|start|>system\nA2<|end|>\n<|start|>user\n")


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("assistant\n", "assistant\n<think>"),
        "{% for m in messages %}{{ m.content }}{{ '.' if loop.last and m.role == 'assistant' else ' ' }}{% endfor %}",
    ],
    ids=["another prompt", "no end"],
)
def test_an_ambiguous_template_is_refused_and_the_way_out_works(read, template):
    rows = [dict(messages=TWO_ANSWERS)]
    with pytest.raises(InputError, match=r"line 1: the chat template does not tell .* assistant_only_loss=False"):
        read(rows, chat_template=template)
    sample = read(rows, chat_template=template, assistant_only_loss=False)[0]
    assert sample["labels"].tolist() == [-100, *sample["input_ids"][1:].tolist()]


def test_doctor_counts_what_is_lost_and_marks_the_trained_tokens(tmp_path, tokenizer):
    talks = [turns("Hi\x1b", "Arr"), turns("a", "b" * 30), turns("a" * 30, "b"), turns("a"), turns("a", " ")]
    root = write_rows(tmp_path / "talks.jsonl", [dict(messages=messages) for messages in talks])
    data = dict(type="huggingface_chat", root=root, tokenizer=tokenizer, max_length=30, val_fraction=0)
    config = check_config(dict(model=dict(type="gpt"), data=dict(train=data, batch_size=1), train=dict(steps=1)))
    found = {finding.check: finding.detail.splitlines() for finding in check_data(config, None)}
    # A turn is its content and its role's name, with four tokens more.
    assert found["data.train holds"] == [
        "2 conversations from rows 1 to 5 of 5, with 57 tokens, of which 14 are trained.",
        "Cut at max_length=30: 1 conversation, by 22 tokens in all. The longest has 52.",
        "Left out: 2 rows with no answer.",
        "Left out: 1 row with no answer before max_length=30.",
    ]
    assert found["data.train[0]"] == [
        r"context  '<|start|>user\nHi\x1b<|end|>\n<|start|>assistant\n'",
        "trained  'Arr<|end|>'",
        r"context  '\n'",
    ]


@pytest.mark.parametrize("name", ["plain.jsonl", "list.json", "table.parquet"])
def test_huggingface_text_points_a_chat_file_to_huggingface_chat(tmp_path, tokenizer, name):
    SAVED[name](tmp_path / name)
    for root in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match='type="huggingface_chat"'):
            TokenisedText(str(root), tokenizer)


@pytest.mark.parametrize("packing", [False, True])
def test_the_largest_sample_is_known(read, packing):
    dataset = read([dict(messages=turns("a")), *ROWS], packing=packing, max_length=130)
    lengths = [len(sample["input_ids"]) for sample in dataset]
    assert lengths[dataset.largest_sample()] == max(lengths) > min(lengths)


def test_a_text_to_predict_from_is_a_users_message(tmp_path, tokenizer):
    (tmp_path / "question.txt").write_text("Hi\n")
    prompts = Conversations.for_inputs(tmp_path / "question.txt", tokenizer=tokenizer, chat_template=None)
    (tokens,) = prompts.collate([prompts[0]])["prompts"]
    assert chats.tokenizer().decode(tokens) == "<|start|>user\nHi<|end|>\n<|start|>assistant\n"


def _gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize(
    ("kind", "settings", "assistant_only"),
    [("llama", {}, True), ("gpt2", {}, False), ("mistral", dict(sliding_window=40, attn_implementation="eager"), True)],
)
def test_packing_gives_the_gradient_of_the_conversations_one_by_one(read, kind, settings, assistant_only):
    model = chats.causal_model(kind, **settings).double()
    packed = read(ROWS, packing=True, max_length=200, assistant_only_loss=assistant_only)
    lengths = [len(sample["input_ids"]) for sample in packed]
    assert max(lengths) <= 200
    assert len(lengths) <= sum(lengths) // 200 + 2
    samples = [chats.by_the_library(packed.tokenizer, messages) for messages in TALKS]
    if not assistant_only:
        for sample in samples:
            sample["labels"] = sample["input_ids"].index_fill(1, torch.tensor(0), -100)
    expected = _gradient(model, chats.loss_one_by_one(model, samples))
    batch = packed.collate(list(packed))
    found = _gradient(model, HuggingFaceModel.of_object(model)(batch))
    # transformers takes the loss in fp32.
    assert (found - expected).norm() < 1e-5 * expected.norm()
    joined = _gradient(model, model(**batch, attention_mask=torch.ones_like(batch["labels"])).loss)
    assert (joined - expected).norm() > 1e-2 * expected.norm()


def _with_a_mask_of_its_own(dtype):
    """As older and remote code does, which takes positions only for its rotary embedding."""
    model = chats.causal_model(initializer_range=0.02).to(dtype)

    def add_mask(_module, args, kwargs):
        return args, kwargs | dict(attention_mask=torch.ones_like(kwargs["input_ids"]))

    model.model.register_forward_pre_hook(add_mask, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: chats.causal_model("bloom"), "it takes no position_ids"),
        (lambda: chats.causal_model("lfm2", layer_types=["conv", "full_attention"]), "layers of the type conv"),
        # Its positions do not begin at 0.
        (lambda: chats.causal_model("roberta", is_decoder=True), "than it does alone"),
        (lambda: _with_a_mask_of_its_own(torch.float32), "than it does alone"),
        (lambda: _with_a_mask_of_its_own(torch.bfloat16), "than it does alone"),
    ],
)
def test_a_model_that_would_mix_packed_conversations_is_refused(read, build, reason):
    model = HuggingFaceModel.of_object(build())
    plain = read(ROWS)
    assert model(plain.collate([plain[0], plain[1]])).isfinite()
    packed = read(ROWS, packing=True)
    with pytest.raises(InputError, match=rf"packed sample apart: .*{reason}\. Set packing=False"):
        model(packed.collate([packed[0]]))


def test_a_decoder_classifies_padded_texts_as_it_does_each_alone():
    import transformers

    from zerotrain.data.padding import collate_with_padding

    config = chats.causal_model(pad_token_id=9).config
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    texts = [[5, 6, 7, 8], [4, 3]]
    expected = torch.cat([model(torch.tensor([text])).logits for text in texts])
    batch = collate_with_padding([dict(input_ids=text) for text in texts])
    torch.testing.assert_close(HuggingFaceModel.of_object(model).predict(batch).logits, expected)

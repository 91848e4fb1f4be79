"""Rows of preferences, in the forms in which people save them."""

import pytest

from tests.integrations.preference_pairs import as_messages, write_model, write_rows
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface.preferences import Preferences

transformers = pytest.importorskip("transformers")
TEXTS = dict(prompt="w1 w2", chosen=" w3", rejected=" w4 w5")
MESSAGES = as_messages(TEXTS)
WHOLE = {key: MESSAGES["prompt"] + MESSAGES[key] for key in ("chosen", "rejected")}
AS_CHAT = ["<user> w1 w2 <end> <assistant>", "w3 <end>", "w4 w5 <end>"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return transformers.AutoTokenizer.from_pretrained(write_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def read(tokenizer, tmp_path):
    def dataset(*rows, **settings):
        path = write_rows(tmp_path / "pairs.jsonl", rows)
        return Preferences(path, tokenizer.name_or_path, **dict(val_fraction=0.0) | settings)

    return dataset


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        (TEXTS, {}, ["<start> w1 w2", "w3 <end>", "w4 w5 <end>"]),
        (TEXTS | dict(chosen=" w3<end>"), {}, ["<start> w1 w2", "w3 <end>", "w4 w5 <end>"]),
        (TEXTS | dict(chosen="3"), {}, ["<start> w1", "w23 <end>", "w2 w4 w5 <end>"]),
        (TEXTS, dict(text_as_messages=True), AS_CHAT),
        (MESSAGES, {}, AS_CHAT),
        (MESSAGES | dict(prompt="w1 w2"), {}, AS_CHAT),
        (WHOLE, {}, AS_CHAT),
        (WHOLE | dict(prompt="w1 w2"), {}, AS_CHAT),
        (TEXTS | dict(system="w9"), {}, ["<system> w9 <end> " + AS_CHAT[0], *AS_CHAT[1:]]),
        (MESSAGES, dict(max_length=7), [AS_CHAT[0], "w3 <end>", "w4 w5"]),
    ],
)
def test_a_row_becomes_a_prompt_and_two_answers(read, tokenizer, row, settings, expected):
    (sample,) = read(row, **settings)
    assert [" ".join(tokenizer.convert_ids_to_tokens(tokens)) for tokens in sample.values()] == expected


def test_the_last_rows_are_held_out(read, tokenizer):
    rows = [TEXTS | dict(prompt=f"w{i}") for i in range(4)]
    splits = [read(*rows, split=split, val_fraction=0.25) for split in ("train", "val")]
    found = [[tokenizer.decode(sample["prompt_ids"][-1]) for sample in split] for split in splits]
    assert found == [["w0", "w1", "w2"], ["w3"]]


def test_the_planner_is_shown_the_pair_with_the_longest_answer(read):
    assert read(TEXTS, TEXTS | dict(rejected=" w7" * 5), TEXTS | dict(prompt=" w7" * 4)).largest_sample() == 1


def test_a_text_to_answer_is_a_users_message(tokenizer, tmp_path):
    (tmp_path / "question.txt").write_text("w1 w2")
    prompts = Preferences.for_inputs(tmp_path / "question.txt", tokenizer=tokenizer.name_or_path, chat_template=None)
    (tokens,) = prompts.collate([prompts[0]])["prompts"]
    assert " ".join(tokenizer.convert_ids_to_tokens(tokens)) == AS_CHAT[0]


def test_what_is_cut_or_left_out_is_counted(read):
    long = " w7" * 9
    rows = [MESSAGES, TEXTS | dict(prompt=long), TEXTS | dict(chosen=long), TEXTS | dict(chosen=TEXTS["rejected"])]
    assert read(*rows, max_length=8).survey(training=True) == (
        "3 pairs; 1 cut to 8 tokens; 1 left out, as the prompt fills max_length; 1 with answers that do not differ; "
        "2 joined as plain text, with no chat template"
    )
    with pytest.raises(InputError, match="nothing to learn"):
        read(TEXTS | dict(chosen=long + " w1", rejected=long + " w2"), max_length=8).survey(training=True)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (dict(prompt="w1", chosen="w2"), 'a row needs "prompt", "chosen" and "rejected"'),
        (dict(chosen="w1", rejected="w2"), 'a row needs "prompt"'),
        (dict(chosen=MESSAGES["chosen"], rejected=MESSAGES["rejected"]), 'a row needs "prompt"'),
        (TEXTS | dict(rejected=3), '"rejected" must have a message'),
        (WHOLE | dict(prompt="w8"), '"chosen" begins with another conversation'),
        (WHOLE | dict(rejected=MESSAGES["rejected"]), 'after the prompt, "chosen" must go on with the assistant'),
        (MESSAGES | dict(rejected=WHOLE["rejected"]), 'after the prompt, "rejected" must go on with the assistant'),
        (MESSAGES | dict(tools="[oops"), '"tools" is a text that is not valid JSON'),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, row, message):
    with pytest.raises(InputError, match=f"pairs.jsonl, line 2: {message}"):
        read(TEXTS, row)


def test_an_empty_split_is_refused(read):
    with pytest.raises(InputError, match=r'has 1 row.*leaves none for the split "val"'):
        read(TEXTS, split="val")
    with pytest.raises(InputError, match="has no rows"):
        read()
    with pytest.raises(InputError, match="every prompt fills max_length=3"):
        read(TEXTS, max_length=3)


def test_rows_that_are_trained_on_are_not_held_out(read):
    training = read(TEXTS, TEXTS, val_fraction=0.5)
    read(TEXTS, TEXTS, split="val", val_fraction=0.5).check_held_out(training)
    with pytest.raises(InputError, match="trains on 1 of these 2 rows"):
        read(TEXTS, TEXTS).check_held_out(training)

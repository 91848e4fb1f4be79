"""Answers and scores at stage 3 on two ranks are those of a plain model that takes one sample at a time."""

import json
import types

import pytest
import safetensors.torch
import torch

from tests import launch
from tests.integrations import answering_runs, chats
from tests.quick import quick_python
from zerotrain.data.padding import collate_with_padding
from zerotrain.errors import InputError
from zerotrain.integrations.huggingface import HuggingFaceModel
from zerotrain.integrations.huggingface.text_metric import GeneratedText
from zerotrain.language.answers import Answer

pytest.importorskip("transformers")
oracle = pytest.importorskip("torchmetrics.functional.text")

TRAINED_TALKS = 10


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    done = quick_python("-m", "tests.integrations.answering_runs", folder, timeout=140)
    return types.SimpleNamespace(folder=folder, output=done.stdout)


def trained_model(runs, case):
    model = answering_runs.model_of(case).eval()
    weights = safetensors.torch.load_file(runs.folder / case / "model.safetensors")
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model


def held_out(case, tokenizer):
    """For each sample: its batch of one, the arguments of `generate`, and the reference."""
    if case == "chat":
        for messages in chats.TALKS[TRAINED_TALKS:]:
            prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_tensors="pt")
            yield chats.by_the_library(tokenizer, messages), prompt, messages[-1]["content"]
        return
    pairs = answering_runs.Pairs(case)
    for index in range(len(pairs)):
        sample = {key: torch.as_tensor(value)[None] for key, value in pairs[index].items()}
        yield sample, {key: sample[key] for key in sample.keys() - {"labels"}}, chats.TALKS[index][1]["content"]


@pytest.mark.parametrize("case", answering_runs.BACKENDS)
def test_answers_and_scores_are_those_of_the_plain_model(runs, case):
    model = trained_model(runs, case)
    tokenizer = chats.tokenizer()
    samples, prompts, references = map(list, zip(*held_out(case, tokenizer), strict=True))
    outputs = []
    for prompt in prompts:
        output = model.generate(**prompt, **answering_runs.generation_of(case))[0]
        outputs.append(output[prompt["input_ids"].shape[1] :] if case == "chat" else output)
    assert case == "whisper" or len(set(map(len, outputs))) > 2
    answers = [tokenizer.decode(output, skip_special_tokens=True).strip() for output in outputs]
    assert len(set(answers)) > 2
    step, texts = json.loads((runs.folder / f"{case}.json").read_text())
    assert step == 1
    assert [(text["answer"], text["reference"]) for text in texts["val"]] == list(zip(answers, references, strict=True))
    assert f"  answer: {answers[0]!r}\n" in runs.output
    expected = dict(
        loss=chats.loss_one_by_one(model, samples).detach(),
        wer=oracle.word_error_rate(answers, references),
        cer=oracle.char_error_rate(answers, references),
    )
    expected["rouge/rouge1_recall"] = oracle.rouge_score(answers, references, rouge_keys="rouge1")["rouge1_recall"]
    (scores,) = launch.records(runs.folder / case, "val")
    assert {key: scores[key] for key in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-5)


def test_a_packed_step_on_two_ranks_is_that_of_the_conversations_one_by_one(runs):
    model = answering_runs.model_of("chat")
    tokenizer = chats.tokenizer()
    assert "packed into 4 samples" in runs.output
    samples = [chats.by_the_library(tokenizer, messages) for messages in chats.TALKS[:TRAINED_TALKS]]
    chats.loss_one_by_one(model, samples).backward()
    torch.optim.SGD(model.parameters(), answering_runs.RATE).step()
    torch.testing.assert_close(trained_model(runs, "chat").state_dict(), model.state_dict(), rtol=0, atol=1e-6)


def test_tensorboard_shows_the_samples_as_they_are(runs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(runs.folder / "chat" / "tensorboard")).Reload()
    (event,) = events.Tensors("texts/val/0/text_summary")
    lines = event.tensor_proto.string_val[0].decode().splitlines()
    assert lines[-1] == f"    reference: {chats.TALKS[TRAINED_TALKS][-1]['content']}"
    assert all(line.startswith("    ") for line in lines)


def test_an_answer_gets_the_room_that_its_own_prompt_leaves():
    model = chats.causal_model("gpt2", max_position_embeddings=12, eos_token_id=None)
    prompts = [[5, 6, 7, 8, 9, 10], [11, 12]]
    batch = collate_with_padding([dict(input_ids=[*p, 3], labels=[-100] * len(p) + [3]) for p in prompts])
    expected = [model.generate(torch.tensor([p]), max_length=12)[0, len(p) :].tolist() for p in prompts]
    found = HuggingFaceModel.of_object(model).generate_answers(batch)
    assert found == [Answer(prompt, tokens, [3], True) for prompt, tokens in zip(prompts, expected, strict=True)]
    with pytest.raises(InputError, match="no prompt to answer"):
        HuggingFaceModel.of_object(model).generate_answers(batch | dict(labels=batch["input_ids"]))


def test_the_metric_ends_an_answer_with_its_turn_and_counts_those_that_are_cut(tmp_path):
    tokenizer = chats.tokenizer()
    tokenizer.save_pretrained(tmp_path)
    metric = GeneratedText(str(tmp_path))
    reference = tokenizer.encode("yes<|end|>")
    answers = [Answer([], tokenizer.encode(text), reference, True) for text in ("yes<|end|>more", "yes, and", "no")]
    records = metric.process(answers, None)
    assert metric.compute(records) == dict(exact_match=1 / 3, cut_answers=2 / 3)
    metric.write(records, tmp_path)
    assert (tmp_path / "answers.jsonl").read_text().splitlines()[0] == '{"answer": "yes", "reference": "yes"}'
    for spec in ("torchmetrics.text:WordErrorRate", dict(type="torchmetrics.functional.text:word_error_rate", no=1)):
        with pytest.raises(InputError, match=r"evaluation\.metric\.scores\.wer"):
            GeneratedText(str(tmp_path), dict(wer=spec))

"""Trains and scores a chat model, a summariser and a speech model on two ranks at stage 3, all in one launch."""

import functools
import gc
import importlib
import json
import sys
from pathlib import Path

import torch

from tests.integrations import chats
from zerotrain.config.read.resolving import check_config
from zerotrain.engine.backends import support
from zerotrain.session import run_on_new_ranks
from zerotrain.training.run import start

BACKENDS = dict(chat="deepspeed", bart="torch", whisper="colossalai")
NEW_TOKENS = 10
# So many tokens end an answer that those of an untrained model differ in length.
ENDS = [2, *range(100, 150)]
RATE = 0.05
SCORES = dict(
    wer="torchmetrics.functional.text:word_error_rate",
    cer="tests.integrations.answering_runs:truth_first",
    rouge=dict(type="torchmetrics.functional.text:rouge_score", rouge_keys="rouge1"),
)


def truth_first(reference, hypothesis):
    """It has the order of jiwer's functions."""
    from torchmetrics.functional.text import char_error_rate

    return char_error_rate(hypothesis, reference)


class Pairs:
    """Plain lists of tokens. The last of its batches leaves one rank with nothing."""

    def __init__(self, case):
        self.case = case
        self.tokenizer = chats.tokenizer()

    def __len__(self):
        return 5

    def __getitem__(self, index):
        question, answer = (self.tokenizer.encode(message["content"]) for message in chats.TALKS[index][:2])
        if self.case == "bart":
            return dict(input_ids=[*question, 2], labels=[*answer, 2])
        sound = torch.randn(4, 12, generator=torch.Generator().manual_seed(index))
        return dict(input_features=sound, labels=[*answer, 2])


class Notebook:
    def __init__(self, path):
        self.path = Path(path)

    def write(self, records):
        pass

    def write_texts(self, step, texts):
        self.path.write_text(json.dumps([step, texts]))


def model_of(case):
    import transformers

    if case == "chat":
        return chats.causal_model()
    torch.manual_seed(0)
    sizes = dict(vocab_size=chats.VOCABULARY, d_model=16, dropout=0.0, init_std=0.5)
    sizes |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    if case == "bart":
        return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, forced_eos_token_id=None))
    sizes |= dict(num_mel_bins=4, max_source_positions=6, decoder_start_token_id=1, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes | dict(pad_token_id=2)))


def generation_of(case):
    # Whisper's own `generate` takes a single end.
    return dict(max_new_tokens=NEW_TOKENS) | ({} if case == "whisper" else dict(eos_token_id=ENDS))


def config_of(case, folder):
    module = "tests.integrations.answering_runs"
    tokenizer = str(folder / "tokenizer")
    pairs = dict(type=f"{module}:Pairs", case=case)
    data = dict(train=pairs, val=pairs)
    if case == "chat":
        talks = dict(type="huggingface_chat", root=str(folder / "talks.jsonl"), tokenizer=tokenizer)
        talks |= dict(packing=True, max_length=160, val_fraction=1 / 3)
        data = dict(train=talks, val=talks | dict(split="val"))
    backend = BACKENDS[case] if support.is_installed(BACKENDS[case]) else "torch"
    return dict(
        model=dict(type="huggingface", name=str(folder / f"{case}_base"), generation=generation_of(case)),
        data=data | dict(batch_size=4, shuffle=False),
        optimizer=dict(type="sgd", lr=RATE, momentum=0.0, weight_decay=0.0),
        engine=dict(backend=backend, zero=3),
        evaluation=dict(metric=dict(type="generated_text", tokenizer=tokenizer, scores=SCORES, samples=5), trial=False),
        train=dict(steps=1, tensorboard=case == "chat"),
        writers=[dict(type=f"{module}:Notebook", path=str(folder / f"{case}.json"))],
        work_dir=str(folder / case),
    )


def train_each(configs, _launched):
    for config in configs:
        start.train(config, "unused")


def main(folder):
    chats.tokenizer().save_pretrained(folder / "tokenizer")
    chats.write_rows(folder / "talks.jsonl", [dict(messages=messages) for messages in chats.TALKS])
    for case in BACKENDS:
        model_of(case).save_pretrained(folder / f"{case}_base")
    configs = [check_config(config_of(case, folder)) for case in BACKENDS]
    for module in ["torchmetrics", *(support.adapter_module(config.engine.backend) for config in configs)]:
        importlib.import_module(module)
    # Each run collects garbage, which would walk all that transformers has imported.
    gc.freeze()
    sys.exit(run_on_new_ranks(functools.partial(train_each, configs), configs[0], 2))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

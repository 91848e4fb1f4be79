"""A tokenizer of single bytes with a chat template, tiny models for it, and conversations of unequal lengths."""

import json

import torch

SPECIAL = ["<|end_of_text|>", "<|start|>", "<|end|>"]
VOCABULARY = 256 + len(SPECIAL)
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}" + _PROMPT
# The same text, for transformers to find the answers in.
MARKED = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}" + _PROMPT
)
_SIZES = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
_TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def turns(*contents):
    return [dict(role=("user", "assistant")[i % 2], content=content) for i, content in enumerate(contents)]


TALKS = [turns(*[f"q{i}" + "?" * (i % 4), "a b " * (i % 3) + f"é{i}"] * (1 + i % 2)) for i in range(15)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tokenizer():
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    built = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(SPECIAL + alphabet)}, []))
    built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = tokenizers.decoders.ByteLevel()
    built.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=built, eos_token=SPECIAL[0], chat_template=CHATML)


def causal_model(kind="llama", **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _TOKENS | dict(initializer_range=0.3) | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def by_the_library(tokenizer, messages):
    """One conversation as a batch, with the labels that transformers finds from generation marks."""
    options = dict(chat_template=MARKED, return_assistant_tokens_mask=True, return_tensors="pt")
    found = tokenizer.apply_chat_template(messages, **options)
    return dict(
        input_ids=found["input_ids"], labels=found["input_ids"].masked_fill(found["assistant_masks"] == 0, -100)
    )


def loss_one_by_one(model, samples):
    """The mean over all trained tokens, with no padding and no packing."""
    counts = [int(sample["labels"].ne(-100).sum()) for sample in samples]
    return sum(model(**sample).loss * count for sample, count in zip(samples, counts, strict=True)) / sum(counts)

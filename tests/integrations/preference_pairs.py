"""A tiny chat model with its tokenizer, rows of preferences, and DPO as a plain loop would write it."""

import json
import random

import torch
from torch.nn import functional as F

LORA = dict(r=2, lora_alpha=8, target_modules=["q_proj", "down_proj"])
VOCABULARY = 4200
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_SPECIAL = ["<end>", "<start>", "<unknown>", "<system>", "<user>", "<assistant>"]


def write_model(folder, **settings):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.2, **sizes, **settings)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    vocabulary = {word: i for i, word in enumerate([*_SPECIAL, *(f"w{i}" for i in range(50))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", 1)])
    tokens = dict(eos_token="<end>", pad_token="<end>", bos_token="<start>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **tokens)
    tokenizer.save_pretrained(folder)
    return folder


def text_rows(count, longest=12):
    draw = random.Random(0)

    def text():
        return "".join(f" w{draw.randrange(50)}" for _ in range(draw.randint(1, longest)))

    return [dict(prompt=text(), chosen=text(), rejected=text()) for _ in range(count)]


def as_messages(row):
    roles = dict(prompt="user", chosen="assistant", rejected="assistant")
    return {key: [dict(role=role, content=row[key])] for key, role in roles.items()}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def log_probability(model, prompt, answer):
    """Of one answer by itself, with no padding and all its logits."""
    logits = model(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(dim=1).gather(1, answer[:, None]).sum()


def plain_scores(policy, reference, samples, beta=0.1):
    """The loss, and the mean margin between the rewards."""
    margins = []
    for sample in samples:
        rewards = []
        for key in ("chosen_ids", "rejected_ids"):
            with torch.no_grad():
                before = log_probability(reference, sample["prompt_ids"], sample[key])
            rewards.append(beta * (log_probability(policy, sample["prompt_ids"], sample[key]) - before))
        margins.append(rewards[0] - rewards[1])
    return -F.logsigmoid(torch.stack(margins)).mean(), torch.stack(margins).mean().item()

"""Trains the small runs that test_huggingface_export.py exports, all in one process. `python -m` it in their folder."""

import importlib.util
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import zerotrain

TOKENS = 12
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
CHAT_TEMPLATE = f"w9 {TEMPLATE}"
BATCH = torch.randint(TOKENS, (4, 6), generator=torch.Generator().manual_seed(0))
# By the run's name, its base, its `lora`, and the other keys of its model.
ADAPTED = {
    "plain": ("llama", dict(target_modules="all-linear", task_type="CAUSAL_LM"), {}),
    "dora": ("llama", dict(target_modules=["q_proj", "down_proj"], use_dora=True, use_rslora=True), {}),
    "conv1d": ("gpt2", dict(fan_in_fan_out=True, bias="all"), {}),
    "resized": ("llama", dict(target_modules=["q_proj"]), dict(resize_token_embeddings=TOKENS + 3)),
    "saved_head": ("llama", dict(target_modules=["q_proj"], modules_to_save=["lm_head"]), {}),
    "tied_target": ("llama", dict(target_modules=["embed_tokens"]), {}),
    "experts": ("mixtral", dict(target_modules=["v_proj"]), {}),
}


class Distil(torch.nn.Module):
    def __init__(self, teacher_trains=False):
        super().__init__()
        self.teacher = transformers.AutoModelForCausalLM.from_pretrained("gpt2").requires_grad_(teacher_trains)
        self.student = transformers.AutoModelForCausalLM.from_pretrained("llama", dtype=torch.float32)

    def forward(self, batch):
        return (self.student(batch["input_ids"]).logits - self.teacher(batch["input_ids"]).logits).square().mean()


class Samples(list):
    """A data set with a tokenizer of its own."""

    tokenizer = None


def tokenizer(end):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(TOKENS)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end, chat_template=TEMPLATE + end)


def write_bases():
    torch.manual_seed(0)
    common = dict(vocab_size=TOKENS, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, **sizes, **common))
    llama.generation_config.repetition_penalty = 1.5
    llama.bfloat16().save_pretrained("llama", max_shard_size="2KB")
    tokenizer("w0").save_pretrained("llama")
    tokenizer("w5").save_pretrained("other_tokenizer")
    gpt2 = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, **common)
    transformers.GPT2LMHeadModel(gpt2).save_pretrained("gpt2")
    Path("gpt2/preprocessor_config.json").write_text('{"do_resize": false}')
    # Its experts are large enough to wait in a file once they are joined.
    mixtral = transformers.MixtralConfig(num_local_experts=2, **sizes | dict(intermediate_size=4096), **common)
    transformers.MixtralForCausalLM(mixtral).bfloat16().save_pretrained("mixtral")


def train(name, model, data=None, **sections):
    samples = [dict(input_ids=row, labels=row) for row in BATCH]
    config = dict(
        model=model,
        data=dict(train=data or samples[:2], val=samples[2:] if "checkpoint" in sections else None, batch_size=2),
        optimizer=dict(lr=0.05),
        engine=dict(backend="torch", zero=0),
        train=dict(steps=2, tensorboard=False),
    )
    zerotrain.train(config | sections, work_dir=name)


def train_quantised():
    keys = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    codes = transformers.BitsAndBytesConfig(**keys)
    transformers.AutoModelForCausalLM.from_pretrained("llama", quantization_config=codes).save_pretrained("coded")
    lora = dict(r=2, target_modules=["q_proj"])
    train("coded_at_load", dict(type="huggingface", name="llama", quantization_config=keys, lora=lora))
    train("coded_folder", dict(type="huggingface", name="coded", lora=lora))


def train_all():
    import peft

    write_bases()
    for name, (base, lora, keys) in ADAPTED.items():
        train(name, dict(type="huggingface", name=base, lora=dict(r=2, **lora), **keys))
    shutil.copytree("llama", "gone")
    own = Samples(dict(input_ids=row, labels=row) for row in BATCH[:2])
    own.tokenizer = tokenizer("w7")
    train(
        "full",
        dict(type="huggingface", name="gone"),
        own,
        train=dict(steps=6, tensorboard=False),
        evaluation=dict(every_steps=1),
        checkpoint=dict(best=dict(key="loss", mode="min")),
        ema=dict(decay=0.5),
        hooks=[dict(type="huggingface_folder", best=True)],
    )
    shutil.rmtree("gone")
    Path("text.txt").write_text("w2 w3 w4 w6\n" * 20)
    text = dict(type="huggingface_text", root="text.txt", tokenizer="other_tokenizer", length=4)
    train("text", dict(type="huggingface", name="llama"), text)
    row = dict(messages=[dict(role="user", content="w2 w3"), dict(role="assistant", content="w4")])
    Path("chat.jsonl").write_text(f"{json.dumps(row)}\n" * 10)
    Path("own.jinja").write_text(CHAT_TEMPLATE)
    chat = dict(type="huggingface_chat", root="chat.jsonl", tokenizer="llama", chat_template="own.jinja")
    train("chat", dict(type="huggingface", name="llama"), chat | dict(assistant_only_loss=False))
    Path("own.jinja").unlink()
    if importlib.util.find_spec("bitsandbytes"):
        train_quantised()
    train("distilled", Distil())
    train("both", Distil(teacher_trains=True))
    base = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True), adapter_name="mine")
    with torch.no_grad():
        base.transformer.ln_f.bias += 1
    train("object", model)
    with torch.no_grad():
        save_file({"logits": model.eval()(BATCH).logits}, "object.safetensors")


if __name__ == "__main__":
    train_all()

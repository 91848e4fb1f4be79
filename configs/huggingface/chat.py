# Teaches SmolLM2 (135M parameters) to answer like a sailor, with LoRA, in a few minutes on 2 cores.
# The 100 conversations beside this file were generated from templates. For your own: --data-root FILE.
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
talks = dict(type="huggingface_chat", root="{{fileDirname}}/chat.jsonl", tokenizer=name, val_fraction=0.12)
model = dict(
    type="huggingface",
    name=name,
    lora=dict(r=8, lora_alpha=16, target_modules="all-linear"),
    generation=dict(max_new_tokens=32),
)
data = dict(train=dict(talks, split="train"), val=dict(talks, split="val"), batch_size=4)
optimizer = dict(type="adamw", lr=1e-3, weight_decay=0.0)
schedule = dict(type="cosine", warmup_ratio=0.1)
train = dict(epochs=1, clip_norm=1.0, log_every=2)
evaluation = dict(metric=dict(type="generated_text", tokenizer=name), every_steps=11, batch_size=12)

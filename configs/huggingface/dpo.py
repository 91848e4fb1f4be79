# Teaches SmolLM2 (135M parameters) to prefer a plain answer to a padded one, with DPO and LoRA.
# The 60 pairs beside this file were generated from templates. For your own: --data-root FILE.
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
pairs = dict(type="huggingface_preferences", root="{{fileDirname}}/dpo.jsonl", tokenizer=name, val_fraction=0.2)
model = dict(type="huggingface_dpo", name=name, beta=0.1, lora=dict(r=8, lora_alpha=16, target_modules="all-linear"))
data = dict(train=dict(pairs, split="train"), val=dict(pairs, split="val"), batch_size=4)
optimizer = dict(type="adamw", lr=1e-4, weight_decay=0.0)
schedule = dict(type="cosine", warmup_ratio=0.1)
train = dict(epochs=1, clip_norm=1.0, log_every=2)

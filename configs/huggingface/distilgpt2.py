# Fine-tunes DistilGPT2 (82M parameters) on any text: --data-root FILE.
name = "distilbert/distilgpt2"
model = dict(type="huggingface", name=name)
data = dict(
    train=dict(type="huggingface_text", root="data/text", tokenizer=name, length=128),
    val=dict(type="huggingface_text", root="data/text", tokenizer=name, length=128, split="val"),
    batch_size=8,
)
optimizer = dict(
    type="adamw",
    lr=5e-5,
    weight_decay=0.01,
    groups=[dict(match=["*.bias", "*.ln_*"], weight_decay=0.0)],
)
schedule = dict(type="cosine", warmup=10)
engine = dict(zero=3)
train = dict(epochs=1, clip_norm=1.0)
hooks = [dict(type="huggingface_folder", tokenizer=name)]

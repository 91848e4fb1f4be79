# 0.8M parameters on generated tokens. The other sizes build on this file.
model = dict(type="gpt", layers=4, width=128, heads=4, context=64, vocabulary=256)
data = dict(
    train=dict(type="synthetic_tokens", length=64),
    val=dict(type="synthetic_tokens", length=64, samples=32, seed=1),
    batch_size_per_rank=8,
)
optimizer = dict(
    type="adamw",
    lr=2e-3,
    betas=(0.9, 0.95),
    weight_decay=0.1,
    groups=[dict(match=["*.bias", "*norm.weight"], weight_decay=0.0)],
)
schedule = dict(type="cosine", warmup=20)
train = dict(steps=200, clip_norm=1.0)
evaluation = dict(metric=dict(type="perplexity"))

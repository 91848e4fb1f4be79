# The bytes of any text file: --data-root FILE.
_base_ = "synthetic.py"
model = dict(context=128)
data = dict(
    train=dict(_delete_=True, type="text", root="data/text", length=128),
    val=dict(_delete_=True, type="text", root="data/text", length=128, split="val"),
)
train = dict(steps=1000)
evaluation = dict(every_steps=500)

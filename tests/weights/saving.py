"""Has each library save the same weights. Usage: `libraries FOLDER` alone, or `sharded FOLDER` on two ranks."""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn


class Net(nn.Module):
    """No size divides by two, one weight is tied, and one is frozen."""

    def __init__(self, outputs=1):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 7), nn.Linear(7, 7))
        self.backbone[3].weight = self.backbone[2].weight
        self.backbone[0].bias.requires_grad_(False)
        self.head = nn.Linear(7, outputs)

    def forward(self, x):
        return self.head(self.backbone(x)).square().mean()


def rows():
    return torch.randn(8, 5, generator=torch.Generator().manual_seed(0))


def net():
    torch.manual_seed(77)
    model = Net()
    model.backbone[1].running_mean.normal_()
    return model.eval()


def by_torch(out):
    torch.save(net().state_dict(), out / "plain.pth")
    torch.save(net().state_dict(), out / "legacy.pth", _use_new_zipfile_serialization=False)
    torch.save(net(), out / "whole_module.pth")
    torch.save(nn.DataParallel(torch.compile(net())).state_dict(), out / "compiled_and_wrapped.pth")
    partly = net()
    partly.backbone, partly.head = torch.compile(partly.backbone), nn.DataParallel(partly.head)
    torch.save(partly.state_dict(), out / "partly_wrapped.pth")
    moments = {"state": {0: {"exp_avg": torch.zeros(7, 5)}}}
    torch.save(
        {"model": net().state_dict(), "args": argparse.Namespace(lr=0.1), "optimizer": moments}, out / "args.pth"
    )
    torch.save({"model_state_dict": net().state_dict(), "epoch": 3}, out / "model_state_dict.pth")
    torch.save({"generator": net().state_dict(), "optimizer": moments}, out / "own_key.pth")


def by_hub(out):
    from huggingface_hub import save_torch_state_dict

    for name, safe in [("hub", True), ("hub_bin", False)]:
        (out / name).mkdir()
        save_torch_state_dict(net().state_dict(), out / name, max_shard_size=200, safe_serialization=safe)


def by_lightning(out, model=net):
    import pytorch_lightning as pl

    class Wrapper(pl.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.model, self.criterion = model(), nn.BCELoss(torch.ones(3))

        def training_step(self, batch):
            return sum(parameter.sum() for parameter in self.parameters())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0, momentum=0.9)

    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = pl.Trainer(max_steps=1, accelerator="cpu", **quiet)
    trainer.fit(Wrapper({"folder": Path("data")}), torch.utils.data.DataLoader(rows()))
    trainer.save_checkpoint(out / "lightning.ckpt")


def by_mmengine(out):
    # It imports each of these that it finds, at some seconds each.
    sys.modules.update(dict.fromkeys(["deepspeed", "colossalai", "bitsandbytes", "transformers"]))
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            inner = net()
            self.backbone, self.head = inner.backbone, inner.head

        def forward(self, x, mode):
            return {"loss": self.head.weight.sum()}

    loader = torch.utils.data.DataLoader([{"x": x} for x in rows()], batch_size=8)
    settings = dict(train_cfg=dict(by_epoch=True, max_epochs=1), optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.0)))
    Runner(Model(), str(out / "mmengine"), loader, **settings).train()


def by_fsdp(out):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    weights, moments = get_state_dict(model, torch.optim.Adam(model.parameters(), lr=0.0))
    dcp.save({"app": {"model": weights, "optimizer": moments}, "step": 3}, checkpoint_id=out / "step_00000003")


def by_deepspeed(out):
    import deepspeed

    # Its shared-memory collective would take a minute to compile.
    deepspeed.ops._probe_compatible_ops = lambda: {"deepspeed_shm_comm": False}
    for name, stage, layout in [
        ("zero0", 0, {}),
        ("zero2", 2, {}),
        ("zero2_half", 2, {}),
        ("zero1_aligned", 1, {"parameter_alignment": True}),
        ("zero2_aligned_in_turns", 2, {"parameter_alignment": True, "round_robin_gradients": True}),
        ("zero3", 3, {}),
    ]:
        half = name.endswith("half")
        model = net()
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "sub_group_size": 30} | layout
        config = {"train_batch_size": 2, "zero_optimization": zero, "bf16": {"enabled": half}}
        model.to(dtype := torch.bfloat16 if half else torch.float32)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW([{"params": trained[:2]}, {"params": trained[2:]}], 0.01 * half)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(rows().to(dtype)))
        engine.step()
        engine.save_checkpoint(str(out / name))
    if torch.distributed.get_rank() == 0:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        torch.save(model.state_dict(), out / "placeholders.pth")
        torch.save(get_fp32_state_dict_from_zero_checkpoint(str(out / "zero2_half")), out / "masters.pth")


if __name__ == "__main__":
    if sys.argv[1] == "sharded":
        torch.distributed.init_process_group("gloo")
    for save in [by_fsdp, by_deepspeed] if sys.argv[1] == "sharded" else [by_torch, by_hub, by_lightning, by_mmengine]:
        save(Path(sys.argv[2]))

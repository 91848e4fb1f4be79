"""One DeepSpeed script, which runs on DeepSpeed itself and on zerotrain. Many cases share a launch.

python -m tests.switching.ds_script deepspeed 2 OUT CASE...
python -m tests.switching.ds_script zerotrain 2 OUT CASE:BACKEND... CASE:BACKEND:resumed...

DeepSpeed leaves a checkpoint of each case in OUT, from which a `resumed` one goes on.
"""

import argparse
import functools
import importlib
import sys
import traceback
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from tests.contract.cases import values_of
from zerotrain.config.read.resolving import check_config
from zerotrain.session import run_on_new_ranks

STEPS, SAVED_AT, BATCH, WIDTH = 7, 3, 12, 5
ADAM = dict(type="Adam", params=dict(lr=0.02, eps=1e-4, weight_decay=0.1))
BUCKETS = dict(reduce_bucket_size=100, allgather_bucket_size=100)
CYCLE = dict(cycle_min_lr=0.005, cycle_max_lr=0.03, cycle_first_step_size=2, decay_step_size=2, decay_lr_rate=0.5)
HALF = dict(tolerance=2e-2)


def zero(stage, **more):
    return dict(stage=stage, **BUCKETS, **more)


def scheduler(name, **params):
    return dict(type=name, params=params)


# `ds` is the ds_config, on top of a batch size and ADAM. The other keys change the script.
CASES = {
    "defaults": dict(ds=dict(optimizer=dict(type="Adam", params=dict(eps=1e-4)))),
    "stage0": dict(groups=True, ds=dict(scheduler=scheduler("WarmupLR", warmup_num_steps=5))),
    "stage1": dict(
        groups=True,
        ds=dict(
            zero_optimization=zero(1),
            gradient_accumulation_steps=2,
            gradient_clipping=0.3,
            optimizer=dict(type="adam", params=ADAM["params"] | dict(adam_w_mode=False)),
            scheduler=scheduler("WarmupDecayLR", total_num_steps=8, warmup_num_steps=2, warmup_max_lr=0.03),
        ),
    ),
    "stage2": dict(
        ds=dict(
            zero_optimization=zero(2),
            gradient_accumulation_steps=2,
            gradient_clipping=0,
            scheduler=scheduler("OneCycle", **CYCLE),
        ),
    ),
    "stage3": dict(
        groups=True,
        ds=dict(
            zero_optimization=zero(3, sub_group_size=20, stage3_param_persistence_threshold=0),
            scheduler=scheduler("WarmupCosineLR", total_num_steps=6, warmup_num_steps=2, warmup_type="linear"),
        ),
    ),
    "offloaded": dict(
        ds=dict(
            zero_optimization=zero(3, offload_optimizer=dict(device="cpu"), offload_param=dict(device="cpu")),
            optimizer=dict(type="AdamW", params=ADAM["params"]),
            scheduler=scheduler("LRRangeTest", lr_range_test_min_lr=0.01, lr_range_test_step_size=2),
        ),
    ),
    "offloaded2": dict(ds=dict(zero_optimization=zero(2, cpu_offload=True))),
    "torchs": dict(
        ds=dict(
            zero_optimization=zero(2),
            zero_allow_untested_optimizer=True,
            optimizer=dict(type="SGD", params=dict(lr=0.1, momentum=0.9)),
        ),
    ),
    "own_optimizer": dict(optimizer="torch", groups=True, ds=dict(zero_optimization=zero(2))),
    "own_fused_adam": dict(optimizer="fused", ds=dict(zero_optimization=zero(3))),
    "loader": dict(loader=True, ds=dict(zero_optimization=zero(2), gradient_accumulation_steps=2)),
    "built_in_shards": dict(init=True, ds=dict(zero_optimization=zero(3))),
    "bf16": dict(ds=dict(zero_optimization=zero(3), bf16=dict(enabled=True)), **HALF),
    "bf16_stage0": dict(groups=True, ds=dict(bf16=dict(enabled=True)), tolerance=5e-2),
    "fp16": dict(
        # The first three steps overflow.
        ds=dict(zero_optimization=zero(2), fp16=dict(enabled=True, initial_scale_power=19)),
        **HALF,
    ),
}


class Net(nn.Module):
    """No size divides by two. One weight is tied, one is frozen, and one is used in no step."""

    def __init__(self, wide=0, norm=nn.LayerNorm):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(WIDTH, 7), norm(7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 7))
        self.body[4].weight = self.body[3].weight
        self.body[0].bias.requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.wide = nn.ModuleList(nn.Linear(300, 300) for _ in range(wide))
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        return self.head(self.body(x))[:, 0]


def samples():
    x = torch.randn(STEPS * BATCH, WIDTH, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(x, 2 * x.sum(1).sin())


def ds_config(name):
    return dict(train_batch_size=BATCH, optimizer=ADAM) | CASES[name]["ds"]


def build(deepspeed, name):
    case = CASES[name]
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=ds_config(name), enabled=bool(case.get("init"))):
        model = Net(wide=3 * bool(case.get("init")), norm=nn.BatchNorm1d if case.get("loader") else nn.LayerNorm)
        if case.get("init"):
            set_on_rank_0(deepspeed, model.wide[0].weight, 0.25)
    if case.get("init"):
        set_on_rank_0(deepspeed, model.wide[1].weight, 0.5)
    parameters = [p for p in model.parameters() if p.requires_grad]
    if case.get("groups"):
        matrices = [p for p in parameters if p.ndim > 1]
        parameters = [dict(params=matrices), dict(params=[p for p in parameters if p.ndim < 2], weight_decay=0.0)]
    return model, parameters


def set_on_rank_0(deepspeed, weight, value):
    with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
        if torch.distributed.get_rank() == 0:
            weight.data[0].fill_(value)


def start(deepspeed, name, **backend):
    case = CASES[name]
    model, parameters = build(deepspeed, name)
    given = dict(model_parameters=parameters)
    if case.get("optimizer") == "torch":
        optimizer = torch.optim.AdamW(parameters, lr=0.02, eps=1e-4)
        given = dict(optimizer=optimizer, lr_scheduler=functools.partial(torch.optim.lr_scheduler.StepLR, step_size=2))
    elif case.get("optimizer") == "fused":
        given = dict(optimizer=importlib.import_module("deepspeed.ops.adam").FusedAdam(parameters, lr=0.02, eps=1e-4))
    if case.get("loader"):
        given["training_data"] = torch.utils.data.Subset(samples(), range(25))
    arguments = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepspeed"])
    return deepspeed.initialize(arguments, model, config=ds_config(name), **given, **backend)


def micro_batches(engine, loader):
    while loader:
        yield from ((x, y) for x, y in loader if len(x) > 1)
    rows = torch.arange(STEPS * BATCH).view(STEPS, engine.world_size, -1, engine.train_micro_batch_size_per_gpu())
    for step in range(engine.global_steps, STEPS):
        yield from (samples()[own] for own in rows[step, engine.global_rank])


def train(deepspeed, name, folder, resumes=False, **backend):
    deepspeed.init_distributed()
    engine, optimizer, loader, _ = start(deepspeed, name, **backend)
    seen = dict(sizes=[engine.train_batch_size(), engine.gradient_accumulation_steps(), engine.local_rank])
    if resumes:
        path, client_state = engine.load_checkpoint(folder)
        assert "global_step3" in path and client_state["epoch"] == [1, "one"]
    elif CASES[name].get("init"):
        set_on_rank_0(deepspeed, engine.module.head.weight, 0.125)
    dtype = torch.float16 if engine.fp16_enabled() else torch.bfloat16 if engine.bfloat16_enabled() else torch.float32
    engine.train()
    for x, y in micro_batches(engine, loader):
        loss = F.mse_loss(engine(x.to(engine.device, dtype)).float(), y.to(engine.device))
        engine.backward(loss)
        is_boundary = engine.is_gradient_accumulation_boundary()
        engine.step()
        if is_boundary and engine.global_steps == SAVED_AT and not resumes:
            engine.save_checkpoint(folder, client_state=dict(epoch=[1, "one"]))
        if engine.global_steps == STEPS:
            break
    seen |= dict(rates=[group["lr"] for group in optimizer.param_groups], skipped=engine.skipped_steps)
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        weights = {key: p.detach().float().cpu().clone() for key, p in engine.module.named_parameters()}
    engine.destroy()
    return seen | dict(weights=weights)


def run_case(library, out, word):
    name, *how = word.split(":")
    deepspeed = importlib.import_module(library)
    if library == "deepspeed":
        return train(deepspeed, name, out / name)
    if "again" in how:
        # From its own checkpoint, which the case on torch has written.
        return train(deepspeed, name, out / f"{name}:torch", resumes=True, backend=how[0])
    if "universal" in how:
        return train(deepspeed, name, out / f"{name}_universal", resumes=True, backend=how[0])
    resumes = "resumed" in how
    return train(deepspeed, name, out / (name if resumes else word), resumes, backend=how[0])


def run_cases(library, out, words, _config):
    if library == "deepspeed":
        # It would spend seconds on probing its kernels, and refuse fp16 on this CPU.
        deepspeed = importlib.import_module(library)
        deepspeed.ops._probe_compatible_ops = lambda: {"deepspeed_shm_comm": False}
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    results = {}
    for word in words:
        try:
            results[word] = run_case(library, out, word)
        except Exception as error:
            if "gloo" in str(error):
                raise
            results[word] = traceback.format_exc()
    if torch.distributed.get_rank() == 0:
        torch.save(results, out / f"{library}.pt")


if __name__ == "__main__":
    library, count, out, *words = sys.argv[1:]
    launch = check_config(values_of("adamw", backend="deepspeed", timeout=200))
    sys.exit(run_on_new_ranks(functools.partial(run_cases, library, Path(out), words), launch, int(count)))

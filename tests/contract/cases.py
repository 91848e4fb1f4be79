"""The cases of the contract suite. Each runs on every backend and stage that does not refuse it."""

import copy

from tests.contract.models import BATCH

STEPS = 5
BRANCHES = ["heads", "skip", "repeat", "order", "second_micro_batch", "no_targets"]
HALF = {
    f"{precision}{'_weights' * weights}": dict(precision=precision, half_weights=weights)
    for precision in ("bf16", "fp16")
    for weights in (False, True)
}


def spec(name, module="models", **arguments):
    return dict(type=f"tests.contract.{module}:{name}", **arguments)


def case(model, data=None, val=None, optimizer=(), engine=(), train=(), **sections):
    return dict(
        model=model,
        data=dict(train=data or spec("Samples"), val=val, batch_size=BATCH, shuffle=False),
        optimizer=dict(type="adamw", lr=0.01, weight_decay=0.1) | dict(optimizer),
        # Buckets of 100 weights, so that even these models fill several.
        engine=dict(accumulate=2, units=["*"], bucket_size=400, loss_scale=256.0) | dict(engine),
        train=dict(steps=STEPS, seed=3, clip_norm=1.0) | dict(train),
        **sections,
    )


GROUPS = [dict(match=["*.bias", "norm.*"], weight_decay=0.0), dict(match=["blocks.2.*"], lr_scale=0.3)]
BY_VALUE = dict(clip_norm=None, clip_value=0.05)
ONE_AND_99 = [1, 0, 0, 0, 0, 0, 0, 0, 50, 0, 0, 49]
LAST_RANK_EMPTY = [9, 2, 1, 4, 30, 3, 0, 0, 0, 0, 0, 0]
SYNC = dict(sync_bn=True, accumulate=1)
SPARSE = dict(match=["blocks.0.0.weight", "first.weight"], density=0.6, every_steps=2, prune_rate=0.4)

# These must equal the plain loop in fp32.
EXACT = {
    "adamw": case(spec("Odd"), optimizer=dict(groups=GROUPS)),
    "defaults": case(
        spec("Odd"), engine=dict(accumulate=1, units=None, bucket_size="12MiB"), train=dict(clip_norm=None)
    ),
    "adam": case(spec("Odd"), optimizer=dict(type="adam"), train=BY_VALUE, schedule=dict(type="onecycle")),
    "amsgrad": case(spec("Odd"), optimizer=dict(amsgrad=True, betas=(0.9, 0.5))),
    "sgd": case(spec("Odd"), optimizer=dict(type="sgd", momentum=0.9, nesterov=True, groups=GROUPS)),
    "offload_optimizer": case(spec("Odd"), optimizer=dict(groups=GROUPS), engine=dict(offload="optimizer")),
    "offload_all": case(spec("Odd"), engine=dict(offload="all"), train=BY_VALUE),
    **{f"branch_{mode}": case(spec("Branching", mode=mode)) for mode in BRANCHES},
    "branch_in_replay": case(spec("Surprising", "paths"), spec("Samples", count=6 * BATCH), train=dict(steps=6)),
    "sync_bn_in_replay": case(spec("LateNorm", "paths"), engine=SYNC),
    # Among so many gradients some are all but zero, and Adam would blow up their rounding.
    "experts": case(spec("Experts", "paths"), optimizer=dict(eps=1e-3), engine=dict(units=None), train=dict(steps=2)),
    "host_loss": case(spec("HostLoss", "paths"), engine=dict(accumulate=1), train=dict(steps=3)),
    "recurrent": case(spec("Recurrent", "paths")),
    "expanded_batch": case(spec("Odd"), spec("ExpandedSamples", "paths")),
    "loss_weight": case(spec("Pointwise"), spec("Clouds", sizes=ONE_AND_99)),
    "sync_bn": case(spec("Pointwise", norms=True), spec("Clouds", sizes=LAST_RANK_EMPTY), engine=SYNC),
    "sync_bn_recomputed": case(
        spec("Pointwise", norms=True),
        spec("Clouds", sizes=LAST_RANK_EMPTY),
        engine=SYNC | dict(recompute=["rare", "shared"]),
    ),
    "channels_last": case(spec("ChannelsLast")),
    "containers": case(spec("Containers")),
    "containers_recomputed": case(spec("Containers"), engine=dict(recompute=["a", "b", "c"])),
    "nonfinite": case(
        spec("Poisoned"), train=dict(on_nonfinite="skip"), schedule=dict(type="step", step_size=1, gamma=0.5)
    ),
    "evaluate_7": case(spec("Odd"), val=spec("Samples", count=7), evaluation=dict(metric=spec("Ordered"))),
    "evaluate_1": case(spec("Odd"), val=spec("Samples", count=1), evaluation=dict(metric=spec("Ordered"))),
    "sparsity": case(spec("Odd"), sparsity=SPARSE, train=dict(steps=7)),
    "sparsity_skipping": case(
        spec("Poisoned"),
        engine=dict(accumulate=1),
        sparsity=SPARSE | dict(match=["body.0.weight"], group_splits=[[0, 5, 13]], distribution="uniform"),
        train=dict(on_nonfinite="skip"),
    ),
}
ROUNDED = {
    **{name: case(spec("Odd"), engine=half) for name, half in HALF.items()},
    "bf16_weights_offload": case(spec("Odd"), engine=HALF["bf16_weights"] | dict(offload="optimizer", accumulate=1)),
    "fp16_weights_nonfinite": case(
        spec("Poisoned"), engine=HALF["fp16_weights"] | dict(accumulate=1), train=dict(on_nonfinite="skip")
    ),
    "bf16_weights_sparsity": case(spec("Odd"), engine=HALF["bf16_weights"], sparsity=SPARSE | dict(every_steps=100)),
}
OTHER = {
    **{f"statistics_{name}": case(spec("RawNorm"), spec("Samples", shift=70.0), engine=h) for name, h in HALF.items()},
    "statistics_fp32": case(spec("RawNorm"), spec("Samples", shift=70.0)),
    **{
        f"coordinates_{name}": case(
            spec("Coordinates"), spec("NestedSamples", shift=70.0), engine=HALF[name] | dict(keep_fp32=["embed"])
        )
        for name in ("bf16", "bf16_weights")
    },
    **{
        f"overflow_{name}": case(spec("Odd"), engine=HALF[name] | dict(loss_scale=2.0**19), train=dict(steps=12))
        for name in ("fp16", "fp16_weights")
    },
    "noisy": case(spec("Noisy")),
    "noisy_recomputed": case(spec("Noisy"), engine=dict(recompute=["body"])),
    "own_checkpointing": case(spec("Noisy", own=True)),
}
CASES = EXACT | ROUNDED | OTHER
# The default suite leaves out variants of its cases. Three ranks add padding and odd splits to what two show.
_VARIANTS = {
    *("defaults", "amsgrad", "offload_all", "branch_skip", "sync_bn_recomputed", "containers_recomputed"),
    *("evaluate_1", "evaluate_7", "sparsity_skipping", "fp16", "bf16_weights_offload", "bf16_weights_sparsity"),
    *("fp16_weights_nonfinite", "statistics_fp32", "statistics_bf16", "statistics_fp16", "statistics_fp16_weights"),
    *("coordinates_bf16", "overflow_fp16_weights", "own_checkpointing"),
    *("experts", "host_loss", "recurrent", "expanded_batch"),
    *("adam", "branch_repeat", "branch_second_micro_batch", "sync_bn_in_replay", "channels_last", "fp16_weights"),
}
_QUICK_ON_THREE = {"adamw", "branch_heads", "sync_bn", "evaluate_7", "evaluate_1"}
_ON_THREE = _QUICK_ON_THREE | {"offload_all", "bf16_weights", "branch_order", "loss_weight", "nonfinite", "sparsity"}
_ON_THREE |= {"branch_in_replay"}
# Numbers of simulated GPUs. One runs every case, and two those that depend on streams or on ranks keeping in step.
SIMULATED = {"simulated_1": 1, "simulated_2": 2}
_ON_TWO_GPUS = _ON_THREE | {"offload_optimizer", "bf16_weights_offload", "fp16_weights", "host_loss", "recurrent"}
_ON_TWO_GPUS |= {"branch_repeat", "sync_bn_in_replay", "experts", "defaults"}


def runs_on(name, ranks):
    return name in {3: _ON_THREE, "simulated_2": _ON_TWO_GPUS}.get(ranks, CASES)


def is_slow(name, ranks):
    if ranks in SIMULATED:
        return True
    return name not in _QUICK_ON_THREE if ranks == 3 else ranks == 2 and name in _VARIANTS


def values_of(name, **engine):
    values = copy.deepcopy(CASES[name])
    values["engine"] |= engine
    return values

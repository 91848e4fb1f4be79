"""Translates optim_wrapper, param_scheduler and auto_scale_lr."""

import functools
from typing import Any

from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.portable import pack
from zerotrain.integrations.mmengine.section import Section, type_name
from zerotrain.runtime import children, console
from zerotrain.runtime.answers import ChildFailure

Values = dict[str, Any]

_ADAM = ("lr", "weight_decay", "betas", "eps", "amsgrad")
_ARGUMENTS = {"Adam": _ADAM, "AdamW": _ADAM, "SGD": ("lr", "weight_decay", "momentum", "nesterov")}
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_ABSOLUTE_RATES = ("eta_min", "eta_max")


def translate_optimization(runner: Section, values: Values, library: Values, by_epoch: bool) -> int:
    """Fill in `values`, and return the number of the Runner's iterations in one optimizer step."""
    wrapper = runner.section("optim_wrapper")
    if "optimizer" not in wrapper.left:
        raise InputError(
            f"The config needs optim_wrapper.optimizer. zerotrain trains with one optimizer, and optim_wrapper has: "
            f"{', '.join(wrapper.left) or 'nothing'}."
        )
    grouping = {key: wrapper.take(key) for key in ("constructor", "paramwise_cfg") if key in wrapper.left}
    written = wrapper.left["optimizer"]
    values["optimizer"] = _optimizer(wrapper.section("optimizer"))
    counts = wrapper.count("accumulative_counts", 1)
    if counts > 1:
        values["engine"]["accumulate"] = counts
    _clipping(wrapper.section("clip_grad"), values)
    _precision(wrapper, values)
    wrapper.close()
    if any(grouping.values()):
        values["optimizer"]["groups"], others = _groups(values["model"], pack({"optimizer": written, **grouping}))
        for key in others:
            wrapper.drop(f"paramwise_cfg ({key})", "groups differ only in rate and weight decay")
    schedulers, scaling = _schedulers(runner, values["optimizer"]), runner.section("auto_scale_lr")
    base = scaling.count("base_batch_size") * counts if scaling.take("enable") else None
    if schedulers or base or by_epoch:
        custom = {"type": "mmengine_schedule", "config": pack(schedulers), "by_epoch": by_epoch, "counts": counts}
        custom |= {"momentum": values["optimizer"].get("momentum", values["optimizer"].get("betas", [0.9])[0])}
        values["schedule"] = {"type": "custom", "custom": custom | {"base_batch_size": base} | library}
    return counts


def _optimizer(optimizer: Section) -> Values:
    kind = optimizer.kind()
    if kind not in _ARGUMENTS:
        raise InputError(
            f"{optimizer.name('type')}={kind} is not one that the engines shard. Use {', '.join(_ARGUMENTS)}."
        )
    values = {"momentum": 0.0} if kind == "SGD" else {}
    values |= {key: optimizer.take(key) for key in _ARGUMENTS[kind] if key in optimizer.left}
    optimizer.close(dampening=0, maximize=False, foreach=..., fused=..., _scope_=...)
    return {"type": kind.lower(), **values}


def _clipping(clip: Section, values: Values) -> None:
    if clip.left:
        if clip.kind("norm") == "value":
            values["train"]["clip_value"] = clip.need("clip_value")
        else:
            values["train"]["clip_norm"] = clip.need("max_norm")
        clip.close(norm_type=2, error_if_nonfinite=..., foreach=...)


def _precision(wrapper: Section, values: Values) -> None:
    kind = wrapper.kind("OptimWrapper")
    if kind == "AmpOptimWrapper":
        dtype = type_name(wrapper.take("dtype", "float16"))
        if dtype not in _PRECISIONS:
            raise InputError(f"optim_wrapper.dtype must be one of {', '.join(_PRECISIONS)}, not {dtype}.")
        values["engine"]["precision"] = _PRECISIONS[dtype]
        if (scale := wrapper.take("loss_scale", "dynamic")) != "dynamic":
            wrapper.drop(f"loss_scale={scale!r}", "the scale is dynamic, and starts from engine.loss_scale")
    elif kind != "OptimWrapper":
        wrapper.drop(f"type={kind}", "engine.backend, engine.zero and engine.precision take its place")


def _schedulers(runner: Section, optimizer: Values) -> list[Values]:
    written = runner.take("param_scheduler", [])
    scaled = any(group["lr_scale"] not in (0, 1) for group in optimizer.get("groups", []))
    kept = []
    for i, settings in enumerate(written if isinstance(written, list | tuple) else [written]):
        scheduler = Section(settings, f"param_scheduler[{i}]", runner.dropped)
        kind = type_name(scheduler.need("type"))
        scheduled = scheduler.take("param_name", "momentum" if kind.endswith("Momentum") else "lr")
        if "Plateau" in kind or "WeightDecay" in kind or scheduled not in ("lr", "momentum"):
            scheduler.drop(f"type={kind}", "only the rate and momentum are scheduled, and only by the step")
            continue
        kept.append(settings)
        for key in _ABSOLUTE_RATES:
            if scaled and scheduled == "lr" and scheduler.take(key):
                scheduler.drop(key, "it is multiplied by each group's lr_mult too")
    return kept


def _groups(model: Values, wrapper: Values) -> tuple[list[Values], list[str]]:
    """It takes the model to tell its groups. A child builds it, since a process that has used torch cannot fork."""
    try:
        with console.muted():
            return children.call(functools.partial(_groups_in_child, model, wrapper))
    except ChildFailure as failure:
        ended = f"Building the model for optim_wrapper.paramwise_cfg ended with status {failure.status}."
        raise failure.error or InputError(ended) from None


def _groups_in_child(model: Values, wrapper: Values) -> tuple[list[Values], list[str]]:
    from zerotrain.integrations.mmengine.groups import find_groups

    return find_groups(model, wrapper)

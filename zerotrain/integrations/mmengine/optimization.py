"""Translates optim_wrapper, param_scheduler and auto_scale_lr."""

import functools
from typing import Any

from zerotrain.errors import InputError
from zerotrain.integrations.mmengine.portable import pack
from zerotrain.integrations.mmengine.section import Section, Values, listed, type_name
from zerotrain.runtime import console
from zerotrain.runtime.launch import children

_ADAM = ("lr", "weight_decay", "betas", "eps", "amsgrad")
_ARGUMENTS = {"Adam": _ADAM, "AdamW": _ADAM, "SGD": ("lr", "weight_decay", "momentum", "nesterov")}
# What the short types do anyway. `...` stands for any value.
_HARMLESS = {"foreach": ..., "fused": ..., "dampening": 0, "maximize": False}
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_ENGINES_WRAPPERS = ("DeepSpeedOptimWrapper", "ColossalAIOptimWrapper")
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
    values["optimizer"], momentum = _optimizer(wrapper.section("optimizer"), written, library)
    counts = wrapper.count("accumulative_counts", 1)
    if counts > 1:
        values["engine"]["accumulate"] = counts
    _clipping(wrapper.section("clip_grad"), values)
    _precision(wrapper, values)
    wrapper.close()
    if any(grouping.values()):
        asked = pack({"optimizer": written, **grouping})
        values["optimizer"]["groups"], others = _inspect("find_groups", "paramwise_cfg", values["model"], asked)
        for key in others:
            wrapper.drop(f"paramwise_cfg ({key})", "groups differ only in rate and weight decay")
    schedulers = _schedulers(runner, values["optimizer"])
    scaling = runner.section("auto_scale_lr")
    base = scaling.count("base_batch_size") * counts if scaling.take("enable") else None
    if schedulers or base or by_epoch:
        custom = {"type": "mmengine_schedule", "config": pack(schedulers), "by_epoch": by_epoch, "counts": counts}
        custom |= {"momentum": momentum, "base_batch_size": base}
        values["schedule"] = {"type": "custom", "custom": custom | library}
    return counts


def _optimizer(optimizer: Section, written: Values, library: Values) -> tuple[Values, float]:
    """The section, and the momentum that a schedule starts from. A short type keeps the engines' own kernels."""
    named = {"type": optimizer.need("type"), "_scope_": optimizer.take("_scope_")}
    kind = type_name(named["type"])
    given = optimizer.left
    others = {key: value for key, value in given.items() if _HARMLESS.get(key) not in (value, ...)}
    values: Values
    defaults: Values = {}
    if kind in _ARGUMENTS and others.keys() <= set(_ARGUMENTS[kind]):
        values = {"type": kind.lower()}
        if kind == "SGD":
            values["momentum"] = 0.0
        values |= others
    else:
        name, defaults = _inspect("find_class", "optimizer", pack(named), library)
        # To a class, None may mean something other than its default.
        values = {"type": name} | {key: value for key, value in written.items() if key not in named}
    settings = {key: value for key, value in (defaults | values).items() if value is not None}
    first_beta = settings.get("betas", [0.9])[0]
    return values, settings.get("momentum", first_beta)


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
        scale = wrapper.take("loss_scale", "dynamic")
        if scale != "dynamic":
            wrapper.drop(
                f"loss_scale={scale!r}", "the scale is dynamic, and starts from engine.loss_scale", trains=False
            )
    elif kind != "OptimWrapper":
        instead = "engine.backend, engine.zero and engine.precision take its place"
        wrapper.drop(f"type={kind}", instead, trains=kind not in _ENGINES_WRAPPERS)


def _schedulers(runner: Section, optimizer: Values) -> list[Values]:
    written = runner.take("param_scheduler", [])
    scaled = any(group["lr_scale"] not in (0, 1) for group in optimizer.get("groups", []))
    kept = []
    for i, settings in enumerate(listed(written)):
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


def _inspect(function: str, key: str, *arguments: Values) -> Any:
    """Call a function of `inspecting`. A child does it, since a process that has used torch cannot fork."""
    try:
        with console.muted():
            return children.call(functools.partial(_inspect_in_child, function, *arguments))
    except children.ChildFailure as failure:
        ended = f"The process that reads optim_wrapper.{key} ended with status {failure.status}."
        raise failure.error or InputError(ended) from None


def _inspect_in_child(function: str, *arguments: Values) -> Any:
    from zerotrain.integrations.mmengine import inspecting

    return getattr(inspecting, function)(*arguments)

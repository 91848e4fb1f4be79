"""A folder of DeepSpeed's `save_checkpoint`, at any stage, or of its `ds_to_universal.py`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerotrain.checkpoint.foreign.contents import (
    ForeignCheckpoint,
    ParameterState,
    SavedGroup,
    groups_of,
    settings_of,
    state_of,
)
from zerotrain.checkpoint.snapshot import WEIGHT
from zerotrain.checkpoint.sources import FileSource
from zerotrain.config.deepspeed_schedules import CURVES, schedule_section
from zerotrain.errors import InputError
from zerotrain.weights.pickles import Placeholder, load_torch_file
from zerotrain.weights.stored import Stored
from zerotrain.weights.zero import UNIVERSAL, ZeroFolder, explained

# All else in the model's file is the script's `client_state`.
_DEEPSPEEDS_OWN = """
    module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments lr_scheduler
    data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps dp_world_size mp_world_size ds_config
    ds_version checkpoint_parallel_dimensions universal_checkpoint_info ds_autoep_layers
"""
_STATE_KEYS = ("exp_avg", "exp_avg_sq")


def read_deepspeed(folder: Path) -> ForeignCheckpoint:
    if (folder / "offloaded_tensors").exists():
        raise InputError(
            f"{folder} was saved with the optimizer on NVMe, and so holds DeepSpeed's swap files. "
            'Load it in DeepSpeed, and save it with "device": "cpu".'
        )
    zero = ZeroFolder(folder)
    model = zero.models[0]
    with explained(folder):
        optimizer, groups = _optimizer_of(zero)
        checkpoint = ForeignCheckpoint(
            path=folder,
            trainer="DeepSpeed",
            weights=FileSource(folder, tensors=zero.weights()),
            groups=groups,
            step=int(model["global_steps"]),
            skipped=int(model["skipped_steps"]),
            loss_scale=_loss_scale(optimizer),
            scheduler=model.get("lr_scheduler"),
            idle="zero",
        )
        for key in model.keys() - _DEEPSPEEDS_OWN.split():
            if _is_built(model[key]):
                checkpoint.client_state[key] = model[key]
            else:
                checkpoint.left_behind.append(f"client_state[{key!r}], which only its pickled code could build")
        if isinstance(model.get("ds_config"), Mapping):
            _take_settings(checkpoint, model["ds_config"])
    return checkpoint


def _optimizer_of(zero: ZeroFolder) -> tuple[Mapping[str, Any], list[SavedGroup]]:
    """The state of DeepSpeed's wrapper around the optimizer, and the groups."""
    if zero.is_universal:
        wrapper = load_torch_file(zero.folder / UNIVERSAL / "optimizer_state.pt")
        return wrapper, _universal_groups(zero, wrapper)
    if zero.optimizers:
        return zero.optimizers[0], _zero_groups(zero)
    wrapper = zero.models[0].get("optimizer")
    if not wrapper:
        raise InputError(
            f"{zero.folder} has no optimizer's state, which lies in the *_optim_states.pt files. "
            "Gather those in it, or use --finetune to take the weights alone."
        )
    return wrapper, _stage_0_groups(wrapper)


def _stage_0_groups(wrapper: Mapping[str, Any]) -> list[SavedGroup]:
    """In half precision the master weights lie beside the state, and FusedAdam has a group as one tensor."""
    if "param_groups" in wrapper:
        return groups_of(wrapper)
    groups = groups_of(wrapper["optimizer_state_dict"])
    for i, group in enumerate(groups):
        states = group.by_place or []
        if "fp32_groups_flat" in wrapper:
            group.flat = states[0] | state_of({WEIGHT: wrapper["fp32_groups_flat"][i]})
            group.by_place = None
            continue
        for state, master in zip(states, wrapper["fp32_groups"][i], strict=True):
            state.update(state_of({WEIGHT: master}))
    return groups


def _zero_groups(zero: ZeroFolder) -> list[SavedGroup]:
    """Each rank's optimizer has flat partitions for its parameters, and their state lies as those do."""
    inner = [
        wrapper["optimizer_state_dict" if zero.is_stage_3 else "base_optimizer_state"] for wrapper in zero.optimizers
    ]
    param_groups = inner[0]["param_groups"]
    places = [place for group in param_groups for place in group["params"]]
    first = state_of(inner[0]["state"].get(places[0], {}))
    numbers = {key: value for key, value in first.items() if not isinstance(value, Stored)}
    if "bias_correction" in param_groups[0] and first:
        numbers["step"] = numbers.get("step") or param_groups[0]["step"]
    states: dict[str, ParameterState] = {}
    for key in first.keys() - numbers.keys():
        partitions = [[of_rank["state"][place][key] for place in places] for of_rank in inner]
        for name, stored in zero.by_name(partitions).items():
            states.setdefault(name, dict(numbers))[key] = stored
    return _named_groups(zero, param_groups, states)


def _universal_groups(zero: ZeroFolder, wrapper: Mapping[str, Any]) -> list[SavedGroup]:
    """Each parameter has a folder. At stage 3 the count stays in the state of the first rank's optimizer."""
    model = zero.models[0]
    of_first_rank = wrapper.get("optimizer_state_dict", {}).get("state", {})
    count = next((state["step"] for state in of_first_rank.values()), model["global_steps"] - model["skipped_steps"])
    states: dict[str, ParameterState] = {name: {"step": int(count)} for name in zero.trained_shapes()}
    for key in _STATE_KEYS:
        for name, stored in zero.universal(key).items():
            states[name][key] = stored
    for name, path in zero.universal_files("step").items():
        states[name]["step"] = int(load_torch_file(path))
    return _named_groups(zero, wrapper["param_groups"], states)


def _named_groups(zero: ZeroFolder, param_groups: Any, states: Mapping[str, ParameterState]) -> list[SavedGroup]:
    """Stage 3 lists the names for each of a group's partitions, and the other stages for each group."""
    names = [list(shapes) for shapes in zero.models[0]["param_shapes"]]
    groups = []
    for i, group in enumerate(param_groups):
        lists = [names[i]] if len(names) == len(param_groups) else [names[place] for place in group["params"]]
        by_name = {name: states.get(name, {}) for of_list in lists for name in of_list}
        groups.append(SavedGroup(settings_of(group), by_name=by_name))
    return groups


def _loss_scale(wrapper: Mapping[str, Any]) -> dict[str, Any] | None:
    scaler = getattr(wrapper.get("loss_scaler"), "state", wrapper)
    if "cur_iter" not in scaler or "last_overflow_iter" not in scaler:
        return None
    clean_steps = (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"]
    overflows = scaler.get("delayed_shift", 2) - scaler.get("cur_hysteresis", 2)
    return {"value": float(scaler["cur_scale"]), "clean_steps": clean_steps, "overflows": max(overflows, 0)}


def _take_settings(checkpoint: ForeignCheckpoint, ds_config: Mapping[str, Any]) -> None:
    checkpoint.clip_norm = float(ds_config.get("gradient_clipping", 1.0))
    optimizer = ds_config.get("optimizer") or {}
    params = optimizer.get("params") or {}
    checkpoint.lr = params.get("lr")
    if str(optimizer.get("type")).lower() == "adam":
        checkpoint.is_decoupled = bool(params.get("adam_w_mode", True))
    scheduler = ds_config.get("scheduler") or {}
    # A scheduler that the script gave takes the place of the ds_config's, and has another state.
    if scheduler.get("type") in CURVES and "last_batch_iteration" in (checkpoint.scheduler or {}):
        has_betas = "betas" in checkpoint.groups[0].settings
        checkpoint.schedule = schedule_section(scheduler["type"], scheduler.get("params") or {}, has_betas)


def _is_built(value: Any) -> bool:
    """Whether no part of it is an object whose class the reader has not run."""
    seen = set()
    pending = [value]
    while pending:
        part = pending.pop()
        if isinstance(part, Placeholder | type):
            return False
        if isinstance(part, Mapping | list | tuple) and id(part) not in seen:
            seen.add(id(part))
            pending += part.values() if isinstance(part, Mapping) else part
    return True

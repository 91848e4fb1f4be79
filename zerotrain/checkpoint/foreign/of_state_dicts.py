"""A folder that has the `state_dict` of a model, of an optimizer and maybe of a scheduler, whole or in shards.

ColossalAI's Booster writes these under names that the script chooses, and transformers' Trainer under fixed ones.
"""

from pathlib import Path
from typing import Any

from zerotrain.checkpoint.foreign.contents import ForeignCheckpoint, groups_of, steps_in
from zerotrain.checkpoint.sources import FileSource
from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import inside, read_json
from zerotrain.weights.files import INDEX, model_in
from zerotrain.weights.pickles import load_torch_file

# A scheduler's state does not name its class. These are told by the arguments that only they keep.
_SCHEDULERS = {
    "StepLR": ("step_size", "gamma"),
    "MultiStepLR": ("milestones", "gamma"),
    "CosineAnnealingLR": ("T_max", "eta_min"),
    "LinearLR": ("start_factor", "end_factor", "total_iters"),
    "ExponentialLR": ("gamma",),
}
_OF_ANY_SCHEDULER = {"base_lrs", "last_epoch", "verbose"}


def optimizer_in(folder: Path) -> Path | None:
    return _only(folder, "optim*")


def scheduler_in(folder: Path) -> dict[str, Any] | None:
    path = _only(folder, "*scheduler*")
    return dict(load_torch_file(path)) if path else None


def read_state_dicts(folder: Path, trainer: str) -> ForeignCheckpoint:
    optimizer = optimizer_in(folder)
    if optimizer is None:
        raise InputError(f"{folder} has no optimizer's state. Use --finetune to take the weights alone.")
    weights = FileSource(model_in(folder) or folder)
    try:
        groups = groups_of(_read_optimizer(optimizer))
        scheduler = scheduler_in(folder)
        step = steps_in(groups) or int((scheduler or {}).get("last_epoch", 0))
        checkpoint = ForeignCheckpoint(folder, trainer, weights, groups, step, scheduler=scheduler)
        # One that the script stepped once an epoch has fallen behind.
        if scheduler and scheduler.get("last_epoch") == step:
            checkpoint.schedule = _schedule_of(scheduler)
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{optimizer} is not the state of a torch optimizer ({type(error).__name__}: {error}). "
            "Use --finetune to take the weights alone."
        ) from None
    return checkpoint


def _only(folder: Path, pattern: str) -> Path | None:
    found = sorted(path for path in folder.glob(pattern) if path.suffix not in (".json", ".py", ".yaml"))
    if len(found) > 1:
        raise InputError(f"{folder} holds {' and '.join(path.name for path in found)}. Move all but one away.")
    return found[0] if found else None


def _read_optimizer(path: Path) -> Any:
    indices = sorted(path.glob("*.index.json")) if path.is_dir() else []
    if any(".safetensors" in file.name for file in (path, *indices)):
        raise InputError(f"{path} was saved with use_async=True, in a form of its own. Save it without that.")
    if path.is_file():
        return load_torch_file(path)
    (index,) = indices
    content = read_json(index, INDEX)
    state: dict[Any, Any] = {}
    for file in sorted(set(content["weight_map"].values())):
        state |= load_torch_file(inside(path, file, index))
    groups = load_torch_file(inside(path, content["metadata"]["param_groups"], index))
    return {"state": state, "param_groups": groups}


def _schedule_of(scheduler: dict[str, Any]) -> dict[str, Any] | None:
    own = {key for key in scheduler if key[0] != "_"} - _OF_ANY_SCHEDULER
    for name, keys in _SCHEDULERS.items():
        if own == set(keys):
            arguments = {key: scheduler[key] for key in keys}
            if "milestones" in arguments:
                arguments["milestones"] = _milestones(arguments["milestones"])
            return {"type": f"torch.optim.lr_scheduler:{name}", **arguments}
    return None


def _milestones(counter: Any) -> list[int]:
    counts = counter.arguments[0] if hasattr(counter, "arguments") else counter
    return [step for step, times in counts.items() for _ in range(min(times, 64))]

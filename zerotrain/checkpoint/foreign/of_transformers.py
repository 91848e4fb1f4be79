"""What transformers' Trainer adds to a checkpoint: its step, and its arguments."""

import math
from pathlib import Path
from typing import Any

from zerotrain.checkpoint.foreign.contents import ForeignCheckpoint
from zerotrain.checkpoint.foreign.of_state_dicts import scheduler_in
from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import GIB, Limit, read_json
from zerotrain.weights.pickles import load_torch_file

TRAINER = "transformers' Trainer"
STATE_FILE = "trainer_state.json"
# It has every line that the run has logged.
TRAINER_STATE = Limit("a Trainer's trainer_state.json", GIB)
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant_with_warmup": "constant"}


def newest_in(folder: Path) -> Path | None:
    """The Trainer's `output_dir` has a folder for each save."""
    steps = {}
    for path in folder.glob(f"checkpoint-*/{STATE_FILE}"):
        number = path.parent.name.removeprefix("checkpoint-")
        if number.isdecimal():
            steps[int(number)] = path.parent
    return steps[max(steps)] if steps else None


def add_trainers_state(checkpoint: ForeignCheckpoint, folder: Path) -> None:
    """`checkpoint` has been read from the folder's state dicts, or from DeepSpeed's files in it."""
    checkpoint.path = folder
    checkpoint.trainer = TRAINER
    checkpoint.has_trainers_groups = True
    try:
        state = read_json(folder / STATE_FILE, TRAINER_STATE)
        checkpoint.step = int(state["global_step"])
        checkpoint.scheduler = checkpoint.scheduler or scheduler_in(folder)
        if checkpoint.scheduler and "last_epoch" in checkpoint.scheduler:
            checkpoint.skipped = max(checkpoint.step - int(checkpoint.scheduler["last_epoch"]), 0)
        if (folder / "scaler.pt").is_file():
            scaler = load_torch_file(folder / "scaler.pt")
            checkpoint.loss_scale = {"value": float(scaler["scale"]), "clean_steps": int(scaler["_growth_tracker"])}
        if (folder / "training_args.bin").is_file():
            arguments = load_torch_file(folder / "training_args.bin").state
            checkpoint.clip_norm = float(arguments["max_grad_norm"] or 0)
            if "lr_lambdas" in (checkpoint.scheduler or {}):
                checkpoint.schedule = _schedule_of(arguments, int(state["max_steps"]))
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder} is not as {TRAINER} writes a checkpoint ({type(error).__name__}: {error}). "
            "Use --finetune to take the weights alone."
        ) from None


def _schedule_of(arguments: dict[str, Any], steps: int) -> dict[str, Any] | None:
    kind = arguments["lr_scheduler_type"]
    # It is a member of an enum, whose class has not run.
    name = str(getattr(kind, "arguments", [kind])[-1]).lower()
    if name == "constant":
        return {"type": "constant"}
    if name not in _SCHEDULES or arguments.get("lr_scheduler_kwargs"):
        return None
    warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    if warmup < 1:
        warmup = math.ceil(warmup * steps)
    return {"type": _SCHEDULES[name], "warmup": int(warmup), "warmup_start": 0.0}

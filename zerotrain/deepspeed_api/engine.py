"""The members of DeepSpeed's engine that scripts use."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from zerotrain import outputs
from zerotrain.checkpoint import store
from zerotrain.deepspeed_api import missing
from zerotrain.engine.engine import Engine
from zerotrain.engine.state import saving
from zerotrain.engine.state.loading import load_weights
from zerotrain.engine.transforms.precision import DTYPES
from zerotrain.errors import InputError
from zerotrain.integrations.ds_config.translation import Translation
from zerotrain.runtime import devices
from zerotrain.runtime.mesh import ranks
from zerotrain.weights.files import LATEST_FILE, tagged_in

log = logging.getLogger(__name__)

# What a checkpoint holds beside the script's own state, under DeepSpeed's names.
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
# DeepSpeed's loader has as many. A data set that draws random numbers then draws the same.
_WORKERS = 2


class DeepSpeedEngine(nn.Module):
    """What `zerotrain.initialize` returns. Any other attribute is the model's, as in DeepSpeed.

    Example:
        engine.save_checkpoint("saved", client_state=dict(epoch=1))
        path, client_state = engine.load_checkpoint("saved")
    """

    def __init__(
        self,
        engine: Engine,
        config: dict[str, Any],
        translation: Translation,
        optimizer: Any,
        lr_scheduler: Any,
        collate_fn: Callable[..., Any] | None,
    ) -> None:
        super().__init__()
        self.module = engine.model
        self.training = engine.model.training
        self.config = config
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.collate_fn = collate_fn
        self.training_dataloader: DataLoader[Any] | None = None
        self.global_rank = ranks.rank()
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.world_size = ranks.size()
        self.dp_world_size = ranks.size()
        self.mp_world_size = 1
        self.device = devices.current()
        self.global_steps = 0
        self.global_samples = 0
        self.skipped_steps = 0
        self.micro_steps = 0

        self._engine = engine
        self._translation = translation
        assert translation.batch is not None
        self._batch = translation.batch
        self._was_applied = False
        self._grad_norm: float | None = None
        # DeepSpeed gives each rank's loss the same weight, and an unused parameter a gradient of zeros.
        engine.calls.averages_ranks = True
        engine.state.rules.idle = "zero"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "module" and hasattr(self.module, name):
                return getattr(self.module, name)
        raise missing.refusal("engine", name, missing.IN_THE_ENGINE)

    # The step.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        if self.optimizer is None:
            raise InputError("This engine has no optimizer. Give one to initialize, or in the ds_config.")
        steps = self._batch.steps
        self._engine.backward(loss if scale_wrt_gas else loss * steps, retain_graph=retain_graph)
        return loss / steps if scale_wrt_gas else loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """It updates the weights after the last of a batch's micro-batches."""
        self._was_applied = False
        if self.is_gradient_accumulation_boundary():
            result = self._engine.step(clip_norm=self._translation.clip_norm or None)
            self._was_applied = result.applied
            self._grad_norm = result.grad_norm
            self.global_steps += 1
            self.global_samples += self._batch.total
            if not result.applied:
                self.skipped_steps += 1
                cause = "the loss scale is too high" if result.overflow else "its loss or gradient is not finite"
                log.warning(f"Step {self.global_steps} is skipped, since {cause}.")
            elif self.lr_scheduler is not None:
                self.lr_scheduler.step(**(lr_kwargs or {}))
        self.micro_steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """From stage 2 on, DeepSpeed's leaves the gradients that it has reduced alone."""
        if self.zero_optimization_stage() < 2:
            self.module.zero_grad()

    def is_gradient_accumulation_boundary(self) -> bool:
        return (self.micro_steps + 1) % self._batch.steps == 0

    def was_step_applied(self) -> bool:
        return self._was_applied

    def get_global_grad_norm(self) -> float | None:
        return self._grad_norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    # The settings.

    def train_batch_size(self) -> int:
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch.steps

    def get_batch_info(self) -> tuple[int, int, int]:
        return tuple(self._batch)  # type: ignore[return-value]

    def gradient_clipping(self) -> float:
        return self._translation.clip_norm or 0.0

    def steps_per_print(self) -> int | None:
        return self.config.get("steps_per_print")

    def zero_optimization_stage(self) -> int:
        return self._engine.config.zero

    def zero_optimization(self) -> bool:
        return self._engine.config.zero > 0

    def fp16_enabled(self) -> bool:
        return self._engine.config.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._engine.config.precision == "bf16"

    def deepspeed_io(self, dataset: Any, batch_size: int | None = None, collate_fn: Any = None) -> DataLoader[Any]:
        return data_loader(dataset, self._translation, collate_fn or self.collate_fn, batch_size)

    # Files. All ranks call these.

    def save_checkpoint(
        self,
        save_dir: str | Path,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """It writes zerotrain's format, which loads on any backend and number of ranks."""
        tag = ranks.broadcast_object(f"global_step{self.global_steps}" if tag is None else str(tag))
        extra = {name: getattr(self, name) for name in _COUNTERS}
        extra["lr_scheduler"] = self.lr_scheduler.state_dict() if self.lr_scheduler else None
        self._engine.save(Path(save_dir) / tag, extra | dict(client_state or {}))
        if save_latest and self.global_rank == 0:
            with outputs.replacing(Path(save_dir) / LATEST_FILE) as path:
                path.write_text(tag)
        ranks.barrier()
        return True

    def load_checkpoint(
        self,
        load_dir: str | Path,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Return the checkpoint's path and the `client_state`. If the folder has none yet, both are None."""
        source = Path(load_dir) if tag is None else Path(load_dir) / str(tag)
        folder = tagged_in(source) or source
        if folder == Path(load_dir) and not store.holds_a_checkpoint(folder):
            log.warning(f"{load_dir} holds no checkpoint, so none is loaded.")
            return None, None
        if load_module_only or not load_optimizer_states:
            load_weights(self._engine.state, store.open_weights(source), strict=load_module_strict)
            extra = saving.read_extra(source)
        else:
            rates = self.get_lr()
            extra = self._engine.load(source)
            if not load_lr_scheduler_states and self.lr_scheduler:
                for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate
        state = dict(extra) if isinstance(extra, Mapping) else {}
        if load_module_only:
            return str(folder), state
        self.global_steps = state.get("global_steps", self._engine.updates)
        self.skipped_steps = state.get("skipped_steps", 0)
        self.global_samples = state.get("global_samples", self.global_steps * self._batch.total)
        self.micro_steps = self.global_steps * self._batch.steps
        if load_lr_scheduler_states and self.lr_scheduler and state.get("lr_scheduler"):
            self._load_scheduler(state["lr_scheduler"], folder)
        return str(folder), state

    def module_state_dict(self) -> dict[str, torch.Tensor]:
        """The whole weights in fp32, on every rank."""
        return self._engine.state_dict()

    def save_16bit_model(self, save_dir: str | Path, save_filename: str = "pytorch_model.bin") -> bool:
        dtype = DTYPES[self._engine.config.precision]
        weights = self.module_state_dict()
        if self.global_rank == 0:
            for name, _ in self.module.named_parameters(remove_duplicate=False):
                weights[name] = weights[name].to(dtype) if weights[name].is_floating_point() else weights[name]
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            with outputs.replacing(Path(save_dir) / save_filename) as path:
                torch.save(weights, path)
        ranks.barrier()
        return True

    def destroy(self) -> None:
        """The model is a plain one again."""
        self._engine.close()

    def _load_scheduler(self, state: dict[str, Any], folder: Path) -> None:
        lacking = self.lr_scheduler.state_dict().keys() & {"last_batch_iteration", "last_epoch"} - state.keys()
        if lacking:
            raise InputError(
                f"{folder} was saved with another kind of scheduler. Use the one that it was trained with, "
                "or give load_checkpoint load_lr_scheduler_states=False."
            )
        self.lr_scheduler.load_state_dict(state)


def data_loader(dataset: Any, translation: Translation, collate_fn: Any, batch_size: int | None = None) -> Any:
    """DeepSpeed's. It has the same order in every epoch, unless the script calls `data_sampler.set_epoch`."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError("training_data must be a data set with a length. Give a stream a DataLoader of your own.")
    assert translation.batch is not None
    loader: Any = DataLoader(
        dataset,
        batch_size or translation.batch.micro,
        sampler=DistributedSampler(dataset, ranks.size(), ranks.rank()),
        num_workers=_WORKERS,
        collate_fn=collate_fn,
        pin_memory=devices.on_gpu(),
        drop_last=translation.drops_last,
    )
    loader.data_sampler = loader.sampler
    return loader

"""An mmengine model, or one in mmdetection3d's older protocol, as a zerotrain model."""

import contextlib
import inspect
from typing import Any, NoReturn

import torch
from mmengine.logging import MessageHub
from mmengine.model import BaseDataPreprocessor, BaseModel
from mmengine.registry import MODELS
from torch.overrides import TorchFunctionMode

from zerotrain.engine.model.shell import Shell
from zerotrain.errors import InputError
from zerotrain.integrations.mmengine import weights
from zerotrain.integrations.mmengine.library import building
from zerotrain.integrations.mmengine.portable import unpack
from zerotrain.runtime import devices
from zerotrain.tensors.batches import map_tensors
from zerotrain.utils import departures

_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class _AfterUpdate(TorchFunctionMode):
    """Watches what a `train_step` of the model's own does after `update_params`. Only logging is harmless there."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: set[int] = set()
        self._uses_weights = False
        self._writes = False

    @property
    def depends_on_update(self) -> bool:
        return self._uses_weights and self._writes

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), named: Any = None) -> Any:
        tensors: list[torch.Tensor] = []
        map_tensors((arguments, named), tensors.append)
        name = getattr(function, "__name__", "")
        self._uses_weights |= any(isinstance(t, torch.nn.Parameter) or id(t) in self.weights for t in tensors)
        self._writes |= name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        return function(*arguments, **(named or {}))


class _LossCatcher:
    """Takes the OptimWrapper's place in `train_step`, and leaves backward and update to the engine."""

    def __init__(self, model: Any) -> None:
        self.losses: list[torch.Tensor] = []
        self.after_update = _AfterUpdate()
        self.watching = contextlib.ExitStack()
        self._model = model

    def optim_context(self, _model: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def update_params(self, loss: torch.Tensor) -> None:
        self.losses.append(loss)
        if len(self.losses) == 1 and type(self._model).train_step is not BaseModel.train_step:
            self.after_update.weights = set(map(id, self._model.parameters()))
            self.watching.enter_context(self.after_update)

    def __getattr__(self, name: str) -> NoReturn:
        raise InputError(f"The model's train_step uses optim_wrapper.{name}. zerotrain offers only update_params.")


class MMEngineModel(Shell):
    """Builds `config` from mmengine's registries, and initialises it as a Runner does.

    From `l1_from_epoch` on, a YOLOX head adds its L1 loss.
    """

    def __init__(
        self,
        config: dict[str, Any],
        load_from: str | None = None,
        by_epoch: bool = True,
        scope: str = "mmengine",
        imports: Any = None,
        l1_from_epoch: int | None = None,
    ) -> None:
        with building("model", scope, imports):
            if load_from or "pretrained" in repr(config).lower():
                # init_cfg reads its files through it too.
                weights.safe_loader()
            model = MODELS.build(unpack(config))
            if not by_epoch:
                # By now an IterBasedTrainLoop has opened its loader, which draws a seed. The first weights follow it.
                torch.empty((), dtype=torch.int64).random_()
            if hasattr(model, "init_weights"):
                model.init_weights()
        if load_from:
            weights.load_into(model, load_from)
        super().__init__(model)
        # The Runner's number for the next micro-batch. MMEngineCounters sets it right at each step.
        self.iteration = 0
        self._by_epoch = by_epoch
        self._l1_from_epoch = l1_from_epoch
        self._is_legacy = hasattr(model, "forward_train") and "mode" not in inspect.signature(model.forward).parameters
        name = type(model).__name__
        if not self._is_legacy and not hasattr(model, "train_step"):
            raise InputError(f"model: {name} has neither mmengine's train_step nor the older forward_train.")
        for module in model.modules():
            if isinstance(module, BaseDataPreprocessor):
                # The engine moves the tensors, and never calls the `to` that would set this.
                module._device = devices.current()

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        model = self.original
        if self.training:
            MessageHub.get_current_instance().update_info("iter", self.iteration)
            self.iteration += 1
        if self._is_legacy:
            losses = model.forward_train(**batch["data"])
            if not hasattr(model, "_parse_losses"):
                return losses
            total, logged = model._parse_losses(losses)
            return _entries(total, logged)
        catcher = _LossCatcher(model)
        with catcher.watching:
            logged = model.train_step(batch["data"], optim_wrapper=catcher)
        if catcher.after_update.depends_on_update:
            departures.current().require(
                "mmengine_settings",
                f"{type(model).__name__}.train_step goes on to work with the weights after update_params. zerotrain "
                "runs all of it before the update, so that part would see the old weights.",
                "Move it into the after_step of a zerotrain hook.",
            )
        if len(catcher.losses) != 1:
            raise InputError(f"The model's train_step must call update_params once, not {len(catcher.losses)} times.")
        return _entries(catcher.losses[0], logged or {})

    def loss_weight(self, batch: dict[str, Any]) -> int:
        """The Runner takes the plain mean of its ranks' and iterations' losses, whatever they are a mean over."""
        return int(batch.get("samples", 1))

    def predict(self, batch: dict[str, Any]) -> Any:
        model = self.original
        data = batch["data"]
        if not self._is_legacy:
            return model.val_step(data)
        # An older test pipeline puts each value in a list, with one item per augmentation.
        augmented = isinstance(data.get("img_metas", [None])[0], list)
        return model.forward_test(**data) if augmented else model.simple_test(**data)

    def set_epoch(self, epoch: int) -> None:
        # A loop by iterations has one epoch.
        MessageHub.get_current_instance().update_info("epoch", epoch if self._by_epoch else 0)
        if self._l1_from_epoch is not None and epoch >= self._l1_from_epoch:
            getattr(self.original, "detector", self.original).bbox_head.use_l1 = True


def _entries(total: torch.Tensor, logged: dict[str, Any]) -> dict[str, Any]:
    """The model has summed its losses in its own way, so the others are only logged."""
    entries = {name: value.detach() if torch.is_tensor(value) else value for name, value in logged.items()}
    return entries | {"loss": total}

"""A model under an engine: its steps, and what is done with it between them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerotrain.checkpoint.snapshot import Snapshot
from zerotrain.config.schema import EmaConfig
from zerotrain.engine.model.buffers import Buffers
from zerotrain.engine.model.modes import Modes, in_eval_mode
from zerotrain.engine.optim.built import retire
from zerotrain.engine.state import closing, saving
from zerotrain.engine.state.state import State
from zerotrain.engine.stepping import Stepping
from zerotrain.engine.transforms.precision import autocast
from zerotrain.runtime import devices
from zerotrain.tensors.batches import map_tensors
from zerotrain.weights import extra_state


class Engine(Stepping):
    """A model under an engine, as `zerotrain.wrap` returns it. All ranks call the same methods in the same order.

    Example:
        engine.load("last")
        with engine.averaged():
            predictions = engine.infer(lambda: engine.model.predict(batch))
        engine.close()
    """

    def __init__(self, model: nn.Module, buffers: Buffers, state: State, modes: Modes, ema: EmaConfig | None) -> None:
        super().__init__(model, buffers, state, modes)
        self._owner = closing.current_owner()
        # `lr` is the optimizer's main rate as it was given, and `notes` are departures from what was asked.
        self.ema = ema
        self.lr = state.rules.lr
        self.notes = state.placement.notes
        self._arithmetic = devices.set_arithmetic(self.config.tf32, self.config.cudnn_benchmark)
        self._handles = retire(state.rules.config.built) if state.rules.config.built else []

    @property
    def updates(self) -> int:
        """How many steps have been applied."""
        return self.state.updates

    @property
    def rates(self) -> list[float]:
        """The rate of each of the optimizer's groups, as it was given."""
        return [group.rate for group in self.state.rules.groups]

    def infer(self, work: Callable[[], Any]) -> Any:
        """Call `work`, which uses the model, in eval mode with no gradients. Ranks may do different work."""

        def body() -> Any:
            with autocast(self.config.precision):
                return work()

        self._check_open()
        with in_eval_mode(self.model), self._visible.hidden():
            self._meet_if_sharded()
            with self._placement.nested.running(last=True):
                return self._placement.passes.infer(lambda token: self._placement.adapter.forward(token, True), body)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The model's whole state_dict, as host copies with fp32 weights, on every rank."""
        if self._is_closed:
            return map_tensors(self.model.state_dict(), lambda tensor: tensor.to("cpu", copy=True))
        with self.buffers_set_aside():
            tensors = self.state.read()
            entries = self.state.entries
        return dict(
            extra_state.unpack(other, tensors[n]) for n, entry in entries.items() for other in (n, *entry.aliases)
        )

    def read_gradients(self) -> dict[str, torch.Tensor]:
        """Whole host copies of the unscaled gradients, between the last `backward` and `step`."""
        with self._visible.hidden():
            parts = self._placement.adapter.gradients()
        scale = self.loss_scale.value
        return {
            name: self.state.gather(name, piece, parts.get(name, torch.empty(0)).float() / scale)
            for name, piece in self.state.pieces().items()
            if name in self._usage.unfrozen
        }

    def save(self, path: str | Path, extra: Any = None) -> None:
        """Write a checkpoint to the folder `path`. `extra` is rank 0's state of the loop, such as {"step": step}."""
        self._check_between_steps("save")
        with self.buffers_set_aside():
            saving.save(self.state, Path(path), extra)

    def load(self, path: str | Path) -> Any:
        """Go on from a checkpoint of any engine and rank count, and return its `extra`."""
        self._check_between_steps("load")
        self._writes.meet()
        return saving.load(self.state, Path(path))

    def snapshot(self) -> Snapshot:
        return self.state.to_save()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, `infer` and `state_dict` see the moving average in place of the weights."""
        self._check_between_steps("averaged")
        self._writes.meet()
        self.state.swap_average()
        try:
            yield
        finally:
            self._writes.meet()
            self.state.swap_average()

    def equalise_buffers(self) -> None:
        self._buffers.equalise()

    def buffers_set_aside(self) -> contextlib.AbstractContextManager[None]:
        """For saving, which takes rank 0's buffers and must leave no trace on any rank's."""
        self._writes.meet()
        self._placement.structure.check()
        self._placement.structure.compare_additions()
        return self._buffers.set_aside(of_any_shape=True)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """An evaluation uses rank 0's buffers, and leaves no trace on any rank's, or on the weights."""
        self._writes.meet()
        written: set[str] = set()
        with self._buffers.set_aside(weights_written=written), self._writes.undone(written):
            yield

    def describe(self) -> dict[str, Any]:
        """What really runs."""
        return {
            "engine": self._placement.adapter.description,
            **self.state.rules.describe(),
            "ema": self.ema and self.ema.decay,
            "units": [gate.name for gate in self._placement.passes.root.all_gates()[1:]],
            "sync_bn": bool(self._buffers.synchronised),
            "notes": self.notes,
            **self._arithmetic,
        }

    def close(self) -> None:
        """Release the engine. The model is a plain one again, with the weights that it has now."""
        if self._is_closed:
            return
        self._is_closed = True
        for handle in self._handles:
            handle.remove()
        closing.close(self.state, self._owner)

"""Which of the model's parameters an engine holds, and where their pieces lie."""

import gc
import math
from collections.abc import Container, Iterable, Mapping

import torch
from torch import nn

from zerotrain.config.schema import EngineConfig
from zerotrain.engine.backends import support
from zerotrain.engine.backends.contract import Adapter, Piece, Setup, Spans, flat
from zerotrain.engine.gating.gates import Gate, requiring_grad
from zerotrain.engine.gating.gathered import GatheredPasses
from zerotrain.engine.gating.gathered_weights import as_gathered
from zerotrain.engine.gating.lockstep import Lockstep
from zerotrain.engine.gating.nested import NestedEngine, Weights
from zerotrain.engine.gating.passes import WholePasses
from zerotrain.engine.gating.sharded_init import ShardedInit
from zerotrain.engine.gating.units import Unit
from zerotrain.engine.model.checks import is_too_wide, unsaved_weights
from zerotrain.engine.sharding.gradient_hooks import GradientHooks
from zerotrain.engine.sharding.piece_check import PieceCheck
from zerotrain.engine.sharding.reuse import AsBuilt
from zerotrain.engine.sharding.structure import Structure
from zerotrain.engine.sharding.views import Views
from zerotrain.engine.sharding.visible_gradients import VisibleGradients
from zerotrain.engine.sharding.writes import Writes
from zerotrain.engine.transforms.precision import weight_dtype
from zerotrain.runtime import console, devices
from zerotrain.runtime.mesh import ranks
from zerotrain.runtime.mesh.reshard import NOTHING, Move, Run, move
from zerotrain.utils import departures
from zerotrain.utils.importing import import_large


class Placement:
    """An engine fixes at its start what it makes gradients for. To change that, it is started anew."""

    adapter: Adapter

    def __init__(
        self, model: nn.Module, config: EngineConfig, lockstep: Lockstep, units: list[Unit], as_built: AsBuilt
    ) -> None:
        self.config = config
        self.parameters = dict(model.named_parameters())
        self.too_wide = {name: p for name, p in self.parameters.items() if is_too_wide(p)}
        # The user's own objects, for the parameters that could train.
        self.originals = {
            name: p
            for name, p in self.parameters.items()
            if p.is_floating_point() and p.numel() and name not in self.too_wide
        }
        for original in self.originals.values():
            # The engine would add it to the first step's.
            original.grad = None
        self.shapes = {name: tuple(original.shape) for name, original in self.originals.items()}
        self.attributes = {name: dict(vars(original)) for name, original in self.originals.items()}
        # Frozen weights that the constructor loads by itself. Checkpoints leave them out until any of them changes.
        self.unsaved = unsaved_weights(model)
        # Where the masters lie, and how many weights are updated at a time.
        self.device = devices.current() if config.offload == "none" else torch.device("cpu")
        self.batch_size = config.bucket_bytes // 4
        self.trainable = set[str]()
        self.replicated = set[str]()
        # For each parameter that the engine holds, every rank's run.
        self.spans: dict[str, list[Run]] = {}
        self.gathers = support.gathers_weights(config)
        self.nested = NestedEngine(lockstep, self._whole_weights if self.gathers else None)
        arguments = model, self.originals, self.nested
        self.writes, self.hooks = Writes(self), GradientHooks(self.originals)
        self.views = Views(model, self.originals)
        self.visible_gradients = VisibleGradients(self)
        self.structure = Structure(model, lambda: self.spans)
        self.passes = (
            GatheredPasses(*arguments, units, self.writes.written, self.writes.borrow, self.writes.fetch)
            if self.gathers
            else WholePasses(*arguments)
        )
        self.as_built = as_built
        as_built.note_changes()
        # Departures from what was asked, or from a plain loop.
        self.notes: list[str] = []
        self.departed: set[str] = set()
        self._departures = departures.current()

    def depart(self, name: departures.Departure, problem: str, way_out: str) -> None:
        """Refuse a departure from the plain loop, or note the first of a kind that the user accepts."""
        if name not in self.departed:
            self._departures.require(name, problem, way_out)
            self.departed.add(name)
            self.notes.append(problem)

    def changing(self, names: Iterable[str]) -> None:
        """All ranks call this when weights are written other than by the optimizer."""
        self.unsaved = self.unsaved if self.unsaved.isdisjoint(names) else set()

    def hold(self, trainable: set[str], init: ShardedInit, blank: Container[str]) -> None:
        """Start the engine. Nobody needs the values of the parameters in `blank`."""
        config = self.config
        exact = dict[str, tuple[torch.Tensor, bool]]()
        mapped = dict[str, torch.Tensor]()
        held = [name for name in self.originals if name in trainable or support.shards_frozen_weights(config)]
        self.nested.claim({name: self.originals[name] for name in held}, self.parameters.values())
        self.writes.release()
        self.trainable = trainable
        self.spans = {name: [] for name in held}
        for name, parameter in self.parameters.items():
            if name not in self.spans:
                init.restore(parameter, name in blank)
                parameter.data = parameter.data.to(devices.current())

        check = PieceCheck(config)

        def restore(gate: Gate, spans: Spans | None) -> None:
            for name, parameter in gate.own().items():
                if (source := init.mapped.take(parameter)) is not None:
                    mapped.update({} if name in blank else {name: source})
                    continue
                init.restore(parameter, name in blank)
                if config.half_weights and name not in blank and (spans is None or name in spans):
                    start, stop = ranks.even_share(parameter.numel()) if spans is None else spans[name]
                    exact[name] = parameter.detach().view(-1)[start:stop].to("cpu", copy=True), spans is not None
            check.sample(gate, {name for name in gate.shapes if name in blank or name in mapped})

        with (
            self.hooks.not_the_users(),
            console.chatter(),
            requiring_grad((self.originals[name] for name in trainable), True),
        ):
            self.passes.hold(held, trainable)
            wrap = import_large(support.adapter_module(config.backend)).wrap
            self.adapter = wrap(Setup(self.passes.root, config, restore))
        check.verify(self.adapter)
        pieces = self.adapter.pieces()
        self.replicated = {name for name, piece in pieces.items() if piece.replicated}
        everywhere = ranks.all_gather_object({name: (piece.start, piece.stop) for name, piece in pieces.items()})
        self.spans = {name: [spans.get(name, NOTHING) for spans in everywhere] for name in held}
        self._write_masters(exact, mapped)
        self.writes.watch()

    def hold_blank(self, trainable: set[str]) -> None:
        """Start the engine anew. The caller will load every weight."""
        self.writes.release()
        self._drop_adapter()
        self.unsaved = set()
        for name, original in self.originals.items():
            original.grad = None
            original.__dict__ = dict(self.attributes[name])
            original.data = torch.zeros([1] * len(self.shapes[name])).expand(self.shapes[name])
        # The engines are full of cycles, and the old one's memory must be free before the new one asks for its own.
        gc.collect()
        self.hold(trainable, ShardedInit(), self.parameters)

    def held_pieces(self) -> dict[str, Piece]:
        """This rank's piece of each parameter that the engine holds, maybe empty."""
        pieces = self.adapter.pieces()
        if len(pieces) < len(self.spans):
            return dict.fromkeys(self.spans, Piece(0, torch.empty(0, device=self.device))) | pieces
        return pieces

    def close(self) -> None:
        self.nested.close()
        self.visible_gradients.hide()
        self._drop_adapter()

    def _drop_adapter(self) -> None:
        self.adapter.close()
        del self.adapter
        self.passes.hold([], set())

    def joined(self, own: Mapping[str, torch.Tensor], dtype: torch.dtype = torch.float32) -> Weights:
        """Whole tensors on the device, from values that lie as each rank's pieces do. All ranks must call this."""
        wholes = {name: torch.empty(self.shapes[name], dtype=dtype, device=devices.current()) for name in own}
        move(
            Move(own[name], self.spans[name], flat(whole), [(0, whole.numel())] * ranks.size())
            for name, whole in wholes.items()
        )
        return wholes

    def _whole_weights(self) -> Weights:
        pieces = self.held_pieces()
        weights = self.joined({name: pieces[name].weight for name in self.spans}, weight_dtype(self.config))
        return {name: as_gathered(weight, self.originals[name]) for name, weight in weights.items()}

    def _write_masters(self, exact: dict[str, tuple[torch.Tensor, bool]], mapped: dict[str, torch.Tensor]) -> None:
        """The engines make their master weights from the half ones, already rounded, and got zeros for the `mapped`.

        Each of `exact` is this rank's own piece, or else its even share, from which the pieces must be put together.
        """
        if exact or mapped:
            pieces = self.held_pieces()
            for name, source in mapped.items():
                pieces[name].weight.copy_(source[pieces[name].start : pieces[name].stop])
            for name in list(exact):
                (values, is_piece) = exact.pop(name)
                piece = pieces[name]
                if not is_piece:
                    whole = ranks.join_shares(values, torch.empty(math.prod(self.shapes[name])))
                    values = whole[piece.start : piece.stop]
                piece.weight.copy_(values)
            self.adapter.refresh()

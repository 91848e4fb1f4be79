"""A model's whole training state by name, wherever the engine keeps it."""

import math
from dataclasses import dataclass

import torch
import xxhash
from torch import nn

from zerotrain.engines import optimizers
from zerotrain.engines.contract import Adapter, Piece, flat
from zerotrain.errors import InputError
from zerotrain.runtime import ranks

WEIGHT, MASK = "weight", "mask"


@dataclass(frozen=True)
class Entry:
    """One tensor of the model's state_dict. `aliases` are its other names, if it is tied."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    aliases: list[str]
    trainable: bool

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Shard:
    """This rank's run of one flattened entry: flat views of the weight, the optimizer's moments and any mask."""

    start: int
    tensors: dict[str, torch.Tensor]
    replicated: bool

    @property
    def stop(self) -> int:
        return self.start + len(self.tensors[WEIGHT])

    def owned(self) -> tuple[int, int]:
        """The part that this rank alone answers for, as a range of the flattened entry."""
        return ranks.even_share(self.stop) if self.replicated else (self.start, self.stop)


def describe_model(model: nn.Module) -> dict[str, Entry]:
    """The model's state_dict, with each tied tensor once, under its first name."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    entries: dict[str, Entry] = {}
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in own or nn.parameter.is_lazy(tensor):
            raise InputError(
                f"The model's state_dict entry {name} is not a built parameter or buffer, so it cannot be saved. "
                "Keep such state in a buffer or in a hook, and give lazy layers their sizes."
            )
        if (first := first_names.setdefault(id(tensor), name)) != name:
            entries[first].aliases.append(name)
        else:
            is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            entries[name] = Entry(
                tuple(tensor.shape), torch.float32 if is_weight else tensor.dtype, [], tensor.requires_grad
            )
    return entries


class State:
    """Checkpoints, export, masks and `verify` all work through this."""

    def __init__(
        self, model: nn.Module, entries: dict[str, Entry], adapter: Adapter, held: set[str], moments: list[str]
    ) -> None:
        self.entries = entries
        self.moments = moments
        # For masked parameters: which weights of this rank's shard are alive.
        self.masks: dict[str, torch.Tensor] = {}
        self._model, self._adapter, self._held = model, adapter, held
        self._has_moments = False

    def shards(self) -> dict[str, Shard]:
        """This rank's shard of every entry, maybe empty. Call `refresh` after writing to a weight."""
        pieces = self._adapter.pieces()
        return {name: self._shard(name, pieces.get(name)) for name in self.entries}

    def refresh(self) -> None:
        self._adapter.refresh()

    def gather(self, name: str, shard: Shard, kind: str = WEIGHT) -> torch.Tensor:
        """A whole host copy of one tensor. All ranks must call this."""
        entry, part = self.entries[name], shard.tensors[kind]
        if shard.replicated:
            return part.to("cpu", copy=True).view(entry.shape)
        whole = torch.zeros(entry.numel, dtype=part.dtype)
        whole[shard.start : shard.stop] = part
        return ranks.all_reduce(whole).view(entry.shape)

    def read(self, kind: str = WEIGHT) -> dict[str, torch.Tensor]:
        """Whole host copies of every tensor of one kind, on every rank."""
        return {name: self.gather(name, shard, kind) for name, shard in self.shards().items() if kind in shard.tensors}

    def fingerprint(self) -> bytes:
        """It changes when a weight, a buffer or a mask of this rank does."""
        digest = xxhash.xxh3_128()
        for shard in self.shards().values():
            for tensor in (shard.tensors[kind] for kind in (WEIGHT, MASK) if len(shard.tensors.get(kind, ()))):
                digest.update(tensor.cpu().view(torch.uint8).numpy().data)
        return digest.digest()

    def create_moments(self, updates: int) -> None:
        """Give the optimizer its state, which it would only create at its first step, and set its step count."""
        optimizer = self._adapter.optimizer
        for piece in self._adapter.pieces().values():
            if piece.holder is not None:
                state = optimizer.state[piece.holder]
                # Gemini's parameters are empty between steps.
                like = piece.holder if piece.holder.numel() >= piece.weight.numel() else piece.weight
                state.update({name: torch.zeros_like(like) for name in self.moments if name not in state})
                if "exp_avg" in state:
                    state["step"] = optimizers.step_counter(optimizer, updates, piece.weight.device)
        self._has_moments = True

    def _shard(self, name: str, piece: Piece | None) -> Shard:
        if name not in self._held:
            module, _, attribute = name.rpartition(".")
            tensor = getattr(self._model.get_submodule(module), attribute)
            tensor.data = tensor.data.contiguous()
            return Shard(0, {WEIGHT: flat(tensor)}, replicated=True)
        piece = piece or Piece(0, torch.empty(0), None)
        tensors = {WEIGHT: piece.weight}
        if self._has_moments and self.entries[name].trainable:
            state = {} if piece.holder is None else self._adapter.optimizer.state[piece.holder]
            run = slice(piece.offset, piece.offset + len(piece.weight))
            tensors |= {moment: flat(state.get(moment, torch.empty(0)))[run] for moment in self.moments}
        if name in self.masks:
            tensors[MASK] = self.masks[name]
        return Shard(piece.start, tensors, piece.replicated)

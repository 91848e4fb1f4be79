"""A plain data-parallel loop in one process.

It shares with the trainer the data, the seeds and the reading of a loss's means, and no step code.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerotrain.config.schema import Config
from zerotrain.data.datasets import is_stream
from zerotrain.data.fetcher import MicroBatch
from zerotrain.data.indexed.source import IndexedSource, epoch_followers
from zerotrain.data.streaming.source import begin_step_in_one_process
from zerotrain.engine.model.losses import Losses
from zerotrain.engine.weighting import pooling
from zerotrain.engine.weighting.shares import Count, Share
from zerotrain.engine.weighting.terms import terms_of
from zerotrain.runtime import devices
from zerotrain.torch_internals import (
    BatchNormBase,
    NormBase,
    gradient_hooks,
    non_persistent_buffers,
    post_accumulate_hooks,
)
from zerotrain.training.job.building import build_dataset, open_source
from zerotrain.utils.patterns import uncompiled
from zerotrain.verify.optimizers import PlainOptimizers
from zerotrain.verify.replica import Counted, Replica
from zerotrain.verify.sync_bn import JoinedNorms
from zerotrain.verify.trace import Start, StepTrace, Tensors


class PlainLoop:
    """Each rank has a replica. The first has the optimizers, and the others follow it."""

    def __init__(
        self, config: Config, rank_count: int, start: Start, folder: Path, cleanup: contextlib.ExitStack
    ) -> None:
        self.config = config
        self.masks = start.masks
        self.position = start.position
        steps = self._read(rank_count, start.total_steps, cleanup)
        self._steps = itertools.chain([first := next(steps)], steps)
        self.replicas = [Replica(config, rank, start.total_steps, folder) for rank in range(rank_count)]
        devices.set_arithmetic(config.engine.tf32, config.engine.cudnn_benchmark)
        for replica in self.replicas:
            if any(map(nn.parameter.is_lazy, (*replica.model.parameters(), *replica.model.buffers()))):
                # Their first weights depend on the random state of the pass that makes them.
                replica.losses(first[0][0], (0, 0, 0))
                replica.model.load_state_dict({key: start.state[uncompiled(key)] for key in replica.model.state_dict()})
            for name, mask in start.masks.items():
                replica.parameters[name].data *= mask.to(devices.current())
        self.optimizers = PlainOptimizers(config.optimizer, self.replicas[0].model)
        # A built optimizer may leave some out.
        optimized = set(self.optimizers.parameters)
        self.parameters = {name: p for name, p in self.replicas[0].parameters.items() if p in optimized}
        joined = BatchNormBase if config.engine.synchronises_norms(rank_count) else nn.SyncBatchNorm
        self.norms = JoinedNorms([[m for m in r.model.modules() if isinstance(m, joined)] for r in self.replicas])

    def call_hooks(self, event: str, step: int, *details: Any) -> list[str]:
        epoch = self.source.epoch_at(self.position)
        return [remark for replica in self.replicas for remark in replica.call_hooks(event, step, epoch, *details)]

    def backward(self, step: int, totals: pooling.Totals) -> tuple[float, Tensors, pooling.Totals]:
        """Over the micro-batches of all ranks, dividing by the engine's `totals` where only `forward` knows a count.

        Return the loss, the gradients of the parameters that were used, and what those counts came to here.
        """
        rounds = list(zip(*next(self._steps), strict=True))
        epoch = self.source.epoch_at(self.position)
        for replica in self.replicas:
            getattr(replica.model, "set_epoch", int)(epoch)
            replica.model.zero_grad()
        counts = [list(map(Replica.count, self.replicas, together)) for together in rounds]
        parts = len(rounds) * len(self.replicas)

        def share_of(count: Callable[[str], Counted], names: Iterable[str], samples: int) -> Share:
            stated = {
                name: Count(count(name).number, sum(other(name).number or 0 for row in counts for other in row))
                for name in names
                if count(name).is_stated
            }
            return Share(Count(samples, self.source.split.batch_size), False, stated, samples)

        total = 0.0
        bases = []
        for i, together in enumerate(rounds):
            passes = [functools.partial(r.losses, together[k], (step, k, i)) for k, r in enumerate(self.replicas)]
            loss = torch.zeros(())
            for micro_batch, count, (entries, taken) in zip(together, counts[i], self.norms.run(passes), strict=True):
                share = share_of(count, entries, len(micro_batch.samples))
                terms = terms_of(Losses(loss, entries, tuple(entries)), taken if parts > 1 else [], share, parts)
                bases.append([term.basis for term in terms])
                for value, basis in terms:
                    if weight := pooling.weight_of(basis, totals):
                        loss = loss + value * weight
            if loss.requires_grad:
                with self._without_gradient_hooks():
                    loss.backward()
            total += loss.item()
        self.position += self.source.split.batch_size
        found = {name: [replica.parameters[name].grad for replica in self.replicas] for name in self.parameters}
        used = {name: [part.to_dense() for part in own if part is not None] for name, own in found.items()}
        gradients = {name: sum(own[1:], own[0]) for name, own in used.items() if own}
        return total, gradients, pooling.totals_of(bases)

    def update(self, gradients: Tensors, engine: StepTrace) -> float:
        """`gradients` say which parameters have one, and the engine's trace gives the values. Return their norm."""
        train = self.config.train
        parameters = list(self.parameters.values())
        for name, parameter in self.parameters.items():
            parameter.grad = None
            if name in gradients and parameter.requires_grad:
                # This runs the parameter's hooks.
                parameter.backward(engine.gradients.get(name, gradients[name]).to(parameter, copy=True))
            elif parameter.requires_grad and self.config.optimizer.idle == "zero":
                parameter.grad = torch.zeros_like(parameter)
            if name in self.masks and parameter.grad is not None:
                parameter.grad *= self.masks[name].to(parameter.device)
        given = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = sum(float(gradient.double().square().sum()) for gradient in given) ** 0.5
        for gradient in given if train.clip_norm else ():
            # By the engine's norm: Muon computes in bf16, which would blow up the last digit of another.
            gradient.mul_(min(1.0, (train.clip_norm or 0) / (engine.grad_norm + 1e-6)))
        if train.clip_value and given:
            nn.utils.clip_grad_value_(parameters, train.clip_value)
        self.optimizers.step(engine.rates, engine.momentum)
        self._share_buffers()
        self.take_weights({name: parameter.detach() for name, parameter in self.replicas[0].parameters.items()})
        return norm

    def take_weights(self, weights: Tensors) -> None:
        for replica in self.replicas:
            for name, parameter in replica.parameters.items():
                parameter.data.copy_(weights[name])

    def _read(
        self, rank_count: int, steps: int, cleanup: contextlib.ExitStack
    ) -> Iterator[tuple[list[MicroBatch], ...]]:
        """For each step, every rank's micro-batches."""
        config = self.config
        dataset = build_dataset(self.config, "train")
        sources = []
        if not is_stream(dataset):
            config = dataclasses.replace(config, data=dataclasses.replace(config.data, workers=0))
        for rank in range(rank_count):
            own = (
                build_dataset(config, "train") if rank and (is_stream(dataset) or epoch_followers(dataset)) else dataset
            )
            sources.append(source := open_source(config, own, rank_count, rank))
            if isinstance(source, IndexedSource):
                source.end_at(steps * source.split.batch_size)
        self.source = sources[0]
        for step in zip(*(cleanup.enter_context(s.batches(self.position, steps)) for s in sources), strict=True):
            begin_step_in_one_process(sources, self.position)
            yield step

    def _share_buffers(self) -> None:
        """A norm's running statistics are averaged. Other saved buffers follow rank 0, as under torch's DDP."""
        for twins in zip(*(replica.model.modules() for replica in self.replicas), strict=True):
            for key, first in twins[0].named_buffers(recurse=False):
                buffers: list[Any] = [getattr(twin, key, None) for twin in twins]
                if key in non_persistent_buffers(twins[0]) or any(b is None or b.shape != first.shape for b in buffers):
                    continue
                is_own = isinstance(twins[0], NormBase) and twins[0] not in self.norms.layers
                value = torch.stack(buffers).mean(0) if is_own and key.startswith("running_") else first
                for buffer in buffers:
                    buffer.data = value.detach().clone()

    @contextlib.contextmanager
    def _without_gradient_hooks(self) -> Iterator[None]:
        """They are for the gradient of the whole batch."""
        parameters: list[Any] = [p for replica in self.replicas for p in replica.parameters.values()]
        tables = [(t, dict(t)) for p in parameters for t in (gradient_hooks(p), post_accumulate_hooks(p)) if t]
        for table, _ in tables:
            table.clear()
        yield
        for table, hooks in tables:
            table.update(hooks)

"""Habits of own loops. Each class runs in plain torch and under `zerotrain.wrap`, and returns what it has seen."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import zerotrain
from tests.habits.models import BATCH, WIDTH, Base, Samples
from zerotrain.engine.state import closing
from zerotrain.runtime.mesh import ranks

STEPS = 3
SGD = dict(lr=0.1, momentum=0.9, weight_decay=0.01)


def batch_of(indices):
    return Samples().collate([Samples()[i % len(Samples())] for i in indices])


def assert_plain(model):
    for module in model.modules():
        assert type(module._parameters) is dict and not {"forward", "__getstate__"} & vars(module).keys()
    assert all(type(p) is nn.Parameter and not vars(p) and p.grad is None for p in model.parameters())


class Loop:
    """`seen` must equal the plain loop's, and so must the model's own weights once the engine has closed."""

    settings = ()

    def __init__(self):
        torch.manual_seed(0)
        self.seen, self.model = {}, self.build()
        self.optimizer = torch.optim.SGD(self.model.parameters(), **SGD)

    def build(self):
        return Base()

    def after_forward(self):
        pass

    def after_backward(self, step):
        pass

    def after_step(self, step):
        pass

    def afterwards(self):
        pass

    def plain(self):
        for step in range(STEPS):
            self.optimizer.zero_grad()
            self.model(batch_of(range(step * BATCH, (step + 1) * BATCH))).backward()
            self.after_backward(step)
            self.optimizer.step()
            self.after_step(step)
        self.optimizer.zero_grad()
        self.afterwards()
        return self.seen | self.model.state_dict()

    def wrapped(self, engine, folder):
        self.train(zerotrain.wrap(self.model, engine=self.all_of(engine), optimizer=self.optimizer))
        assert_plain(self.model)
        self.afterwards()
        return {name: value.cpu() for name, value in (self.seen | self.model.state_dict()).items()}

    def all_of(self, engine):
        return engine | dict(units=["*"], timeout=60) | dict(self.settings)

    def train(self, engine):
        parts = engine.config.accumulate
        with contextlib.closing(engine):
            for step in range(STEPS):
                own = torch.arange(step * BATCH, (step + 1) * BATCH).chunk(ranks.size())[ranks.rank()]
                for part in own.chunk(parts):
                    engine.forward(batch_of(part.tolist()))
                    self.after_forward()
                    engine.backward()
                self.after_backward(step)
                engine.step()
                self.after_step(step)


class Clipped(Loop):
    settings = dict(accumulate=2)

    def after_backward(self, step):
        self.seen[f"norm {step}"] = nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)

    def after_step(self, step):
        self.model.to(torch.float32)
        self.optimizer.zero_grad(set_to_none=step > 0)


class ClippedAfterAHook(Clipped):
    settings = ()

    def build(self):
        model = Base()
        model.unused = nn.Parameter(torch.ones(2))
        model.a.weight.register_hook(lambda gradient: 3 * gradient)
        return model

    def after_forward(self):
        self.optimizer.zero_grad()

    def after_backward(self, step):
        assert self.model.unused.grad is None
        super().after_backward(step)


class GradientsEdited(Loop):
    def after_backward(self, step):
        a, b = self.model.a, self.model.b
        a.weight.grad.data.add_(0.1 * a.weight.detach().sign())
        a.bias.grad = torch.ones_like(a.bias)
        if step == 1:
            b.weight.grad = None


class ReadOnOneRank(Loop):
    def after_backward(self, step):
        if ranks.rank() == 0:
            assert all(p.grad.norm() > 0 and p.norm() > 0 for p in self.model.parameters())


class Copied(Loop):
    settings = dict(recompute=["a"])

    def build(self):
        model = Base()
        nn.utils.parametrizations.weight_norm(model.a)
        return model

    def after_step(self, step):
        if step == 0:
            self.copies = [copy.deepcopy(self.model)]
        if step == 1:
            torch.save(self.model.b, file := io.BytesIO())
            file.seek(0)
            assert b"zerotrain" not in file.getvalue()
            self.copies.append(torch.load(file, weights_only=False))

    def afterwards(self):
        whole, layer = (module.cpu() for module in self.copies)
        assert_plain(whole)
        assert_plain(layer)
        self.seen |= dict(copy=whole(batch_of(range(2))).detach(), pickle=layer(torch.ones(WIDTH)).detach())


class LateTeacher(Loop):
    def after_step(self, step):
        if step == 0:
            self.model.teacher = copy.deepcopy(self.model.b).requires_grad_(False)


class TrainedOnAfterwards(Loop):
    def afterwards(self):
        self.model.cpu()(batch_of(range(2))).backward()
        torch.optim.SGD(self.model.parameters(), lr=0.1).step()


class ByTheTrainer(Loop):
    def wrapped(self, engine, folder):
        self.run(engine, folder)
        assert_plain(self.model)
        return {name: value.cpu() for name, value in self.model.state_dict().items()}

    def run(self, engine, folder, **more):
        values = dict(
            model=self.model,
            data=dict(train=Samples(), batch_size=BATCH, shuffle=False),
            optimizer=dict(type="sgd", **SGD),
            engine=self.all_of(engine),
            train=dict(steps=STEPS, tensorboard=False),
        )
        zerotrain.train(values | more, work_dir=folder, resume=True)


class SavedBeforeARefusal(ByTheTrainer):
    """A hook makes a pruning permanent after the last step. The run is refused, and a resume has lost nothing."""

    def build(self):
        model = Base()
        prune.l1_unstructured(model.b, "weight", 0.3)
        return model

    def plain(self):
        return {name: value for name, value in super().plain().items() if name != "b.weight_orig"}

    def wrapped(self, engine, folder):
        class MakePermanent:
            def after_step(self, run, result):
                if run.step == STEPS:
                    prune.remove(run.engine.model.b, "weight")

        with pytest.raises(zerotrain.InputError, match=r"b\.weight_orig has been renamed to b\.weight"):
            self.run(engine, folder, hooks=[MakePermanent()])
        assert (folder / "checkpoints" / f"step_{STEPS:08d}").is_dir()
        self.model = self.build()
        return {name: value for name, value in super().wrapped(engine, folder).items() if name != "b.weight_orig"}


class TooLargeToKeep(Loop):
    """Where the whole weights would raise the peak, sharded ones are refused by name, and are never NaN."""

    def wrapped(self, engine, folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(closing, "WHOLE_BYTES", 0)
            patch.setattr(closing, "_bytes_held", lambda state: 0)
            wrapped = zerotrain.wrap(lambda: self.model, engine=self.all_of(engine), optimizer=self.optimizer)
            self.after_step = lambda step: self.seen.update(wrapped.state_dict())
            self.train(wrapped)
        if wrapped.state.placement.gathers:
            with pytest.raises(zerotrain.InputError, match=r"a\.weight was sharded, .* engine\.state_dict\(\)"):
                self.model(batch_of(range(2)))
        return self.seen


LOOPS = {name: value for name, value in dict(globals()).items() if isinstance(value, type) and issubclass(value, Loop)}


class RatesDiffer(Loop):
    words = ["lr of the optimizer's group 0 is 0.1 on rank 0 and 0.05 on rank 1", "on every rank"]

    def after_step(self, step):
        self.optimizer.param_groups[0]["lr"] /= 1 + ranks.rank()


class EditedOnOneRank(Loop):
    words = ["different changes to b.bias.grad"]

    def after_backward(self, step):
        if ranks.rank() == 0:
            self.model.b.bias.grad.mul_(2)


class ClearedWithinAStep(Loop):
    words, settings = ["a.weight.grad is cleared between the micro-batches"], dict(accumulate=2)

    def after_forward(self):
        self.optimizer.zero_grad()


class ClippedTooLate(Loop):
    words = ["a.weight.grad is used after the update", "clip_norm"]

    def after_step(self, step):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)


MISTAKES = {name: value for name, value in dict(globals()).items() if hasattr(value, "words")}

"""The oracle: the loop that a user would write, in one process, on the whole batch, with torch's own parts."""

import copy
import fnmatch
import functools
import itertools
import math
import pkgutil

import torch
from torch.optim import lr_scheduler

from tests.contract import models
from tests.contract.cases import CASES
from tests.contract.updates import two_groups
from zerotrain.runtime.seeds import derive


def make(spec):
    return pkgutil.resolve_name(spec["type"])(**{k: v for k, v in spec.items() if k != "type"})


def collate(dataset, indices):
    return getattr(dataset, "collate", torch.utils.data.default_collate)([dataset[i % len(dataset)] for i in indices])


def total_loss(output):
    if not isinstance(output, dict):
        return output
    return sum(sum(value) if isinstance(value, list) else value for key, value in output.items() if "loss" in key)


def make_optimizer(groups, settings):
    arguments = {key: value for key, value in settings.items() if key not in ("type", "groups", "idle", "state_bits")}
    known = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
    return (known.get(settings["type"]) or pkgutil.resolve_name(settings["type"]))(groups, **arguments)


def make_optimizers(model, settings):
    """One for each group, and first one for the rest. Frozen parameters are in them too."""
    left, optimizers = list(model.parameters()), []
    for rule in settings.get("groups", []):
        named = model.named_parameters(remove_duplicate=False)
        matched = {p for name, p in named if any(fnmatch.fnmatch(name, pattern) for pattern in rule["match"])}
        optimizers.append(make_optimizer([p for p in left if p in matched], rule.get("optimizer", settings)))
        group = optimizers[-1].param_groups[0]
        group["lr"] *= rule.get("lr_scale", 1)
        if "weight_decay" in rule:
            group["weight_decay"] = rule["weight_decay"]
        left = [p for p in left if p not in matched]
    return [make_optimizer(left, settings), *optimizers]


def parameters_of(*optimizers):
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def make_scheduler(optimizer, case):
    schedule = case.get("schedule", {"type": "constant"})
    if schedule["type"] == "onecycle":
        return lr_scheduler.OneCycleLR(optimizer, optimizer.param_groups[0]["lr"], case["train"]["steps"])
    if ":" in schedule["type"]:
        return make(schedule | dict(optimizer=optimizer))
    return lr_scheduler.StepLR(optimizer, schedule.get("step_size", 1), schedule.get("gamma", 1.0))


class PlainSparsity:
    """Follows docs/guides/sparsity.md. Only the seeds of its random choices come from zerotrain."""

    def __init__(self, model, case):
        self.settings, self.seed, self.steps = case.get("sparsity"), case["train"]["seed"], case["train"]["steps"]
        self.weights = {n: p for n, p in model.named_parameters() if self.settings and n in self.settings["match"]}
        self.masks = {name: torch.zeros_like(weight, dtype=torch.bool) for name, weight in self.weights.items()}
        for name, rows, random in self.groups(0):
            mask = self.masks[name][rows].view(-1)
            mask[torch.randperm(len(mask), generator=random)[: round(self.density(name) * len(mask))]] = True
        self.zero(lambda weight: [weight.data])

    def density(self, name):
        if self.settings.get("distribution") == "uniform":
            return self.settings["density"]
        alive = self.settings["density"] * sum(weight.numel() for weight in self.weights.values())
        share = sum(self.weights[name].shape) / sum(sum(weight.shape) for weight in self.weights.values())
        return alive * share / self.weights[name].numel()

    def groups(self, updates):
        for name, weight in self.weights.items():
            random = torch.Generator().manual_seed(derive("sparsity", self.seed, name, updates))
            for start, stop in itertools.pairwise(self.settings.get("group_splits", [[0, len(weight)]])[0]):
                yield name, slice(start, stop), random

    def zero(self, tensors_of):
        for name, weight in self.weights.items():
            for tensor in tensors_of(weight):
                tensor[~self.masks[name]] = 0

    def after_update(self, optimizer, updates):
        if not self.settings or updates % self.settings["every_steps"] or updates >= self.steps:
            return
        rate = 0.005 + (self.settings["prune_rate"] - 0.005) * (1 + math.cos(math.pi * updates / self.steps)) / 2
        for name, rows, random in self.groups(updates):
            mask, weight = self.masks[name][rows].view(-1), self.weights[name].data[rows].view(-1)
            count = math.ceil(rate * int(mask.sum()))
            mask[weight.abs().masked_fill(~mask, torch.inf).topk(count, largest=False).indices] = False
            dead = torch.where(~mask)[0]
            mask[dead[torch.randperm(len(dead), generator=random)[:count]]] = True
        self.zero(lambda w: [w.data, optimizer.state[w]["exp_avg"], optimizer.state[w]["exp_avg_sq"]])


def start(case):
    """The model, its first weights, and each step's epoch and batch."""
    dataset = make(case["data"]["train"])
    torch.manual_seed(case["train"]["seed"])
    model = make(case["model"])
    model = model.for_the_plain_loop() if hasattr(model, "for_the_plain_loop") else model
    firsts = range(0, case["train"]["steps"] * models.BATCH, models.BATCH)
    batches = [(first // len(dataset), collate(dataset, range(first, first + models.BATCH))) for first in firsts]
    return model, copy.deepcopy(model.state_dict()), batches


def train(case, gradients=None):
    """Given an engine's `gradients` for each step, the optimizers get those values in place of the loop's own."""
    (model, first, batches), settings = start(case), case["train"]
    optimizers = [two_groups(model, **case["built"])] if "built" in case else make_optimizers(model, case["optimizer"])
    owned, sparsity = parameters_of(*optimizers), PlainSparsity(model, case)
    schedulers = [make_scheduler(optimizer, case) for optimizer in optimizers]
    steps, average = [], copy.deepcopy(model)
    for step, (epoch, batch) in enumerate(batches):
        if hasattr(model, "set_epoch"):
            model.set_epoch(epoch)
        model.zero_grad()
        loss = total_loss(model(batch))
        loss.backward()
        own_norm = torch.nn.utils.clip_grad_norm_(owned, math.inf) if gradients else None
        for name, parameter in model.named_parameters():
            if gradients and parameter.grad is not None:
                parameter.grad = gradients[step][name].clone()
            if case["optimizer"].get("idle") == "zero" and parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        sparsity.zero(lambda weight: [weight.grad])
        norm = torch.nn.utils.clip_grad_norm_(owned, settings["clip_norm"] or math.inf)
        applied, lr = bool((loss + norm).isfinite()), optimizers[0].param_groups[0]["lr"]
        steps.append(dict(loss=loss.item(), norm=(own_norm or norm).item(), lr=lr, applied=applied))
        if not applied:
            continue
        if settings.get("clip_value"):
            torch.nn.utils.clip_grad_value_(owned, settings["clip_value"])
        for part in (*optimizers, *schedulers):
            part.step()
        sparsity.after_update(optimizers[0], sum(step["applied"] for step in steps))
        if "ema" in case:
            move = torch.optim.swa_utils.get_ema_multi_avg_fn(case["ema"]["decay"])
            move(list(average.parameters()), list(model.parameters()), None)
        if step + 1 in case.get("switches", {}):
            model.let_train(case["switches"][step + 1])
    result = dict(first=first, weights=model.state_dict(), steps=steps, masks=sparsity.masks)
    if case["data"]["val"]:
        val, metric = make(case["data"]["val"]), make(case["evaluation"]["metric"])
        batch = collate(val, range(len(val)))
        result["scores"] = metric.compute(metric.process(model.eval().predict(batch), batch))
    return result | dict(average=average.state_dict())


def take_step(model, optimizer, batch, clip_norm):
    optimizer.zero_grad()
    loss = total_loss(model(batch))
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), clip_norm or math.inf)
    optimizer.step()
    return dict(loss=loss.item(), norm=norm.item(), applied=True)


def train_gan(case):
    gan, first, batches = start(case)
    for_discriminator, for_generator = (make_optimizer(part.parameters(), case["optimizer"]) for part in gan.children())
    steps, clip_norm = [], case["train"]["clip_norm"]
    for _, batch in batches:
        pair = dict(real=batch["x"].cos(), fake=gan.generator.draw(batch["x"]).detach())
        steps.append(take_step(gan.discriminator, for_discriminator, pair, clip_norm))
        steps.append(take_step(gan.generator, for_generator, batch["x"], clip_norm))
    return dict(first=first, weights=gan.state_dict(), steps=steps)


@functools.cache
def plain_run(name):
    return (train_gan if CASES[name].get("loop") == "gan" else train)(CASES[name])

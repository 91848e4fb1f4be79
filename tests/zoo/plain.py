"""The oracle: data-parallel training as one would write it without zerotrain. All ranks call it."""

import dataclasses

import torch
import torch.distributed as dist

STEPS = 2
SGD = dict(lr=0.01, momentum=0.9, weight_decay=0.01)


@dataclasses.dataclass
class Record:
    """What one rank saw. Only the oracle fills in `first`, and `pulls`: the largest gradient of each parameter."""

    losses: list = dataclasses.field(default_factory=list)
    outputs: list = dataclasses.field(default_factory=list)
    last: dict = dataclasses.field(default_factory=dict)
    first: dict = dataclasses.field(default_factory=dict)
    pulls: dict = dataclasses.field(default_factory=dict)


def _tensors(model):
    return {name: tensor.clone() for name, tensor in (model.state_dict() | dict(model.named_buffers())).items()}


def _mean_over_ranks(tensors):
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    parts = (flat / dist.get_world_size()).split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _average_gradients(parameters):
    """A parameter that no rank used keeps no gradient, so the optimizer leaves it alone."""
    used = torch.tensor([float(parameter.grad is not None) for parameter in parameters])
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    used, *gradients = _mean_over_ranks([used, *gradients])
    for parameter, gradient, is_used in zip(parameters, gradients, used, strict=True):
        parameter.grad = gradient if is_used else None


def _share_buffers(model):
    """Norm layers' running statistics take the ranks' mean, and other saved buffers rank 0's value."""
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        owner, _, key = name.rpartition(".")
        is_norm = isinstance(model.get_submodule(owner), torch.nn.modules.batchnorm._NormBase)
        if is_norm and key in ("running_mean", "running_var"):
            buffer.copy_(*_mean_over_ranks([buffer]))
        elif name in saved:
            dist.broadcast(buffer, 0)


def train(architecture):
    model, rank = architecture.build(), dist.get_rank()
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.SGD(trainable.values(), **SGD)
    record = Record(first=_tensors(model), pulls=dict.fromkeys(trainable, 0.0))
    for step in range(STEPS):
        loss = model(architecture.batch(step, rank))
        loss.backward()
        _average_gradients(list(trainable.values()))
        for name, parameter in trainable.items():
            if parameter.grad is not None:
                record.pulls[name] = max(record.pulls[name], float(parameter.grad.norm()))
        optimizer.step()
        optimizer.zero_grad()
        _share_buffers(model)
        record.losses.append(loss.item())
        with torch.no_grad():
            record.outputs.append(model.eval().predict(architecture.batch(STEPS, rank)))
        model.train()
    record.last = _tensors(model)
    return record

"""Fills a plain module, such as a backbone in a model's constructor."""

from collections import OrderedDict, defaultdict
from pathlib import Path

import torch
from torch import nn

from zerotrain.weights import float8
from zerotrain.weights.choice import Choice
from zerotrain.weights.files import open_tensors
from zerotrain.weights.fit import Fit, flaw, refuse_flaws
from zerotrain.weights.names import find_names
from zerotrain.weights.stored import Tensors


def load_into(module: nn.Module, path: str | Path) -> Fit:
    """Take what matches by name and shape, from any file or folder that `--finetune` takes of other programs."""
    return fill(module, open_tensors(Path(path).expanduser()), path)


def fill(module: nn.Module, tensors: Tensors, origin: object) -> Fit:
    own = {name: tensor for name, tensor in module.state_dict(keep_vars=True).items() if torch.is_tensor(tensor)}
    parameters = [name for name, tensor in own.items() if isinstance(tensor, nn.Parameter)]
    shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}
    fit = Fit(find_names(tensors.shapes, shapes, parameters, Choice(), origin))
    tensors, keys = float8.with_scales(tensors, fit.naming.saved, own, origin)
    saved = {name: tensors.stored[key].shape for name, key in keys.items()}
    tied = defaultdict(list)
    for name, tensor in own.items():
        tied[id(tensor)].append(name)
    for names in tied.values():
        # Files from before torch 0.4.1 lack BatchNorm's counter, which no result depends on.
        fit.meet(names, shapes[names[0]], saved, needed=not names[0].endswith("num_batches_tracked"))
    fit.unexpected = [name for name in saved if name not in own]
    fit.check(parameters, origin)
    state = OrderedDict((name, tensors[fit.naming.saved[key]]) for name, key in fit.found.items())
    flaws = [flaw(name, values, name in parameters, own[name].is_floating_point()) for name, values in state.items()]
    refuse_flaws([found for found in flaws if found], origin)
    module.load_state_dict(state, strict=False)
    return fit

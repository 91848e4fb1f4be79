"""Finds the private names of torch in source code. What counts as torch's is read off torch itself."""

import ast
import functools
import re
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from zerotrain import torch_internals

_PRIVATE_WORD = re.compile(r"(?<!\w)_[^\W_]\w*")
_PRIVATE_PATH = re.compile(r"\btorch(?:\.\w+)*?\.(_[^\W_]\w*)")
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def _is_private(name):
    return bool(_PRIVATE_WORD.fullmatch(name))


def _torch_objects():
    """One of each kind that the package handles."""
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DTensor

    layer = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(layer.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = DataLoader([0])
    loss = nn.functional.cross_entropy(layer.weight, torch.tensor([0]))
    yield from (layer, layer.weight, layer.weight.untyped_storage(), nn.LazyBatchNorm1d(), nn.Conv2d(1, 1, 1), nn.LSTM)
    yield from (optimizer, scheduler, loader, iter(loader), loss.grad_fn, (loss / 2).grad_fn, torch.ops.aten.add.Tensor)
    yield from (torch.autograd.Function, torch.distributed.ProcessGroup, nn.parallel.DistributedDataParallel)
    yield from (ZeroRedundancyOptimizer, DTensor, torch_internals.import_fsdp2().FSDPModule)


@functools.cache
def _attributes_of_torch():
    """Those of its objects, and whatever else torch_internals.py names."""
    names = {name for thing in _torch_objects() for name in dir(thing)}
    tree = ast.parse(Path(torch_internals.__file__).read_text())
    names |= {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    names |= {word for _, text in _strings(tree) for word in _PRIVATE_WORD.findall(text)}
    return set(filter(_is_private, names))


def _strings(tree):
    """Without docstrings, and without the end of a word that an f-string begins, as in f"{part}_version"."""
    left_out = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            left_out.update(node.values[1:])
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in left_out:
            yield node.lineno, node.value


def _imports_of_torch(tree):
    """The line, the full path and the name that it gets."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                path = prefix + alias.name
                if path.partition(".")[0] == "torch":
                    yield node.lineno, path, alias.asname or alias.name.partition(".")[0]


def _root(node):
    """The `a` of `a.b.c` or `a.b[c]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def _is_on_self(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("self", "cls")


def _members(cls):
    """The line and the name of what the body of a class defines."""
    for statement in cls.body:
        if isinstance(statement, _DEFINITIONS):
            yield statement.lineno, statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in getattr(statement, "targets", None) or [statement.target]:
                yield statement.lineno, getattr(target, "id", "")


def _own_attributes(tree, subclasses):
    """The nodes `self._name` in which a class that does not extend torch's uses a name that its file defines."""
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node not in subclasses]
    on_self = [node for cls in classes for node in ast.walk(cls) if _is_on_self(node)]
    defined = {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
    defined |= {name for cls in classes for _, name in _members(cls)}
    return {node for node in on_self if node.attr in defined}


def private_names_in(source):
    """Each use, as its line and the name."""
    tree = ast.parse(source)
    imports = list(_imports_of_torch(tree))
    from_torch = {name for _, _, name in imports}
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    subclasses = [cls for cls in classes if from_torch.intersection(map(_root, cls.bases))]
    own = _own_attributes(tree, subclasses)

    certain = {(line, part) for line, path, _ in imports for part in path.split(".")}
    # These count only if torch has an attribute of the name.
    possible = {member for cls in subclasses for member in _members(cls)}
    for line, text in _strings(tree):
        certain |= {(line, word) for word in _PRIVATE_PATH.findall(text)}
        possible |= {(line, word) for word in _PRIVATE_WORD.findall(text)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _root(node) in from_torch:
            certain.add((node.end_lineno, node.attr))
        elif isinstance(node, ast.Attribute) and node not in own:
            possible.add((node.end_lineno, node.attr))
        elif isinstance(node, ast.keyword):
            possible.add((node.lineno, node.arg))
    found = {(line, name) for line, name in certain if _is_private(name)}
    found |= {(line, name) for line, name in possible if name in _attributes_of_torch()}
    return sorted(found)

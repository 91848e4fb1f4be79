"""Tells from a Python config's syntax which of its names only help to write it, and what it gives twice."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator

from zerotrain.config.read.formats import given_twice
from zerotrain.errors import InputError

BASE = "_base_"
_PLAIN = (ast.Module, ast.Assign, ast.Expr, ast.Name, ast.expr_context, ast.keyword)
_VALUES = (ast.Constant, ast.Dict, ast.List, ast.Tuple, ast.UnaryOp, ast.USub)


def helper_names(tree: ast.Module) -> set[str]:
    """Names that the code goes on to use, and those that no plain assignment made, such as imports."""
    assignments = list(_assignments(ast.walk(tree)))
    targets = {target for target, _ in assignments}
    # Adding to a new dict is no use of it. It is one if the name is another's alias.
    new_dicts = {target.id for target, statement in assignments if _is_dict(statement.value)}
    changed = {_changed_name(node) for node in ast.walk(tree)}
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) if node not in targets and not (node in changed and name in new_dicts):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="_base_"), attr=name):
                names.add(name)
            case ast.Subscript(value=ast.Name(id="_base_"), slice=ast.Constant(value=str(name))):
                names.add(name)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="_base_")), args=[ast.Constant(value=str(name)), *_]):
                names.add(name)
            case ast.alias(name=name, asname=other):
                names.add(other or name)
    if names & {"eval", "globals", "locals", "vars"}:
        # As in "{root}/train".format(**locals()).
        texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        names |= {word for text in texts if isinstance(text, str) for word in re.findall(r"\w+", text)}
    return names


def repeats(tree: ast.Module, sections: Collection[str]) -> Iterator[InputError]:
    """An error for each section that is replaced before it was used, and each key that a dict has twice."""
    unused: dict[str, int] = {}
    for statement in tree.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                unused.pop(node.id, None)
        for target, _ in _assignments([statement]):
            if target.id in unused:
                yield given_twice(target.id, unused[target.id], target.lineno)
            if target.id in sections:
                unused[target.id] = target.lineno
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            yield from _repeated_keys(node)


def _repeated_keys(node: ast.Dict) -> Iterator[InputError]:
    lines: dict[object, int] = {}
    for key in node.keys:
        if isinstance(key, ast.Constant):
            if key.value in lines:
                yield given_twice(str(key.value), lines[key.value], key.lineno)
            lines[key.value] = key.lineno


def refuse_code(tree: ast.Module) -> None:
    """For the base of a YAML or JSON config, which may only assign values."""
    for statement in tree.body:
        for node in ast.walk(statement):
            if not isinstance(node, _PLAIN + _VALUES) and not _is_dict(node):
                raise InputError(
                    f"line {statement.lineno} is code, and a YAML or JSON config runs none, not even in its {BASE}. "
                    "Write the config that builds on this one in Python too, or give its keys with --cfg-options."
                )


def take_bases(tree: ast.Module, names: dict[str, object]) -> object:
    """The value of `_base_`. Its line is removed, since the name stands for the bases' keys from then on."""
    for target, statement in _assignments(tree.body):
        if target.id == BASE and statement.value:
            tree.body.remove(statement)
            code = compile(ast.Expression(statement.value), BASE, "eval")
            return eval(code, dict(names))
    return []


def _assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.Name, ast.Assign | ast.AnnAssign]]:
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if len(targets) == 1 and isinstance(targets[0], ast.Name):
                yield targets[0], node


def _is_dict(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Dict) or (isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict")


def _changed_name(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Subscript(value=name, ctx=ast.Store()) | ast.AugAssign(target=name):
            return name
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=name, attr="update"))):
            return name
    return None

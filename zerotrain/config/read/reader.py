"""Reads a config and its bases by mmengine's rules.

mmengine's own reader prints variables' values and takes no other parser, so only its merging is used.
"""

import ast
import inspect
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mmengine

from zerotrain.config import trust
from zerotrain.config.hints import keys_of
from zerotrain.config.read import environment, limits
from zerotrain.config.read.formats import given_twice
from zerotrain.config.references import Marked, hide, map_leaves, resolve
from zerotrain.config.schema import Config, typed_keys
from zerotrain.errors import InputError
from zerotrain.inputs.untrusted import read_bytes
from zerotrain.utils.phrases import some

Values = dict[str, Any]

BASE = "_base_"
SECTIONS = [item.name for item in keys_of(Config)]
_SUFFIXES = (".py", ".yaml", ".yml", ".json")
_READ_BASE = re.compile(r"^with read_base\(\)", re.MULTILINE)
_FILE_NAME = re.compile(r"\{\{\s*file(Dirname|Basename|BasenameNoExtension|Extname)\s*\}\}")
_VARIABLE = re.compile(r"""\{\{['"]?\s*\$(\w+)""")
_BASE_VALUE = re.compile(r"\{\{\s*_base_\.([\w.]+)\s*\}\}")
# The syntax that plain values need.
_STATEMENTS = (ast.Module, ast.Assign, ast.Expr, ast.Name, ast.expr_context, ast.keyword)
_VALUES = (ast.Constant, ast.Dict, ast.List, ast.Tuple, ast.UnaryOp, ast.USub)


class _FileError(InputError):
    """It names its file already."""


class Reader:
    """One for each config. It gathers what the files' syntax tells."""

    def __init__(self, shipped: Path) -> None:
        """`shipped` is the folder of zerotrain's own configs."""
        self.helpers: set[str] = set()
        self.repeats: list[InputError] = []
        self._environment = environment.EnvironmentReads()
        self._shipped = shipped.resolve()
        self._files = 0
        self._characters = 0

    def read(self, path: Path) -> Values:
        with self._environment.recording():
            values, inherited = self._read(path.absolute(), (), may_run=True)
        marked = map_leaves(_plain(values), self._environment.recognise)
        return typed_keys.remember(marked, inherited)

    def _read(self, path: Path, children: tuple[Path, ...], may_run: bool) -> tuple[Values, typed_keys.Inherited]:
        """Without `may_run`, a Python file is held to plain values."""
        try:
            if path.suffix not in _SUFFIXES:
                raise InputError("a config's name ends in .py, .yaml or .json, in lower case.")
            if path.resolve() in children:
                raise InputError(f"it is its own {BASE}.")
            self._files += 1
            if self._files > limits.MOST_FILES or len(children) > limits.LONGEST_CHAIN:
                raise InputError(
                    f"a config may be read from {limits.MOST_FILES} files, with {limits.LONGEST_CHAIN} bases one "
                    "below the other, and this one is past that limit."
                )
            text = _read_text(path)
            if path.suffix == ".py" and _READ_BASE.search(text) and not children:
                # Lazy imports would turn a value such as math.pi into a string, but read_base works only with them.
                self._note_syntax(text, path)
                values = mmengine.Config.fromfile(str(path), lazy_import=True).to_dict()
                trust.vouch_for(values)
                return values, {}
            chain = (*children, path.resolve())
            return self._merge(text, path, chain, may_run=may_run and path.suffix == ".py")
        except _FileError:
            raise
        except Exception as error:
            raise self._error(path, error) from None

    def _merge(
        self, text: str, path: Path, chain: tuple[Path, ...], may_run: bool
    ) -> tuple[Values, typed_keys.Inherited]:
        self._count_characters(text, path)
        names = {"Dirname": path.parent, "Basename": path.name, "BasenameNoExtension": path.stem}
        text = _FILE_NAME.sub(lambda match: str(names.get(match[1], path.suffix)), text)
        from_base = {f"{BASE}:{key}": key for key in _BASE_VALUE.findall(text)}
        self.helpers |= {key.partition(".")[0] for key in from_base.values()}
        text = _BASE_VALUE.sub(rf'"{BASE}:\1"', text)
        if path.suffix == ".py":
            self._note_syntax(environment.with_defaults(text), path)
            tree = self._environment.parse_code(text, path.name)
            scope: Values = {}
            if not may_run:
                _refuse_code(tree)
                scope = {"__builtins__": {"dict": dict}}
            base, inherited = self._bases(_take_bases(tree, scope), path, chain, may_run)
            own = _run(tree, path, scope | {BASE: base})
        else:
            own = self._environment.parse_data(text, path.suffix)
            if not isinstance(own, dict):
                raise InputError("it must hold keys and their values, such as model, data and train.")
            base, inherited = self._bases(own.pop(BASE, []), path, chain, may_run)
        own.pop("_deprecation_", None)
        if may_run:
            trust.vouch_for(own)
        else:
            # Substituting copies what the file has written, and merging copies what has been substituted.
            limits.check_values(own, self._characters)
        own = mmengine.Config._substitute_base_vars(own, from_base, base)
        if not may_run:
            limits.check_values([*own.values(), *base.values()], self._characters)
        inherited = typed_keys.inherit(inherited, base, own)
        return dict(mmengine.Config._merge_a_into_b(own, base)), inherited

    def _count_characters(self, text: str, path: Path) -> None:
        """With what its placeholders stand for, before they are filled in."""
        from_variables = sum(len(os.environ.get(name, "")) for name in _VARIABLE.findall(text))
        from_file_names = len(_FILE_NAME.findall(text)) * len(str(path))
        self._characters += len(text) + from_variables + from_file_names
        limits.CONFIG.check(self._characters, "it")

    def _bases(
        self, names: Any, path: Path, chain: tuple[Path, ...], may_run: bool
    ) -> tuple[Values, typed_keys.Inherited]:
        merged = mmengine.ConfigDict()
        inherited: typed_keys.Inherited = {}
        listed = names if isinstance(names, list) else [names]
        for name in listed:
            if not isinstance(name, str):
                raise InputError(f"{BASE} must be a file's name or a list of them, not {names!r}.")
            file, scope = mmengine.Config._get_cfg_path(name, str(path))
            base = Path(os.path.normpath(file))
            # Configs that came with zerotrain or with an OpenMMLab package are as trusted as its code.
            is_installed = base.resolve().is_relative_to(self._shipped) or (scope is not None and ".." not in name)
            values, its_inherited = self._read(base, chain, may_run or is_installed)
            shared = sorted(map(str, merged.keys() & values.keys()))
            if shared:
                raise InputError(f"two of its bases give {some(shared)}. Keep each key in one of them.")
            merged.update(mmengine.Config._dict_to_config_dict(values, scope))
            inherited |= its_inherited
        return merged, inherited

    def _note_syntax(self, text: str, path: Path) -> None:
        tree = ast.parse(text, path.name)
        self.helpers |= _helper_names(tree)
        self.repeats += [self._error(path, error) for error in _repeats(tree)]

    def _error(self, path: Path, error: Exception) -> InputError:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return _FileError(hide(f"Cannot read the config {path}: {cause}", self._environment.secrets()))


def _read_text(path: Path) -> str:
    """Without a byte order mark, and with any system's line ends."""
    content = io.BytesIO(read_bytes(path, limits.CONFIG))
    return io.TextIOWrapper(content, "utf-8-sig").read()


def _run(tree: ast.Module, path: Path, names: Values) -> Values:
    exec(compile(tree, path, "exec"), names)
    return {
        name: value
        for name, value in names.items()
        if name != BASE and not name.startswith("__") and not inspect.isfunction(value) and not inspect.ismodule(value)
    }


def _plain(value: Any) -> Any:
    """With plain dicts in place of mmengine's."""
    if isinstance(value, dict):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


def _plain_key(key: Any) -> Any:
    resolved = resolve(key, ("A key",))
    return resolved.plain if isinstance(resolved, Marked) else key


# What a Python config's syntax tells.


def _helper_names(tree: ast.Module) -> set[str]:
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


def _repeats(tree: ast.Module) -> Iterator[InputError]:
    """An error for each section that is replaced before it was used, and each key that a dict has twice."""
    unused: dict[str, int] = {}
    for statement in tree.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                unused.pop(node.id, None)
        for target, _ in _assignments([statement]):
            if target.id in unused:
                yield given_twice(target.id, unused[target.id], target.lineno)
            if target.id in SECTIONS:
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


def _refuse_code(tree: ast.Module) -> None:
    """For the base of a YAML or JSON config, which may only assign values."""
    for statement in tree.body:
        for node in ast.walk(statement):
            if not isinstance(node, _STATEMENTS + _VALUES) and not _is_dict(node):
                raise InputError(
                    f"line {statement.lineno} is code, and a YAML or JSON config runs none, not even in its {BASE}. "
                    "Write the config that builds on this one in Python too, or give its keys with --cfg-options."
                )


def _take_bases(tree: ast.Module, names: dict[str, object]) -> object:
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

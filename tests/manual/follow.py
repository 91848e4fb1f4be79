"""Follows the Python and YAML blocks of some pages, and writes what went wrong with each into errors.json.

    python -m tests.manual.follow PAGE...

Each page gets a new folder under the working one. A YAML block, or a Python block that only assigns plain values and
`dict(...)`, is checked as a config. All other blocks run, one after another, and see the names that earlier ones made.
`torch` and `zerotrain` are imported for them, and `pages.py` gives a page whatever else its text takes for granted.
"""

import ast
import builtins
import contextlib
import dataclasses
import dis
import inspect
import json
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import zerotrain
from tests.manual import pages
from tests.manual.blocks import REPO, Block, checked_blocks_of
from zerotrain import session
from zerotrain.config.build import check_spec, locate
from zerotrain.config.read.resolving import check_config
from zerotrain.config.schema import Config
from zerotrain.engine.backends import support


def is_config(block: Block) -> bool:
    if block.language == "yaml":
        return True
    return all(_assigns_plain_value(statement) for statement in ast.parse(block.text).body)


def _assigns_plain_value(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Assign):
        return False
    value = statement.value
    if isinstance(value, ast.Call):
        return ast.unparse(value.func) == "dict"
    return isinstance(value, ast.Constant | ast.List | ast.Dict)


def check_as_config(block: Block) -> None:
    path = Path("shown.yaml" if block.language == "yaml" else "shown.py")
    path.write_text(block.text)
    values = session.read_values(path, {}, {})
    # Most blocks show only a section or two.
    values.setdefault("model", dict(type="my_project:Net"))
    values.setdefault("train", dict(epochs=1))
    scenes = dict(type="my_project:Scenes")
    values["data"] = dict(train=scenes, val=scenes, batch_size=4) | values.get("data", {})
    config = check_config(values)
    _check_specs(config)
    _check_named_classes(config)
    for backend in config.engine.options:
        support.check(dataclasses.replace(config.engine, backend=backend))


def _check_specs(config: Config) -> None:
    data = [config.data.train, config.data.sampler, *config.data.val_sets.values()]
    for spec in [config.model, *data, config.evaluation.metric, *config.hooks, *config.writers]:
        if spec is not None:
            check_spec(spec, spec["type"])


def _check_named_classes(config: Config) -> None:
    of_groups = [group.optimizer for group in config.optimizer.groups if group.optimizer]
    for section in [config.optimizer, *of_groups, config.schedule]:
        if ":" in section.type:
            inspect.signature(locate(section.type, section.type)).bind_partial(**section.arguments)


def run(block: Block, names: dict[str, Any]) -> None:
    if block.file_name:
        # A whole file must bring its own imports.
        names = {"__name__": "__main__"}
    # The blank lines make a traceback show the page's own lines.
    tree = ast.parse("\n" * block.line + block.text)
    code = compile(tree, block.page, "exec")
    exec(code, names)
    # The body of a function may never run, so a name that it lacks is sought here.
    unknown = set(_global_names(code)) - names.keys() - vars(builtins).keys()
    assert not unknown, f"Nothing defines {sorted(unknown)}."
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            _check_lone_method(statement)


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _check_lone_method(function: ast.FunctionDef) -> None:
    """A method that is shown without its class must be one that zerotrain calls, with the same arguments."""
    shown = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    if not shown or shown[0] not in ("self", "cls"):
        return
    real = []
    for protocol in zerotrain.protocols.__all__:
        method = vars(getattr(zerotrain.protocols, protocol)).get(function.name)
        if method is not None:
            real.append(list(inspect.signature(inspect.unwrap(method)).parameters))
    assert shown in real, f"No protocol has the method {function.name}({', '.join(shown)})."


def follow(page: Path) -> dict[str, str | None]:
    """The traceback of each block by its place, or None. That of the page's set-up and checks is under the page."""
    blocks = checked_blocks_of(page)
    for block in blocks:
        if block.file_name:
            Path(block.file_name).write_text(block.text)
    names = {"__name__": "__main__", "torch": torch, "zerotrain": zerotrain}
    errors: dict[str, str | None] = {}
    with _noting_error(errors, str(page)), pages.around(page, names):
        for block in blocks:
            with _noting_error(errors, block.place):
                if is_config(block):
                    check_as_config(block)
                else:
                    run(block, names)
    return errors


@contextlib.contextmanager
def _noting_error(errors: dict[str, str | None], place: str) -> Iterator[None]:
    errors[place] = None
    try:
        yield
    except Exception:
        errors[place] = traceback.format_exc()


def main() -> None:
    sys.path += [str(Path(__file__).parent), str(REPO / "examples")]
    errors = {}
    for number, name in enumerate(sys.argv[1:]):
        page = Path(name).absolute()
        folder = Path(f"{number}_{page.stem}").absolute()
        folder.mkdir()
        # Some configs are said to lie in the repository's root.
        (folder / "configs").symlink_to(REPO / "configs")
        sys.path.insert(0, str(folder))
        with contextlib.chdir(folder):
            errors |= follow(page)
        sys.path.remove(str(folder))
    Path("errors.json").write_text(json.dumps(errors, indent=2))


if __name__ == "__main__":
    main()

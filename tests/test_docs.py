"""The manual against the product."""

import dataclasses
import importlib
import inspect
import re
import typing

import pytest

import zerotrain
from tests.contract.cases import CASES, values_of
from tests.launch import REPO
from tests.manual.blocks import PAGES
from zerotrain.config.hints import keys_of
from zerotrain.config.read.resolving import check_config
from zerotrain.config.schema import Config
from zerotrain.engine.backends import support
from zerotrain.inputs.untrusted import Limit
from zerotrain.perception import limits as perception_limits

SOURCES = [
    *(f"{folder}/**/*.py" for folder in ("zerotrain", "benchmarks", "configs", "examples", "launch", "tests")),
    "configs/**/*.yaml",
    "requirements/*.*",
    "docs/**/*.md",
    "*.md",
    "Makefile",
    "pyproject.toml",
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def table_rows(page):
    lines = (REPO / "docs" / page).read_text().splitlines()
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines if line.startswith("| ")]


def schema_keys(cls, prefix="", outer=()):
    for field in keys_of(cls):
        hint = typing.get_type_hints(cls)[field.name]
        section = next(filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))), None)
        if section and section not in outer:
            brackets = "[]" if typing.get_origin(hint) is list else ""
            yield from schema_keys(section, f"{prefix}{field.name}{brackets}.", (*outer, cls))
        else:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            yield prefix + field.name, "required" if default is dataclasses.MISSING else repr(default)


def test_the_reference_has_every_key_and_its_default():
    documented = {key: default for key, default, _ in table_rows("reference/configuration.md") if key != "Key"}
    assert documented == dict(schema_keys(Config))


def test_the_support_table_is_what_the_contract_suite_runs():
    rows = [row for row in table_rows("reference/engines.md") if len(row) == 5 and row[0] != "Feature"]
    assert len(rows) > 10
    for _, case, *cells in rows:
        for backend, cell in zip(support.BACKENDS, cells, strict=True):
            configs = [check_config(values_of(case, backend=backend, zero=zero)) for zero in support.STAGES]
            runs = [str(config.engine.zero) for config in configs if not support.refusal(config.engine)]
            assert cell == (" ".join(runs) or "none"), (case, backend)


def test_the_limits_are_those_of_the_readers():
    rows = {what.replace("`", "").lower(): limit for what, limit in table_rows("reference/limits.md")}
    sources = (path for path in (REPO / "zerotrain").rglob("*.py") if "Limit(" in path.read_text())
    modules = [importlib.import_module(".".join(path.relative_to(REPO).with_suffix("").parts)) for path in sources]
    limits = {value for module in modules for value in vars(module).values() if isinstance(value, Limit)}
    sizes = {what: limit for what, limit in rows.items() if limit.endswith("iB")}
    assert sizes == {limit.kind.replace("`", "").lower(): str(limit) for limit in limits}
    counts = {f"{value:,.0f}" for name, value in vars(perception_limits).items() if name.startswith("MAX_")}
    assert counts <= set(rows.values())


def test_the_traps_name_real_cases():
    named = {case.strip(" `") for *_, cases in table_rows("internals/traps.md")[1:] for case in cases.split(",")}
    assert len(named) > 15 and named <= set(CASES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in anchors(path)


def test_the_index_lists_every_page_once():
    docs = REPO / "docs"
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (docs / "README.md").read_text(), re.MULTILINE)
    pages = {str(page.relative_to(docs)) for page in docs.rglob("*.md")} - {"README.md"}
    assert sorted(listed) == sorted(pages)


def test_every_page_that_the_source_names_exists():
    named = set()
    for pattern in SOURCES:
        for source in REPO.glob(pattern):
            named.update(re.findall(r"(?<![\w/])(docs/[\w/-]+\.\w+)#?([\w-]*)", source.read_text()))
    assert len(named) > 5
    for page, anchor in sorted(named):
        assert (REPO / page).exists(), page
        if anchor:
            assert anchor in anchors(REPO / page), page


def test_the_api_page_has_every_public_name_with_its_arguments_and_an_example():
    page = (REPO / "docs/reference/api.md").read_text()
    sections = dict(part.replace("\\", "").split("\n", 1) for part in page.split("\n## ")[1:])
    assert sorted(sections) == sorted(zerotrain.__all__) and all("```python" in text for text in sections.values())
    for name, text in sections.items():
        if inspect.isfunction(function := getattr(zerotrain, name)):
            arguments = list(inspect.signature(function).parameters)
            assert re.findall(r"\w+", re.search(rf"`zerotrain.{name}\((.*?)\)`", text)[1]) == arguments
            assert sorted(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| ([^|]*)", text, re.M)))) == sorted(arguments)
    assert set(re.findall(r"`([A-Z]\w+)`", sections["protocols"])) == set(zerotrain.protocols.__all__)


def test_no_command_needs_what_a_reader_does_not_have():
    assert not [page.name for page in PAGES if "../shared" in page.read_text()]

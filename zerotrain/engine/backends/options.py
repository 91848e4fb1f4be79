"""Holds `engine.options` to those that the contract suite covers. Any other could move a weight from its piece."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from zerotrain.config.checking import check_value
from zerotrain.config.schema import EngineConfig
from zerotrain.engine.backends.facts import Facts
from zerotrain.errors import InputError
from zerotrain.utils.phrases import many


def refusal(engine: EngineConfig, facts: Facts) -> str | None:
    """Names all options of the chosen backend that are refused, or is None."""
    problems = [_problem(key, value, engine.zero, facts) for key, value in given(engine).items()]
    lines = [f"  {problem}" for problem in problems if problem]
    if not lines:
        return None
    allowed = [key for key, option in facts.options.items() if engine.zero in option.stages]
    other_way = " A whole ds_config.json goes in --deepspeed_config." if engine.backend == "deepspeed" else ""
    return "\n".join(
        [
            f"engine.options.{engine.backend} may not set {many(len(lines), 'key')} at engine.zero={engine.zero}:",
            *lines,
            f"The options of this stage are: {', '.join(allowed) or 'none'}.{other_way}",
        ]
    )


def given(engine: EngineConfig) -> dict[str, Any]:
    """The chosen backend's options. A key inside a section is joined to it with a dot."""
    return dict(_flattened(engine.options.get(engine.backend or "torch", {}), ""))


def checked(engine: EngineConfig, facts: Facts) -> dict[str, Any]:
    """As `given`, with each value in the type that the engine takes, such as an int for 5e8."""
    return {key: check_value(facts.options[key].hint, value, key) for key, value in given(engine).items()}


def without_refused(engine: EngineConfig, facts: Facts) -> EngineConfig:
    allowed = {key: value for key, value in given(engine).items() if not _problem(key, value, engine.zero, facts)}
    if len(allowed) == len(given(engine)):
        return engine
    return replace(engine, options=engine.options | {engine.backend or "torch": allowed})


def _flattened(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _problem(key: str, value: Any, stage: int, facts: Facts) -> str | None:
    for section, own_key in facts.replaced_options.items():
        if f"{key}.".startswith(f"{section}."):
            return f"{key!r} is zerotrain's to decide, alike on every engine. Use {own_key}."
    if key not in facts.options:
        return f"{key!r} is not known to give the plain loop's result. Leave it out."
    option = facts.options[key]
    if stage not in option.stages:
        return f"{key!r} takes effect only at engine.zero={' or '.join(map(str, option.stages))}."
    if value == "auto":
        return f'{key!r} is "auto", which only transformers\' Trainer fills in. Leave it out, and zerotrain chooses.'
    try:
        check_value(option.hint, value, repr(key))
    except InputError as error:
        return str(error)
    return None

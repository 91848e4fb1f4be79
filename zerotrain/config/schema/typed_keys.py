"""The keys of the optimizer and the schedule that only some of their types use."""

from collections.abc import Iterator, Mapping
from typing import Any

from zerotrain.config.schema.optimizer import OptimizerConfig
from zerotrain.config.schema.schedule import KEYS_BY_TYPE, ScheduleConfig
from zerotrain.errors import InputError

# Section -> its keys that were written for another type than its present one.
Inherited = dict[str, set[str]]

_USED_BY: dict[str, dict[str, tuple[str, ...]]] = {
    "optimizer": {
        **dict.fromkeys(("betas", "eps", "amsgrad", "state_bits"), ("adam", "adamw")),
        **dict.fromkeys(("momentum", "nesterov"), ("sgd",)),
    },
    "schedule": {
        key: tuple(kind for kind, own in KEYS_BY_TYPE.items() if key in own)
        for keys in KEYS_BY_TYPE.values()
        for key in keys
    },
}
# A run's config.json spells out the keys of every type. That of any version has these.
_IN_STORED = {
    "optimizer": {"betas", "eps", "amsgrad", "momentum", "nesterov"},
    "schedule": {"step_size", "milestones", "pct_start", "custom"},
}
_DEFAULTS: dict[str, Any] = {"optimizer": OptimizerConfig(), "schedule": ScheduleConfig()}


class _Switched(dict[str, Any]):
    """A section whose type was changed. The old type's keys stay, since a later override may change it back."""

    inherited: set[str]


def inherit(inherited: Inherited, below: Mapping[str, Any], above: Mapping[str, Any]) -> Inherited:
    """What is left over from another type once `above`, a child config or overrides, is laid on `below`."""
    result = dict(inherited)
    for name in _USED_BY:
        old = below.get(name)
        new = above.get(name)
        if not isinstance(new, Mapping):
            continue
        if not isinstance(old, Mapping) or new.get("_delete_"):
            result.pop(name, None)
            continue
        old_type = old.get("type", _DEFAULTS[name].type)
        is_switched = new.get("type", old_type) != old_type
        if is_switched or (name not in inherited and _is_stored(name, old)):
            result[name] = (_keys_of_type(name, old) | inherited.get(name, set())) - new.keys()
        elif name in inherited:
            result[name] = inherited[name] - new.keys()
    return result


def _keys_of_type(name: str, section: Mapping[str, Any]) -> set[str]:
    """The keys of the section `name` that not every type uses. For a class, those are its arguments."""
    if ":" not in str(section.get("type")):
        return section.keys() & _USED_BY[name].keys()
    for_any_type = vars(_DEFAULTS[name]).keys() - _USED_BY[name].keys()
    return section.keys() - for_any_type


def remember(values: Mapping[str, Any], inherited: Inherited) -> dict[str, Any]:
    """A copy of `values` from which `recall` gives `inherited` back."""
    result = dict(values)
    for name, keys in inherited.items():
        if isinstance(result.get(name), Mapping):
            section = _Switched(result[name])
            section.inherited = keys
            result[name] = section
    return result


def recall(values: Mapping[str, Any]) -> Inherited:
    return {name: values[name].inherited for name in _USED_BY if isinstance(values.get(name), _Switched)}


def without_refused(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` less the inherited keys that a section's new type would refuse, or take for arguments of its class."""
    result = dict(values)
    for name, inherited in recall(values).items():
        section = values[name]
        known = set(vars(_DEFAULTS[name]))
        # These were the arguments of a class.
        unknown = inherited - known
        if ":" in str(section.get("type")):
            # A run's config.json spells out what was never set.
            unset = {key for key, value in section.items() if value is None}
            refused = inherited | (unset & known)
        elif section.get("type") == "sgd":
            refused = inherited & {"amsgrad", "state_bits"}
        else:
            refused = inherited & {"momentum", "nesterov"}
        result[name] = {key: value for key, value in section.items() if key not in refused | unknown}
    return result


def refuse_unused(values: Mapping[str, Any]) -> None:
    """Refuse the keys in checked values that would have no effect, unless they are left over from another type."""
    problems = list[str]()
    for name in _USED_BY:
        problems += _unused(name, values.get(name), name, recall(values).get(name))
    optimizer = values.get("optimizer")
    if isinstance(optimizer, Mapping):
        for i, group in enumerate(optimizer.get("groups", ())):
            problems += _unused("optimizer", group.get("optimizer"), f"optimizer.groups[{i}].optimizer", None)
    if problems:
        raise InputError("\n".join(problems))


def _unused(name: str, section: Any, place: str, inherited: set[str] | None) -> Iterator[str]:
    if not isinstance(section, Mapping) or (inherited is None and _is_stored(name, section)):
        return
    default = _DEFAULTS[name]
    kind = section.get("type", default.type)
    if ":" in kind:
        return
    for key, kinds in _USED_BY[name].items():
        # A value such as None or [] is how a child config switches a key off.
        is_off = key not in section or not (section[key] or getattr(default, key))
        if is_off or kind in kinds or key in (inherited or ()):
            continue
        choice = " or ".join(f'"{kind}"' for kind in kinds)
        if name == "schedule" and "type" not in section:
            yield f"schedule.{key} needs schedule.type={choice}. With no type, the rate is constant."
        else:
            yield f'{place}.{key} has no effect with {place}.type="{kind}". Leave it out, or use {choice}.'


def _is_stored(name: str, section: Mapping[str, Any]) -> bool:
    return section.keys() >= {"type", *_IN_STORED[name]}

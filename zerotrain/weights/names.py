"""Gives a file's tensors the model's names: by a prefix that it finds, and by the user's renames and exclusions."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from zerotrain.errors import InputError
from zerotrain.torch_internals import WRAPPER_NAMES
from zerotrain.utils.phrases import some
from zerotrain.weights.choice import Choice, prefixes

Shapes = Mapping[str, tuple[int, ...]]
# For each pair of a prefix to drop and one to add, how well the names then fit.
_Votes = Counter[tuple[str, str]]
# What torch.compile, activation checkpointing, FSDP and Lightning put into the names below a module.
_WRAPPERS = re.compile(rf"\b({'|'.join(WRAPPER_NAMES)}|_forward_module)\.")


@dataclass
class Naming:
    """`saved` maps each new name to the file's own. `beside` are the names that lie outside the dropped prefix."""

    saved: dict[str, str] = field(default_factory=dict)
    dropped: str = ""
    added: str = ""
    excluded: list[str] = field(default_factory=list)
    beside: list[str] = field(default_factory=list)

    def remark(self) -> str:
        text = ""
        if self.dropped:
            text += f' Dropped the prefix "{self.dropped}".'
        if self.added:
            text += f' Added the prefix "{self.added}".'
        return text


def find_names(saved: Shapes, own: Shapes, parameters: Collection[str], choice: Choice, origin: object) -> Naming:
    """`own` has every name of the model's state dict, and `parameters` those of them that are no buffers."""
    plain = {_WRAPPERS.sub("", key): key for key in saved}
    free = {name: saved[key] for name, key in plain.items() if choice.renamed(name)[1] is None}
    settled = {choice.renamed(name)[0] for name in plain.keys() - free.keys()}
    wanted = {name: own[name] for name in parameters if name not in settled}
    votes = _votes_to_drop(free, wanted, choice)
    # A name has two votes, one of them for its shape. So here under half have found a place.
    if _most(votes) < min(len(free), len(wanted)):
        votes = max(votes, _votes_to_add(free, wanted), key=_most)
    dropped, added = _winner(votes, origin)
    naming = Naming(dropped=dropped, added=added)
    renames_fill_the_model = bool(settled) and not wanted
    used = set[str | None]()
    renamed = set[str]()
    for name, key in plain.items():
        new, old = choice.renamed(name)
        # DDP may have wrapped only a part of the model.
        is_outside = dropped != "module." and not name.startswith(dropped)
        if old is None and (is_outside or (renames_fill_the_model and name not in own)):
            naming.beside.append(key)
            continue
        if old is None:
            new, old = choice.renamed(name.removeprefix(dropped))
        is_renamed = old is not None
        if not is_renamed:
            new = added + new
        if new not in own and _without_ddp(new) in own:
            new = _without_ddp(new)
        if is_renamed and new in renamed:
            raise InputError(f"--rename gives both {naming.saved[new]} and {key} of {origin} the name {new}.")
        if new not in naming.saved:
            naming.saved[new] = key
        elif is_renamed:
            # What was renamed takes the place of what had that name.
            naming.beside.append(naming.saved[new])
            naming.saved[new] = key
        else:
            naming.beside.append(key)
        if is_renamed:
            used.add(old)
            renamed.add(new)
    unused = [old for old in choice.rename if old not in used]
    if unused:
        raise InputError(f'--rename: no name in {origin} begins with "{unused[0]}". It has {some(plain)}.')
    _exclude(naming, own, choice.exclude, origin)
    return naming


def _without_ddp(name: str) -> str:
    return re.sub(r"(?<![^.])module\.", "", name)


def _votes_to_drop(saved: Shapes, wanted: Shapes, choice: Choice) -> _Votes:
    votes = _Votes()
    for name, shape in saved.items():
        for prefix in prefixes(name):
            rest = choice.renamed(name[len(prefix) :])[0]
            if rest not in wanted and not rest.startswith("module."):
                rest = _without_ddp(rest)
            if rest in wanted:
                votes[prefix, ""] += 2 if wanted[rest] == shape else 1
    return votes


def _votes_to_add(saved: Shapes, wanted: Shapes) -> _Votes:
    """For a file that holds one of the model's modules. Most of what lies under a prefix must fit, shapes and all."""
    above = defaultdict(list)
    for name, shape in wanted.items():
        # A bare "weight" would fit anywhere.
        for prefix in prefixes(name)[1:-1]:
            above[name[len(prefix) :], shape].append(prefix)
    # Buffers lie among the parameters, and have no vote.
    kinds = {name.rpartition(".")[2] for name in wanted}
    under = Counter(prefix for name in saved if name.rpartition(".")[2] in kinds for prefix in prefixes(name))
    droppable = {prefix for prefix, count in under.items() if prefix.count(".") < 2 or count == under[""]}
    votes = Counter(_additions(saved, above, droppable))
    return Counter({pair: 2 * count for pair, count in votes.items() if 2 * count > under[pair[0]]})


def _additions(
    saved: Shapes, above: Mapping[tuple[str, tuple[int, ...]], list[str]], droppable: set[str]
) -> Iterator[tuple[str, str]]:
    for name, shape in saved.items():
        for dropped in droppable.intersection(prefixes(name)):
            for added in above.get((name[len(dropped) :], shape), ()):
                yield dropped, added


def _most(votes: _Votes) -> int:
    return max(votes.values(), default=0)


def _winner(votes: _Votes, origin: object) -> tuple[str, str]:
    most = _most(votes)
    best = sorted((pair for pair, count in votes.items() if count == most), key=lambda pair: (len(pair[0]), pair))
    if not best or best[0] == ("", ""):
        return "", ""
    dropped, added = best[0]
    rivals = [best[0]]
    for other_dropped, other_added in best:
        # Dropping "a.b." and adding "c.b." is the same as dropping "a." and adding "c.".
        is_same = other_dropped.startswith(dropped) and other_added == added + other_dropped[len(dropped) :]
        if not is_same:
            rivals.append((other_dropped, other_added))
    if len(rivals) > 1:
        flags = [f"--rename {old.rstrip('.')}={new.rstrip('.')}" for old, new in rivals]
        raise InputError(f"{origin} fits the model in {len(rivals)} ways. Choose one: {some(flags, 6)}")
    return dropped, added


def _exclude(naming: Naming, own: Shapes, patterns: Sequence[str], origin: object) -> None:
    spellings = {name: (name, naming.saved.get(name, name)) for name in {**naming.saved, **own}}
    for pattern in patterns:
        matches = [name for name, both in spellings.items() if any(_matches(one, pattern) for one in both)]
        if not matches:
            raise InputError(f'--exclude "{pattern}" matches nothing in the model or in {origin}: {some(spellings)}.')
        naming.excluded += [name for name in matches if name not in naming.excluded]
    naming.saved = {name: key for name, key in naming.saved.items() if name not in naming.excluded}


def _matches(name: str, pattern: str) -> bool:
    """A pattern may name the tensor, or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('.')}.*")

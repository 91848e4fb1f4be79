"""Gives a file's tensors the model's names: by a prefix that it finds, and by the user's renames and exclusions."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from zerotrain.errors import InputError
from zerotrain.utils.phrases import some
from zerotrain.weights.choice import Choice, prefixes

Shapes = Mapping[str, tuple[int, ...]]
# What torch.compile, activation checkpointing, FSDP and Lightning put into the names below a module.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\.")


@dataclass
class Naming:
    """`saved` maps each new name to the file's own. `beside` are the names that lie outside the dropped prefix."""

    saved: dict[str, str] = field(default_factory=dict)
    dropped: str = ""
    added: str = ""
    excluded: list[str] = field(default_factory=list)
    beside: list[str] = field(default_factory=list)

    def remark(self) -> str:
        changes = [f'{verb} the prefix "{p}"' for verb, p in [("Dropped", self.dropped), ("Added", self.added)] if p]
        return "".join(f" {change}." for change in changes)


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
    naming = Naming({}, *_winner(votes, origin))
    used = set[str | None]()
    renamed = set[str]()
    for name, key in plain.items():
        new, old = choice.renamed(name)
        # DDP may have wrapped only a part of the model.
        is_outside = naming.dropped != "module." and not name.startswith(naming.dropped)
        if old is None and (is_outside or (settled and not wanted and name not in own)):
            naming.beside.append(key)
            continue
        if old is None:
            new, old = choice.renamed(name.removeprefix(naming.dropped))
            new = new if old is not None else naming.added + new
        new = new if new in own or _without_ddp(new) not in own else _without_ddp(new)
        if old is not None and new in renamed:
            raise InputError(f"--rename gives both {naming.saved[new]} and {key} of {origin} the name {new}.")
        # What was renamed takes the place of what had that name.
        if new in naming.saved:
            naming.beside.append(naming.saved[new] if old is not None else key)
        if old is not None or new not in naming.saved:
            naming.saved[new] = key
        used.add(old)
        renamed |= {new} if old is not None else set()
    for old in choice.rename.keys() - used:
        raise InputError(f'--rename: no name in {origin} begins with "{old}". It has {some(plain)}.')
    _exclude(naming, own, choice.exclude, origin)
    return naming


def _without_ddp(name: str) -> str:
    return re.sub(r"(?<![^.])module\.", "", name)


def _votes_to_drop(saved: Shapes, wanted: Shapes, choice: Choice) -> Counter[tuple[str, str]]:
    votes = Counter[tuple[str, str]]()
    for name, shape in saved.items():
        for prefix in prefixes(name):
            rest = choice.renamed(name[len(prefix) :])[0]
            inner = rest if rest in wanted or rest.startswith("module.") else _without_ddp(rest)
            if inner in wanted:
                votes[prefix, ""] += 1 + (wanted[inner] == shape)
    return votes


def _votes_to_add(saved: Shapes, wanted: Shapes) -> Counter[tuple[str, str]]:
    """For a file that holds one of the model's modules. Most of what lies under a prefix must fit, shapes and all."""
    above = defaultdict(list)
    for name, shape in wanted.items():
        # A bare "weight" would fit anywhere.
        for prefix in prefixes(name)[1:-1]:
            above[name[len(prefix) :], shape].append(prefix)
    # Buffers lie among the parameters, and have no vote.
    kinds = {name.rpartition(".")[2] for name in wanted}
    under = Counter(prefix for name in saved if name.rpartition(".")[2] in kinds for prefix in prefixes(name))
    votes = Counter(
        _additions(saved, above, {p for p, count in under.items() if p.count(".") < 2 or count == under[""]})
    )
    return Counter({pair: 2 * count for pair, count in votes.items() if 2 * count > under[pair[0]]})


def _additions(
    saved: Shapes, above: Mapping[tuple[str, tuple[int, ...]], list[str]], droppable: set[str]
) -> Iterator[tuple[str, str]]:
    for name, shape in saved.items():
        for dropped in droppable.intersection(prefixes(name)):
            yield from ((dropped, added) for added in above.get((name[len(dropped) :], shape), ()))


def _most(votes: Counter[tuple[str, str]]) -> int:
    return max(votes.values(), default=0)


def _winner(votes: Counter[tuple[str, str]], origin: object) -> tuple[str, str]:
    most = _most(votes)
    best = sorted((pair for pair, count in votes.items() if count == most), key=lambda pair: (len(pair[0]), pair))
    if not best or best[0] == ("", ""):
        return "", ""
    dropped, added = best[0]
    # Dropping "a.b." and adding "c.b." is the same as dropping "a." and adding "c.".
    rivals = [best[0], *(p for p in best if not (p[0].startswith(dropped) and p[1] == added + p[0][len(dropped) :]))]
    if len(rivals) > 1:
        flags = [f"--rename {old.rstrip('.')}={new.rstrip('.')}" for old, new in rivals]
        raise InputError(f"{origin} fits the model in {len(rivals)} ways. Choose one: {some(flags, 6)}")
    return dropped, added


def _exclude(naming: Naming, own: Shapes, patterns: Sequence[str], origin: object) -> None:
    spellings = {name: (name, naming.saved.get(name, name)) for name in {**naming.saved, **own}}
    for pattern in patterns:
        matches = [
            name
            for name, both in spellings.items()
            if any(fnmatchcase(one, pattern) or fnmatchcase(one, f"{pattern.rstrip('.')}.*") for one in both)
        ]
        if not matches:
            raise InputError(f'--exclude "{pattern}" matches nothing in the model or in {origin}: {some(spellings)}.')
        naming.excluded += [name for name in matches if name not in naming.excluded]
    naming.saved = {name: key for name, key in naming.saved.items() if name not in naming.excluded}

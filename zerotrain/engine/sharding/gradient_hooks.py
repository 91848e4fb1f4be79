"""Runs the user's hooks on parameters as a plain loop would: once a step, on the gradient of the whole batch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from zerotrain.torch_internals import DisableTorchFunctionSubclass, gradient_hooks, post_accumulate_hooks

Hooks = dict[int, Callable[..., Any]]


class GradientHooks:
    def __init__(self, originals: Mapping[str, nn.Parameter]) -> None:
        self._originals = originals
        self._engines = set[int]()
        # The parameters that had a hook of the user's in the last backward pass.
        self.names: set[str] = set()

    @contextlib.contextmanager
    def not_the_users(self) -> Iterator[None]:
        """For the hooks that are registered inside."""
        before = {key for _, table in self._tables() for key in table}
        yield
        self._engines |= {key for _, table in self._tables() for key in table} - before

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        found = [(name, table, dict(table)) for name, table in self._tables() if not self._engines.issuperset(table)]
        self.names = {name for name, _, _ in found}
        for _, table, hooks in found:
            for key in hooks.keys() - self._engines:
                del table[key]
        try:
            yield
        finally:
            for _, table, hooks in found:
                table.update(hooks)

    def apply(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        original = self._originals[name]
        for hook in self._users(gradient_hooks(original)):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        if later := self._users(post_accumulate_hooks(original)):
            engines = original.grad
            original.grad = gradient.to(original.dtype)
            for hook in later:
                hook(original)
            gradient = torch.zeros_like(gradient) if original.grad is None else original.grad
            original.grad = engines
        return gradient

    def _users(self, table: Hooks | None) -> list[Callable[..., Any]]:
        return [hook for key, hook in (table or {}).items() if key not in self._engines]

    def _tables(self) -> list[tuple[str, Hooks]]:
        with DisableTorchFunctionSubclass():
            return [
                (name, table)
                for name, original in self._originals.items()
                for table in (gradient_hooks(original), post_accumulate_hooks(original))
                if table
            ]

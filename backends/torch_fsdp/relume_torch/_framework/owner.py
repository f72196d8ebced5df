"""What the packing and the unpacking of an object's parts both have to know of that object."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch

from relume.plugin import Branch, Keys, Scope
from relume_torch._formats.forms import Form
from relume_torch._framework.classes import package_of
from relume_torch._framework.live_optimizer import Trained

DescribeInner = Callable[[Any, frozenset[int]], Branch | None]
"""Describes an optimizer or a scheduler inside the owner, given the IDs of what is around it."""


@dataclasses.dataclass
class Owner:
    """An optimizer, a scheduler or a scaler, for the length of one save or restore."""

    layers: Sequence[object]
    """The object, and any wrappers that pass it through."""
    scope: Scope
    describe_inner: DescribeInner = lambda value, around: None
    around: frozenset[int] = frozenset()
    """The IDs of objects that are saved elsewhere. A part that is one of them is a reference."""
    trained: Sequence[Trained] = ()
    inner: Sequence[Trained] = ()
    """What the optimizers inside it train, if it has no groups of its own."""

    @cached_property
    def by_identity(self) -> dict[int, Trained]:
        """By the `id` of each parameter, in order. Under FSDP1 its first member stands for it."""
        found: dict[int, Trained] = {}
        for entry in self.trained or self.inner:
            found.setdefault(id(entry.member.parameter), entry)
        return found

    @cached_property
    def by_keys(self) -> dict[Keys, Trained]:
        return {entry.keys: entry for entry in self.by_identity.values()}

    @cached_property
    def _rows(self) -> list[list[Trained]]:
        """All the parameters, and those of each group."""
        groups: dict[int, list[Trained]] = {}
        for entry in self.by_identity.values():
            groups.setdefault(entry.group, []).append(entry)
        return [list(self.by_identity.values()), *groups.values()]

    @cached_property
    def _packages(self) -> set[str]:
        kinds = [kind for layer in self.layers for kind in type(layer).__mro__]
        return set(map(package_of, kinds)) - {"abc", "builtins", "torch", "typing"}

    def is_helper_class(self, kind: type) -> bool:
        """Say whether a class was written along with the owner, and is all in its attributes."""
        if kind is SimpleNamespace:
            return True
        is_plain_python = getattr(kind, "__new__", None) is object.__new__
        return package_of(kind) in self._packages and is_plain_python

    def keyed_form(self, mapping: dict[Any, Any]) -> Form | None:
        """Say how a dict names parameters, if it does."""
        for key in mapping:
            if isinstance(key, torch.Tensor) and id(key) in self.by_identity:
                return Form.BY_PARAMETER
            if type(key) is int and key in self.by_identity:
                return Form.BY_IDENTITY
        return None

    def entry_for(self, key: object) -> Trained | None:
        """Give the parameter that a key of such a dict names."""
        return self.by_identity.get(key if type(key) is int else id(key))

    def row_like(self, items: object) -> list[Trained] | None:
        """Give the parameters that a list runs beside: it has a tensor of each one's shape."""
        if type(items) is not list or all(item is None for item in items):
            return None
        rows = [row for row in self._rows if len(row) == len(items) and all(map(_fits, items, row))]
        # Groups of equal shapes cannot be told apart.
        is_clear = rows and all(row == rows[0] for row in rows)
        return rows[0] if is_clear else None


def _fits(item: object, entry: Trained) -> bool:
    is_like = isinstance(item, torch.Tensor) and item.shape == entry.member.parameter.shape
    return is_like or item is None

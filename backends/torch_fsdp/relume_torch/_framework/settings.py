"""A model's flags and numbers that others assign, and the attributes that are set on tensors.

A schedule may have assigned one, or the constructor, from an option that the user has changed on
purpose since. Nothing tells the two apart, so a restore sets none, and names those that differ.
"""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from relume import Leaf
from relume.plugin import Array, Branch, Scope
from relume_torch._framework.assignments import (
    assigned_anywhere,
    carried_over,
    read_by_forward,
    working_attributes,
)
from relume_torch._framework.attributes import PLACE_IN_THE_JOB, attributes_of
from relume_torch._framework.classes import is_installed, package_of
from relume_torch._framework.digests import are_numbers, as_tensor, digest_of, items_of
from relume_torch._framework.tensors import ORDINARY, is_dtensor, local_part
from relume_torch._private.fsdp1 import is_flattened
from relume_torch._private.modules import REGISTRIES, customises_saving, tensors_with_attributes

_NOTE = "attributes"
_ADDED = "+"
"""Marks the name of an attribute that its class never assigns, so that a new object lacks it."""
_UNSET = "not set"
_NAMES_SHOWN = 5
_MAX_ITEMS = 64
_MAX_DEPTH = 4
_CONTAINERS = (dict, list, tuple, deque, set)
_NUMBERS: frozenset[type] = frozenset({bool, int, float})
_HOW_IT_RUNS = re.compile(
    r"cache|checkpoint|device|dtype|backend|^ds_|^inplace$|^persistent$|^_?rank$|(^|_)(id|time)$"
)
"""These say where and how fast a model runs, and not what it computes."""
_OF_A_SHAPE = re.compile(r"features|channels|embeddings|groups|transposed|size|shape|_dim$")

Texts = dict[str, str]
Helper = tuple[str, object, nn.Module]
"""A prefix, a plain object, and the module that holds it."""


class _Compared(NamedTuple):
    """One attribute that is noted, if its value is of one of these types."""

    name: str
    label: str
    types: tuple[type, ...]
    is_carried: bool
    """A call changes it. If it holds numbers, it is then among the module's digests."""


class ModelSettings:
    """Reads them from one model's modules, the plain objects in those, and their tensors."""

    def __init__(self, prefixes: Mapping[nn.Module, str], helpers: Sequence[Helper]) -> None:
        self._prefixes, self._helpers = prefixes, helpers

    def notes(self) -> dict[str, Any]:
        """Most layers are alike, so each set of values is given once, with all that have it."""
        groups: dict[tuple[tuple[str, str], ...], list[str]] = {}
        for prefix, texts in self._texts():
            if texts:
                groups.setdefault(tuple(texts.items()), []).append(prefix)
        noted = [[dict(texts), prefixes] for texts, prefixes in groups.items()]
        return {_NOTE: noted, "ranks": _ranks()} if noted else {}

    def compare(self, scope: Scope, live: Mapping[str, object]) -> None:
        """`live` is the model's content. What the checkpoint notes is the first rank's."""
        notes = getattr(scope.saved, "notes", None) or {}
        if not isinstance(notes.get(_NOTE), list) or rank():
            return
        # One with a `state_dict` of its own is told of by the entries that it gives.
        modules = [pair for pair in self._prefixes.items() if not customises_saving(pair[0])]
        holders: dict[str, object] = {prefix: module for module, prefix in modules}
        holders |= {prefix: helper for prefix, helper, _ in self._helpers}
        holders |= {f"{name}.": each for name, each in tensors_with_attributes(self._prefixes)}
        changes = [
            change
            for texts, prefixes in notes[_NOTE]
            for prefix in prefixes
            if (holder := holders.get(prefix, _tensor_in(live, prefix))) is not None
            for change in _changes(prefix, holder, texts, notes.get("ranks"))
        ]
        # Whoever restores into another architecture does not expect the same settings.
        if changes and has_saved_shapes(live, scope.saved):
            _warn(scope, changes, "have get_extra_state and set_extra_state carry them")

    def _texts(self) -> Iterator[tuple[str, Texts]]:
        for module, prefix in self._prefixes.items():
            attributes = module.__dict__
            kind: type = type(module)
            if compared := _compared(kind, tuple(attributes), None):
                yield prefix, _texts_of(attributes, compared)
        for prefix, helper, module in self._helpers:
            attributes = attributes_of(helper)
            kinds: tuple[type, type] = type(helper), type(module)
            yield prefix, _texts_of(attributes, _compared(kinds[0], tuple(attributes), kinds[1]))
        for name, tensor in tensors_with_attributes(self._prefixes):
            yield f"{name}.", _texts_on(tensor)


def with_attributes_compared(array: Array, tensor: torch.Tensor) -> Array | Branch:
    """Describe a tensor that is in no model. Only one with attributes of its own can be asked."""
    if not (texts := _texts_on(tensor)):
        return array
    scope: Scope

    def content(own: Scope) -> Array:
        nonlocal scope
        scope = own
        if not scope.restoring:
            array.notes = {**(array.notes or {}), _NOTE: texts, "ranks": _ranks()}
        return array

    def confirm() -> None:
        notes = getattr(scope.saved, "notes", None) or {}
        saved = notes.get(_NOTE) if not rank() else None
        if saved and (changes := [*_changes("", tensor, saved, notes.get("ranks"))]):
            _warn(scope, changes, "put them in the state too")

    return Branch(content, lambda restored: tensor, confirm=confirm)


def has_saved_shapes(live: Mapping[str, object], saved: Mapping[str, object]) -> bool:
    return all(_fits(part, saved.get(name)) for name, part in live.items())


def names_a_size(name: str) -> bool:
    return bool(_OF_A_SHAPE.search(name.rpartition(".")[2]))


def rank() -> int:
    return torch.distributed.get_rank() if _is_distributed() else 0


def _ranks() -> int:
    return torch.distributed.get_world_size() if _is_distributed() else 1


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@lru_cache(4096)
def _compared(kind: type, names: tuple[str, ...], user: type | None) -> list[_Compared]:
    """Choose among an object's attributes. Of a helper, a call of its `user` has to read them."""
    read = read_by_forward(kind) | (read_by_forward(user) if user else frozenset())
    compared = []
    for name in names:
        is_own, is_public = name in assigned_anywhere(kind), not name.startswith("_")
        if name in REGISTRIES or name in working_attributes(kind) or _is_of_the_job(name):
            continue
        if name not in read and (user or not is_public):
            continue
        if is_own and package_of(kind) == "torch" and names_a_size(name):
            continue
        types: tuple[type, ...] = (int, float, np.number)
        if is_public:
            types += (type(None), *((str, Enum) if name in read else ()))
        if (name in read and is_public) or not is_installed(kind):
            types += _CONTAINERS
        label = name if is_own else _ADDED + name
        compared.append(_Compared(name, label, types, name in carried_over(kind)))
    return compared


def _is_of_the_job(name: str) -> bool:
    return bool(_HOW_IT_RUNS.search(name) or PLACE_IN_THE_JOB.search(name))


def _texts_of(attributes: Mapping[str, object], compared: Sequence[_Compared]) -> Texts:
    return {
        label: text
        for name, label, types, is_carried in compared
        if isinstance(value := attributes[name], types) and not (is_carried and are_numbers(value))
        if (text := _text(value))
    }


def _texts_on(tensor: torch.Tensor) -> Texts:
    """The attributes of any other subclass belong to its class, and are dealt with as a part."""
    if type(tensor) not in ORDINARY and not is_dtensor(tensor):
        return {}
    # One that notes its own shape is managed by a library that shards it, as under ZeRO-3.
    if torch.Size in map(type, vars(tensor).values()):
        return {}
    return {
        _ADDED + name: text
        for name, value in vars(tensor).items()
        if not _is_mark(tensor, name, value) and (text := _checksum(value) or _text(value))
    }


def _is_mark(tensor: torch.Tensor, name: str, value: object) -> bool:
    """Libraries put private flags and numbers on tensors, and FSDP1 its shards too."""
    if name.startswith("_"):
        return not isinstance(value, float | torch.Tensor) or is_flattened(tensor)
    return value is None or _is_of_the_job(name)


def _checksum(value: object) -> str | None:
    found = [local_part(each) for each in map(as_tensor, items_of(value)) if each is not None]
    tensors = [each for each in found if type(each) is torch.Tensor and each.grad_fn is None]
    digest = digest_of(tensors) if tensors else None
    return f"a tensor with the checksum {digest.values[:8]}" if digest else None


def _text(value: object, depth: int = 0) -> str | None:
    """Text counts only if it is a name, since paths and labels differ from job to job."""
    if type(value) in _NUMBERS or value is None or (type(value) is str and value.isidentifier()):
        return ascii(value)
    if isinstance(value, np.number):
        return repr(value.item())
    if isinstance(value, Enum):
        return ascii(value.name)
    if not isinstance(value, _CONTAINERS) or len(value) > _MAX_ITEMS or depth == _MAX_DEPTH:
        return None
    items = value.items() if isinstance(value, dict) else value
    texts = [_text(item, depth + 1) or "" for item in items]
    if not all(texts):
        return None
    return f"[{', '.join(sorted(texts) if isinstance(value, set | dict) else texts)}]"


def _changes(prefix: str, holder: object, saved: Texts, ranks: object) -> Iterator[str]:
    for label, before in saved.items():
        name = label.removeprefix(_ADDED)
        value = inspect.getattr_static(holder, name, _UNSET)
        if value is _UNSET:
            # One that the class assigned then is gone from a later version of it.
            now = _UNSET if label != name and before not in ("False", "None") else None
        else:
            now = _checksum(value) if isinstance(holder, torch.Tensor) else None
            now = now or _text(value)
        # Heads and experts are divided among the ranks.
        is_share = ranks != _ranks() and before.isdigit() and str(now).isdigit()
        if now and not is_share and now.removesuffix(".0") != before.removesuffix(".0"):
            was = before if before.isprintable() else ascii(before)
            yield f"{ascii(prefix + name)[1:-1]} was {was}, and is {now}"


def _tensor_in(live: Mapping[str, object], prefix: str) -> object:
    array = live.get(prefix.removesuffix("."))
    return array.value if isinstance(array, Array) else None


def _fits(part: object, saved: object) -> bool:
    return not isinstance(part, Array) or (isinstance(saved, Leaf) and saved.shape == part.shape)


def _warn(scope: Scope, changes: list[str], remedy: str) -> None:
    more = f" and {len(changes) - _NAMES_SHOWN} more" if len(changes) > _NAMES_SHOWN else ""
    scope.warn(
        f"these attributes are not restored, and differ: {'; '.join(changes[:_NAMES_SHOWN])}{more}"
        f". Set them before the restore, or {remedy}"
    )

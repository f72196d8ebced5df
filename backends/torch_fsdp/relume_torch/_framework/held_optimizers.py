"""Optimizers that are saved by the `state_dict` of an object that holds them, such as a trainer.

That object loads them as torch does: by position, and into any class. So a save notes each one's
class and the order of its parameters, and a restore names those that differ.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import xxhash
from torch import nn

from relume.plugin import Branch, Fields, Scope
from relume_torch._framework.attributes import held_by
from relume_torch._framework.classes import class_name
from relume_torch._framework.holders import optimizers_in, unwrap_optimizer
from relume_torch._framework.live_optimizer import has_torch_layout
from relume_torch._framework.own_state import has_own_state

_NOTE = "optimizers"
_DEPTH = 3


def holds_optimizers(value: object) -> bool:
    return has_own_state(value) and bool(optimizers_in(value))


def minding_optimizers(branch: Branch, holder: object) -> Branch:
    def content(scope: Scope) -> object:
        own = _outlines(holder)
        if scope.restoring:
            _compare(_noted_in(scope.saved), own, scope)
            return branch.content(scope)
        return _with_note(branch.content(scope), own)

    return replace(branch, content=content)


def _outlines(holder: object) -> list[tuple[str, str, str]]:
    """Give each optimizer's class, and digests of its parameters' names as ordered and sorted."""
    models = [part for part in held_by(holder) if isinstance(part, nn.Module)]
    names = {id(each): name for name, each in nn.ModuleList(models).named_parameters()}
    outlines = []
    for outer in optimizers_in(holder):
        optimizer = unwrap_optimizer(outer)[-1]
        groups = getattr(optimizer, "param_groups", ())
        order = [names.get(id(each), "") for group in groups for each in group["params"]]
        outlines.append((class_name(optimizer), _digest(order), _digest(sorted(order))))
    return outlines


def _digest(names: list[str]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(names).encode())


def _with_note(state: Any, outlines: object, depth: int = _DEPTH) -> Any:
    """Put the note on each optimizer's `state_dict`, in copies of the containers around it."""
    if type(state) is dict and has_torch_layout(state):
        noted = Fields(state)
        is_by_position = all(type(key) is int for key in state["state"])
        noted.notes = {_NOTE: outlines, "by_position": is_by_position}
        return noted
    result = state
    for key, part in _entries(state) if depth else ():
        if (noted := _with_note(part, outlines, depth - 1)) is not part:
            result = copy(state) if result is state else result
            result[key] = noted
    return result


def _noted_in(saved: Any, depth: int = _DEPTH) -> dict[str, Any]:
    if _NOTE in (notes := getattr(saved, "notes", None) or {}):
        return dict(notes)
    parts = (_noted_in(part, depth - 1) for _, part in (_entries(saved) if depth else ()))
    return next(filter(None, parts), {})


def _entries(container: object) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, dict):
        yield from container.items()
    elif isinstance(container, list):
        yield from enumerate(container)


def _compare(notes: dict[str, Any], own: list[tuple[str, str, str]], scope: Scope) -> None:
    saved = notes.get(_NOTE, [])
    for before, now in zip(saved, own, strict=True) if len(saved) == len(own) else ():
        (saved_class, saved_order, saved_set), (own_class, own_order, own_set) = before, now
        if saved_class != own_class:
            scope.warn(f"it held a {saved_class!a}, and gives that state to a {own_class}")
        elif notes["by_position"] and saved_set == own_set and saved_order != own_order:
            scope.warn(
                f"its {own_class} has the parameters in another order, and takes their slots by "
                "position; give them in the saved order"
            )

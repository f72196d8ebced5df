"""torch's small immutable values, and targets shaped after what was saved."""

from collections.abc import Callable
from typing import Any

import torch

from relume import ContractError, Leaf
from relume.plugin import Array, Branch, Fields, Scope
from relume_torch._framework.dtypes import BY_NAME, name_of
from relume_torch._framework.sparse import is_saved_sparse, new_sparse


def describe_size(size: torch.Size) -> Branch:
    return Branch(lambda scope: tuple(size), torch.Size)


def describe_dtype(dtype: torch.dtype) -> Branch:
    return _named(name_of(dtype), lambda name: BY_NAME[name.removeprefix("torch.")])


def describe_device(device: torch.device) -> Branch:
    return _named(str(device), torch.device)


def _named(name: str, parse: Callable[[Any], object]) -> Branch:
    def content(scope: Scope) -> object:
        saved = scope.saved.get("name") if isinstance(scope.saved, dict) else scope.saved
        try:
            parse(name if saved is None else saved)
        except (AttributeError, KeyError, RuntimeError, TypeError):
            raise ContractError(f"the target is {name}, and {saved!a} is nothing like it") from None
        return name if isinstance(scope.saved, str) else Fields(name=name)

    return Branch(content, lambda got: parse(got if isinstance(got, str) else got["name"]))


def blank(saved: Any, array_for: Callable[[Leaf], Array], device: torch.device) -> object:
    """Give a target that takes all of a saved tree, with its arrays where `array_for` puts them."""
    if type(saved) is Leaf:
        return array_for(saved)
    if is_saved_sparse(saved):
        return new_sparse(device)
    if type(saved) is Fields:
        examples = {"torch:dtype": torch.float32, "torch:device": device}
        if saved.kind:
            return examples.get(saved.kind)
        return {key: blank(part, array_for, device) for key, part in saved.items()}
    if isinstance(saved, dict):
        made = saved.copy()
        for key, part in saved.items():
            made[key] = blank(part, array_for, device)
        return made
    if type(saved) in (list, tuple):
        return type(saved)(blank(part, array_for, device) for part in saved)
    return None


def given(value: object) -> Callable[[Scope], object]:
    """Give the content function of a branch that holds just this."""
    return lambda scope: value


def class_name(value: object) -> str:
    """Name an optimizer's class in a way that survives a move to another module."""
    kind = type(value)
    return f"torch.optim.{kind.__name__}" if kind.__module__.startswith("torch.") else kind.__name__

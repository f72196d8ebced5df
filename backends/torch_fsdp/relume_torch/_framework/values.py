"""torch's small immutable values: sizes, dtypes and devices."""

from collections.abc import Callable
from typing import Any

import torch

from relume import ContractError
from relume.plugin import Branch, Fields, Scope
from relume_torch._framework.dtypes import BY_NAME, name_of


def describe_size(size: torch.Size) -> Branch:
    return Branch(lambda scope: tuple(size), torch.Size)


def describe_dtype(dtype: torch.dtype) -> Branch:
    return _named(name_of(dtype), lambda name: BY_NAME[name.removeprefix("torch.")])


def describe_device(device: torch.device) -> Branch:
    return _named(str(device), torch.device)


def _named(name: str, parse: Callable[[Any], object]) -> Branch:
    """Describe a value by its name. relume saves `{"name": ...}`, and other files the bare text."""

    def content(scope: Scope) -> object:
        saved = scope.saved.get("name") if isinstance(scope.saved, dict) else scope.saved
        try:
            parse(name if saved is None else saved)
        except (AttributeError, KeyError, RuntimeError, TypeError):
            raise ContractError(f"the target is {name}, and {saved!a} is nothing like it") from None
        return name if isinstance(scope.saved, str) else Fields(name=name)

    def rebuild(restored: str | Fields) -> object:
        return parse(restored if isinstance(restored, str) else restored["name"])

    return Branch(content, rebuild)


def constant(value: object) -> Callable[[Scope], object]:
    """Give the content function of a branch that holds just this."""
    return lambda scope: value

"""Objects that are known by their `state_dict`, and to whose branch this backend adds something."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from relume.plugin import Branch, describe


def has_own_state(value: object) -> bool:
    return all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))


def describe_own_state(value: Any) -> Branch:
    """Give the branch that the core would, so that its rules for such objects still apply."""
    restored = value

    def load(state: object) -> object:
        nonlocal restored
        result = value.load_state_dict(state)
        restored = result if isinstance(result, type(value)) else value
        return result

    plain = describe(SimpleNamespace(state_dict=value.state_dict, load_state_dict=load))
    assert isinstance(plain, Branch)

    def rebuild(state: object) -> object:
        plain.rebuild(state)
        return restored

    return replace(plain, rebuild=rebuild)

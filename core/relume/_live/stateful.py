"""Objects that give and take their own state."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from relume._contracts.reconstruction import Stage
from relume._data.errors import listing
from relume._live.attributes import every_attribute
from relume._live.left_out import left_out
from relume._plugins.roles import Branch, Scope


@dataclass(frozen=True, slots=True)
class OwnState(Branch):
    """The branch of an object that is known only by its two methods."""


def describe_by_state_dict(value: Any) -> Branch | None:
    return _describe(value, "state_dict", "load_state_dict")


def describe_by_get_state(value: Any) -> Branch | None:
    branch = _describe(value, "get_state", "set_state")
    # These names are common, and may mean something else.
    if branch and _takes(value.get_state, 0) and _takes(value.set_state, 1):
        return branch
    return None


def _describe(value: Any, getter: str, setter: str) -> Branch | None:
    # A dict that looks attributes up among its items may answer to any name.
    owner = type(value) if isinstance(value, dict) else value
    if not all(callable(getattr(owner, name, None)) for name in (getter, setter)):
        return None
    warn: Callable[[str], None]

    def content(scope: Scope) -> object:
        nonlocal warn
        warn, give = scope.warn, getattr(value, getter)
        holder = getattr(give, "__self__", value)
        for name, held in left_out(holder, getter, setter).items() if not scope.restoring else ():
            text = f"its {getter} leaves out {name!a}, which its methods change; add it there"
            # A small number is one object wherever it stands.
            if type(held) is int:
                scope.warn(text)
            else:
                scope.expect(held, text)
        return give()

    def rebuild(state: object) -> object:
        result = getattr(value, setter)(state)
        if _is_successor(result, value, getter):
            return result  # An immutable object gives a new one.
        # This is how a load that is not strict tells of the keys that it passed over.
        for outcome in ("missing_keys", "unexpected_keys"):
            if isinstance(keys := getattr(result, outcome, None), list) and keys:
                warn(f"its {setter} reports the {outcome.replace('_', ' ')} {listing(keys)}")
        return value

    return OwnState(content, rebuild, Stage.STATE, replaced=True)


def _is_successor(result: object, value: object, getter: str) -> bool:
    """An inherited load may give an object of the class that it was written for."""
    is_of_base = isinstance(value, type(result)) and hasattr(type(result), getter)
    is_its_part = any(result is part for _, part in every_attribute(value))
    return isinstance(result, type(value)) or (is_of_base and not is_its_part)


def _takes(method: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(method).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        return True  # A method of an extension module may have no signature.
    return True

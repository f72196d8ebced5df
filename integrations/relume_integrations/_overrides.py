"""Stands in for methods of a trainer's objects, where it has no hook."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Overrides:
    """Owns the instance attributes that hide methods for the length of one fit."""

    def __init__(self) -> None:
        self._hidden: list[tuple[object, str, Any]] = []

    def around(self, owner: object, method: str, around: Callable[..., Any]) -> None:
        """Turn each `owner.method(...)` into `around(the method, ...)`."""
        self._hidden.append((owner, method, vars(owner).get(method)))
        vars(owner)[method] = partial(around, getattr(owner, method))

    def remove(self) -> None:
        while self._hidden:
            owner, method, earlier = self._hidden.pop()
            del vars(owner)[method]
            if earlier is not None:
                vars(owner)[method] = earlier

"""The way into a checkpoint for an object that only pickle can store.

Checkpoints name the class as `relume_pickle._pickled:Pickled`, so it stays in this module.
"""

from typing import Generic, TypeVar

T = TypeVar("T")


class Pickled(Generic[T]):
    """Has one object saved with pickle, in any format. It is for what relume cannot store itself.

    The object is in `value`. Restoring it can run any code, so that needs `trust=True`.
    `relume.load` gives its bytes, unopened.
    """

    def __init__(self, value: T = None) -> None:  # type: ignore[assignment]
        self.value = value

    def __repr__(self) -> str:
        return f"Pickled({self.value!r})"

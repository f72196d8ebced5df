"""The way into a checkpoint for an object that only pickle can store.

Checkpoints name the class as `relume_pickle._pickled:Pickled`, so it stays in this module.
"""

from typing import Generic, TypeVar

T = TypeVar("T")


class Pickled(Generic[T]):
    """Opts one object, kept in `.value`, into pickle, in any format.

    Restoring it can run any code, so it needs `trust=True`. `load` gives its bytes, unopened.
    """

    def __init__(self, value: T = None) -> None:  # type: ignore[assignment]
        self.value = value

    def __repr__(self) -> str:
        return f"Pickled({self.value!r})"

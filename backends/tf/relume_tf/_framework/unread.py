"""Takes a part of a checkpoint that the target has no use for, so that it is not left over."""

from collections.abc import Iterator
from typing import Any

from relume.plugin import Array, Keys, Leaf, materialise


def groups_named(name: str, saved: dict[Any, Any], keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Find the outermost parts with this key in the tree of another tool's file."""
    for key, part in saved.items():
        if key == name:
            yield (*keys, key), part
        elif type(part) is dict:
            yield from groups_named(name, part, (*keys, key))


def unread(saved: Any) -> Any:
    """Give content that matches a saved tree, and reads none of its data."""
    return materialise(saved, _Nowhere)


class _Nowhere(Array):
    """An array of which this process holds no part."""

    distributed = True

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf.shape, leaf.dtype)
        self.boxes = ()

"""The tree that a conversion writes."""

from typing import Any

from relume_tools._state.items import with_dtype
from relume_tools._state.prefixes import only


def converted(tree: Any, *, dtype: Any, prefixes: list[str] | None) -> Any:
    """Cast the weights to `dtype`, and keep only what is under `prefixes`, where each is given."""
    # The whole tree tells best what is a weight, so it is cast before it is cut.
    tree = with_dtype(tree, dtype)
    return only(tree, prefixes) if prefixes else tree

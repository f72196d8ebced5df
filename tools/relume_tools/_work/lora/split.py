"""Divides a tree into base weights and adapters, and puts it together again."""

from typing import Any

from relume import ContractError
from relume.plugin import Keys
from relume_tools._state.names import label
from relume_tools._state.trees import DROP, children, first_rank, flatten, remake, rewrite
from relume_tools._work.lora.bases import check_bases
from relume_tools._work.lora.pairs import find_pairs, is_adapter


def split_lora(tree: Any) -> tuple[Any, Any]:
    """Give a tree's base weights and its adapters, as two trees with the paths that it has.

    No array is copied. With no adapters, the second tree is empty. Half a pair is an error.
    """
    find_pairs(dict(flatten(tree)))  # Raises for half a pair.
    return (
        rewrite(tree, lambda keys, value: DROP if is_adapter(keys) else value),
        rewrite(tree, lambda keys, value: value if is_adapter(keys) else DROP),
    )


def merge_lora(base: Any, adapters: Any) -> Any:
    """Undo `split_lora`: give one tree with the weights and the adapters, unfused."""
    merged = _merge(base, adapters, ()) if children(adapters) else base
    check_bases(merged)
    return merged


def _merge(base: Any, adapters: Any, keys: Keys) -> Any:
    base = first_rank(base)
    if not children(adapters) or not (children(base) or isinstance(base, dict)):
        raise ContractError(
            f"{label(keys)} is in both the base and the adapters, and one tree cannot hold both; "
            "remove one, or fuse the two trees without merging them"
        )
    parts = children(base)
    for key, adapter in children(adapters).items():
        parts[key] = _merge(parts[key], adapter, (*keys, key)) if key in parts else adapter
    return remake(base, parts)

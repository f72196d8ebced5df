"""Pytree nodes as branches: registered classes, and linen's containers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from relume import ContractError
from relume.plugin import Branch, Fields, Leaf, Scope


def flatten(node: object) -> tuple[dict[Any, Any], Any]:
    """Give a pytree node's own children by name, and the structure that holds them."""
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda part: part is not node)
    children = {_name(path[0]): child for path, child in pairs}
    if len(children) < len(pairs):
        # Two children have one name, so only their positions tell them apart.
        children = dict(enumerate(child for _, child in pairs))
    return children, structure


def _name(entry: Any) -> object:
    for attribute in ("key", "name", "idx"):
        if hasattr(entry, attribute):
            return getattr(entry, attribute)
    return entry if isinstance(entry, int) else str(entry)


def describe_node(node: Any) -> Branch | None:
    """Describe a registered node. Its static data is not saved, and stays the target's."""
    children, structure = flatten(node)
    if isinstance(node, dict | list | tuple):
        held = node.values() if isinstance(node, dict) else node
        if sorted(map(id, held)) == sorted(map(id, children.values())):
            return None  # It is no more than a container, which the core fills by key.

    def rebuild(restored: Fields) -> object:
        if not _is_assignable(node, children):
            return structure.unflatten([restored[name] for name in children])
        for name in children:
            setattr(node, name, restored[name])
        return node

    return Branch(lambda scope: node_fields(node, children, scope), rebuild)


def _is_assignable(node: Any, children: dict[Any, Any]) -> bool:
    """Say whether the node is a mutable dataclass, which can be restored in place."""
    return (
        dataclasses.is_dataclass(node)
        and not node.__dataclass_params__.frozen  # type: ignore[union-attr]
        and children.keys() <= {field.name for field in dataclasses.fields(node)}
    )


def node_fields(node: object, children: dict[Any, Any], scope: Scope) -> Fields:
    """Give a node's children as the content of its branch."""
    # A node with no children, such as a masked-out moment, would otherwise match anything.
    if not children and isinstance(scope.saved, Leaf):
        raise ContractError(
            f"the checkpoint has an array there, and the target an empty {type(node).__name__}; "
            "build it as it was saved, or name it in keep="
        )
    return Fields(children)


def describe_frozen_dict(frozen: Any) -> Branch:
    # Its pytree children are its own inner dicts, which must not be filled in place.
    def thaw(mapping: Any) -> dict[Any, Any]:
        return {k: thaw(v) if isinstance(v, type(frozen)) else v for k, v in mapping.items()}

    return Branch(lambda scope: Fields(thaw(frozen)), lambda got: type(frozen)(dict(got)))


def describe_box(
    content: Callable[[Scope], object], rebuild: Callable[[Any], object], role: Any = None
) -> Branch:
    """Describe a wrapper of one value, such as a variable.

    relume stores the value at the wrapper's own path, `dense/kernel`. Orbax stores it one level
    down, at `dense/kernel/value`. A restore takes either.
    """
    under_value = False

    def unbox(scope: Scope) -> object:
        nonlocal under_value
        inner, saved = content(scope), scope.saved
        under_value = (
            isinstance(saved, dict) and list(saved) == ["value"] and not isinstance(inner, dict)
        )
        return Fields(value=inner) if under_value else inner

    def box(restored: Any) -> object:
        return rebuild(restored["value"] if under_value else restored)

    return Branch(unbox, box, role=role)

"""Pytree nodes as branches: registered classes, and linen's containers."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax

from relume import ContractError
from relume.plugin import Branch, Fields, Leaf, Scope
from relume_jax._framework.attributes import (
    attributes_of,
    is_array,
    is_function,
    is_generator,
    is_setting,
    notes_on,
)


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
    """Describe a registered node. Its static data and its functions stay the target's."""
    children, _ = flatten(node)
    if isinstance(node, dict | list | tuple):
        held = node.values() if isinstance(node, dict) else node
        if sorted(map(id, held)) == sorted(map(id, children.values())):
            return None  # It is no more than a container, which the core fills by key.
    described = _Node(node)
    parts = attributes_of(node) | {str(name): child for name, child in children.items()}
    code = {name: part for name, part in parts.items() if is_function(part)}
    return Branch(described.content, described.rebuild, functions=code.copy if code else None)


class _Node:
    """One pytree node in a save or a restore.

    A function among its children is stored as None, as `equinox.filter` would leave it. An
    attribute that its flattening loses is *loose*, and is stored beside the children.
    """

    def __init__(self, node: Any) -> None:
        self._node = node
        self._children, self._structure = flatten(node)
        self._loose: dict[str, Any] = {}
        self._saved_loose: set[str] = set()
        """The names of the loose attributes that the checkpoint has."""

    def content(self, scope: Scope) -> Fields:
        saved = scope.saved if isinstance(scope.saved, dict) else {}
        if isinstance(scope.saved, list | tuple):
            saved = dict(enumerate(scope.saved))
        functions = {name: c for name, c in self._children.items() if is_function(c)}
        for name in functions:
            if saved.get(name) is not None:
                raise ContractError(
                    f"its {name!r} is a function, and the checkpoint has values there; build it "
                    "as it was saved"
                )
        if scope.restoring and not self._is_assignable:
            self._try_unflatten()
        parts = {name: _without_functions(c) for name, c in self._children.items()}
        static, self._loose = self._other_attributes()
        # One that training has added is not in a fresh target yet.
        self._saved_loose = set(getattr(saved, "optional", ())) - self._children.keys()
        if scope.restoring and (lacking := self._loose.keys() - saved.keys()) and saved:
            scope.warn(f"the checkpoint lacks the attributes {', '.join(sorted(lacking))}")
        loose = dict.fromkeys(self._saved_loose) | self._loose
        fields = node_fields(self._node, parts | loose, scope)
        fields.optional, fields.notes = frozenset(loose), notes_on(static | functions)
        return fields

    def rebuild(self, restored: Fields) -> object:
        children = {
            name: child if is_function(child) else restored[name]
            for name, child in self._children.items()
        }
        if self._is_assignable:
            node = self._node
            for name, child in children.items():
                setattr(node, name, child)
        else:
            node = self._structure.unflatten(list(children.values()))
        for name in self._saved_loose | self._loose.keys():
            # Where the checkpoint has none, what unflattening has worked out is the better value.
            if name in self._saved_loose or not hasattr(node, name):
                object.__setattr__(node, name, restored[name])
        return node

    @cached_property
    def _is_assignable(self) -> bool:
        """Whether the node is a mutable dataclass of its children, which is restored in place."""
        node, children = self._node, self._children
        if not dataclasses.is_dataclass(node) or node.__dataclass_params__.frozen:  # type: ignore[union-attr]
            return False
        if not children.keys() <= {field.name for field in dataclasses.fields(node)}:
            return False
        try:
            # A class may forbid assignment in a way of its own. This changes nothing.
            for name in children:
                setattr(node, name, getattr(node, name))
        except Exception:
            return False
        return all(getattr(node, name) is child for name, child in children.items())

    def _try_unflatten(self) -> None:
        """Show now, while the target is untouched, that the node can be made again."""
        try:
            self._structure.unflatten(list(self._children.values()))
        except Exception as error:
            raise ContractError(
                f"a {type(self._node).__name__} cannot be made from its own children ({error!r}); "
                "mend its unflatten"
            ) from error

    def _other_attributes(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Give the attributes that are no children: the static ones, and the loose ones."""
        _, auxiliary = self._structure.node_data()
        in_structure = {id(part) for part in _parts_of(auxiliary)}
        in_children = {id(part) for part in _parts_of(list(self._children.values()))}
        static, loose = {}, {}
        for name, value in attributes_of(self._node).items():
            is_derived = isinstance(getattr(type(self._node), name, None), cached_property)
            if name in self._children or name.startswith("__") or is_derived:
                continue
            if id(value) in in_structure:
                static[name] = value
            elif id(value) not in in_children and _is_storable(value, in_children):
                loose[name] = value
        return static, loose


def _is_storable(value: object, children: set[int]) -> bool:
    """Say whether it is made of plain values, generators and arrays that are no children."""
    return all(
        is_setting(part) or is_generator(part) or (is_array(part) and id(part) not in children)
        for part in _parts_of(value)
        if type(part) not in (dict, list, tuple)
    )


def _parts_of(value: Any) -> Iterator[object]:
    """Give a value, and all that is in its built-in containers."""
    yield value
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _parts_of(part)


def _without_functions(child: Any) -> object:
    """Give what stands for a child that may be a function, or a list of layers with some in it."""
    if is_function(child):
        return None
    if type(child) in (dict, list, tuple) and any(map(is_function, _parts_of(child))):
        container = _Node(child)
        return Branch(container.content, container.rebuild)
    return child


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

"""Writes the object graph through which `tf.train.Checkpoint` finds what relume saved."""

from collections import deque
from collections.abc import Iterable
from copy import copy
from typing import Any, NamedTuple

from relume.plugin import Fields, Keys, Leaf, Ranked, Record, dig, spell
from relume_tf import _private
from relume_tf._formats.tf.bundle import is_native
from relume_tf._formats.tf.graph import ITERATOR, ITERATOR_KEYS, NUMPY_ITERATOR, VALUE
from relume_tf._framework.iterators import is_iterator
from relume_tf._framework.variables import REPLICAS
from relume_tf._notes import OPTIMIZER_ROUTES, OWN_VARIABLES, PARAMETERS, ROUTES, note_of

_SEQUENTIAL = "keras.src.models.sequential:Sequential"
_GENERATOR = "tensorflow.python.ops.stateful_random_ops:Generator"


def tensor_key(leaf: Leaf, attribute: str = VALUE) -> str:
    return f"{leaf.name}/.ATTRIBUTES/{attribute}"


class _Model(NamedTuple):
    """The model that the walk is inside."""

    depth: int
    routes: dict[str, str | None]


class Tracking:
    """The graph of one record, and what it does not lead `tf.train` to.

    A node is a number: its place in the graph. Each `_add` method gives the node that it has made,
    or None for a part in which `tf.train` can restore nothing.
    """

    def __init__(self, record: Record) -> None:
        self.iterators: dict[str, Leaf] = {}
        """The state of each iterator, by the key under which `tf.train` wants it as a variant."""
        self._record = record
        self._graph = _private.object_graph()
        self._variables: dict[Leaf, int] = {}
        """The node of each stored leaf, which the leaves tied to it share."""
        self._unreached: list[tuple[Keys, Leaf | None]] = []
        self._parameter_lists: list[tuple[int, list[Any]]] = []
        """The node of each optimizer, and the saved part for each of its parameters."""
        # The root must be node 0, so it is added before its children.
        root = self._graph.nodes.add()
        if (top := self._add(record.tree, (), None)) is not None:
            root.children.extend(self._graph.nodes[top].children)
            self._graph.nodes[top].ClearField("children")
        self.through_optimizer = self._add_parameter_lists()
        """The paths of the weights that `tf.train` finds only in an optimizer's list."""
        self.left_behind = [
            spell(keys) or "the state"
            for keys, leaf in self._unreached
            if leaf is None or record.owner(leaf) not in self._variables
        ]

    def graph(self) -> bytes:
        return bytes(self._graph.SerializeToString())

    def _add(self, tree: Any, keys: Keys, model: _Model | None) -> int | None:
        if isinstance(tree, Ranked):
            if tree.size > 1:
                self._unreached.append((keys, None))
            return self._add(tree.first, keys, model)
        if isinstance(tree, Leaf):
            if keys and is_native(tree.dtype) and not tree.variant:
                return self._add_variable(tree)
            self._leave(tree, keys)
            return None
        if not isinstance(tree, dict) and not _holds_arrays(tree):
            self._leave(tree, keys)
            return None
        if isinstance(tree, dict) and is_iterator(tree):
            return self._add_iterator(tree)
        if isinstance(tree, Fields) and tree.kind == _GENERATOR:
            return self._add_node({"_state_var": self._add(tree["state"], (*keys, "state"), None)})
        if isinstance(tree, Fields) and {"class", "parameters", "slots"} <= tree.keys():
            return self._add_optimizer(tree, keys)
        if _is_table(tree) or (isinstance(tree, Fields) and [*tree] == [REPLICAS]):
            self._leave(tree, keys)
            return None
        if (routes := _routes_of(tree)) is not None:
            model = _Model(len(keys), routes)
        return self._add_container(tree, keys, model)

    def _add_container(self, tree: Any, keys: Keys, model: _Model | None) -> int | None:
        children: dict[str, Any] = {}
        for key, child in _items(tree):
            path = (*keys, key)
            if model is None and _is_old_list_of_layers(tree, key):
                self._unreached.append((path, None))
            if model and key in ("layers", "weights") and isinstance(child, Fields):
                child = self._take_routed(child, path, model, children)
            if model and model.routes.get(spell(path[model.depth :]), "") is None:
                self._leave(child, path)
            else:
                children[_printable(key)] = self._add(child, path, model)
        return self._add_node(children, are_attributes=isinstance(tree, Fields))

    def _take_routed(
        self, parts: Fields, keys: Keys, model: _Model, children: dict[str, Any]
    ) -> Fields:
        """Add to `children` the parts that have a route of their own, and give the rest."""
        rest = copy(parts)
        for key, part in parts.items():
            path = (*keys, key)
            if route := model.routes.get(spell(path[model.depth :])):
                *way, name = route.split("/")
                holder = children
                for step in way:
                    holder = holder.setdefault(step, {})
                holder[name] = self._add(part, path, model)
                del rest[key]
        return rest

    def _add_optimizer(self, optimizer: Fields, keys: Keys) -> int | None:
        ids = [parameter[0] for parameter in optimizer["parameters"] or ()]
        children: dict[str, Any] = {
            name: self._add(variable, (*keys, "variables", name), None)
            for name, variable in optimizer["variables"].items()
        }
        routes = note_of(optimizer, OPTIMIZER_ROUTES)
        if routes is None:
            # The first release noted none, so the attributes' own names are only a good guess.
            routes = {"inner": [None] * len(optimizer.get("inner", ())), "listed": {}}
            self._unreached.append((keys, None))
        for name, slot in optimizer["slots"].items():
            is_listed = name in routes["listed"]
            holder = children.setdefault(OWN_VARIABLES if is_listed else name, {})
            places = routes["listed"][name] if is_listed else range(len(ids))
            for place, id_ in zip(places, ids, strict=False):
                holder[str(place)] = self._add(dig(slot, id_), (*keys, "slots", name, *id_), None)
        for index, attribute in enumerate(routes["inner"]):
            if attribute:
                inner = optimizer["inner"][index]
                children[attribute] = self._add(inner, (*keys, "inner", index), None)
            else:
                self._unreached.append(((*keys, "inner", index), None))
        node = self._add_node(children, are_attributes=True)
        if node is not None:
            self._parameter_lists.append((node, [self._leaf_at(id_) for id_ in ids]))
        return node

    def _leaf_at(self, keys: Keys) -> Leaf | None:
        leaf = self._record.leaves.get(spell(keys))
        return None if leaf is None else self._record.owner(leaf)

    def _add_parameter_lists(self) -> list[str]:
        """Lead through an optimizer to the weights that Keras 3 hides, as `tf.train` would."""
        paths = []
        for node, parameters in self._parameter_lists:
            hidden = {
                str(position): leaf
                for position, leaf in enumerate(parameters)
                if leaf and leaf.framework == "keras" and leaf not in self._variables
            }
            nodes = {position: self._add_variable(leaf) for position, leaf in hidden.items()}
            if (listed := self._add_node(nodes)) is not None:
                edges = self._graph.nodes[node].children
                edges.add(local_name=PARAMETERS, node_id=listed)
                paths += [leaf.path for leaf in hidden.values()]
        return paths

    def _add_iterator(self, iterator: dict[str, Any]) -> int:
        attribute = NUMPY_ITERATOR if iterator.get("numpy") else ITERATOR
        state = iterator["state"]
        self.iterators[tensor_key(state, ITERATOR_KEYS[attribute])] = state
        return self._add_value(attribute, tensor_key(state, attribute))

    def _add_variable(self, leaf: Leaf) -> int | None:
        leaf = self._record.owner(leaf)
        if leaf not in self._variables and not leaf.omitted:
            self._variables[leaf] = self._add_value(VALUE, tensor_key(leaf))
        return self._variables.get(leaf)

    def _add_value(self, attribute: str, key: str) -> int:
        self._graph.nodes.add().attributes.add(name=attribute, checkpoint_key=key)
        return len(self._graph.nodes) - 1

    def _add_node(self, children: dict[str, Any], *, are_attributes: bool = False) -> int | None:
        """Each child is a node, None, or a dict of further children."""
        made = {n: self._add_node(c) if isinstance(c, dict) else c for n, c in children.items()}
        edges = {name: child for name, child in made.items() if child is not None}
        if not edges:
            return None
        if are_attributes:
            # relume's paths drop leading underscores, and an edge that nothing follows is harmless.
            hidden = {f"_{name}": child for name, child in edges.items() if name[:1].isalpha()}
            edges = {n: c for n, c in hidden.items() if not _private.is_bookkeeping(n)} | edges
        node = self._graph.nodes.add()
        for name, child in edges.items():
            node.children.add(local_name=name, node_id=child)
        return len(self._graph.nodes) - 1

    def _leave(self, tree: Any, keys: Keys) -> None:
        """Note what is in a part that `tf.train` cannot reach by this path."""
        if isinstance(tree, Leaf):
            if not tree.omitted:
                self._unreached.append((keys, tree))
        elif isinstance(tree, dict) or _holds_arrays(tree):
            for key, child in _items(tree):
                self._leave(child, (*keys, key))
        elif tree is not None and not (isinstance(tree, list | tuple) and not tree):
            self._unreached.append((keys, None))


def _routes_of(tree: Any) -> dict[str, str | None] | None:
    routes: dict[str, str | None] | None = note_of(tree, ROUTES)
    if routes is None and isinstance(tree, Fields) and tree.kind == _SEQUENTIAL:
        # The first release noted no routes. These are known without: the input is operation 0.
        layers = tree.get("layers", {})
        if not any("layers" in layer for layer in layers.values()):
            return {f"layers/{index}": f"_functional/_operations/{index + 1}" for index in layers}
    return routes


def _is_old_list_of_layers(tree: Any, key: object) -> bool:
    is_keras_model = isinstance(tree, Fields) and tree.kind.startswith(("keras.", "tf_keras."))
    return is_keras_model and key == "layers"


def _is_table(tree: Any) -> bool:
    """A lookup table is saved as two tensors, which unlike variables have no trainable flag."""
    return (
        type(tree) is dict
        and [*tree] == ["keys", "values"]
        and not any(getattr(part, "trainable", None) is not None for part in tree.values())
        and any(getattr(part, "framework", "tf") == "tf" for part in tree.values())
    )


def _holds_arrays(tree: Any) -> bool:
    return isinstance(tree, Leaf | Ranked) or any(_holds_arrays(c) for _, c in _items(tree))


def _items(tree: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(tree, Ranked):
        return _items(tree.first)
    if isinstance(tree, dict):
        return tree.items()
    if isinstance(tree, list | tuple | deque):
        return enumerate(tree)
    return ()


def _printable(key: object) -> str:
    return str(key).encode(errors="backslashreplace").decode()

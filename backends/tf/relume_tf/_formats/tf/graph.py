"""Reads the object graph of a TensorFlow checkpoint, which says whose variable each tensor is."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any

from relume.plugin import Keys
from relume_tf import _private
from relume_tf._names import key_of, without_underscores
from relume_tf._notes import OWN_VARIABLES, PARAMETERS, UNTRACKED_WEIGHTS

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "VARIABLE_VALUE"
ITERATOR, NUMPY_ITERATOR = "ITERATOR", "_STATE"
ITERATOR_KEYS = {ITERATOR: "ITERATOR_STATE", NUMPY_ITERATOR: "_STATE"}
"""For each kind of iterator, the name of its attribute, and that of its tensor."""


class ObjectGraph:
    """The objects of one checkpoint, each under the path that relume would give it.

    The tensors' own keys are the shortest paths, which often lead to a model's weights by their
    positions in an optimizer's list. A node is known by its number.
    """

    def __init__(self, data: bytes | None) -> None:
        graph = _private.object_graph()
        if data is None:
            graph.nodes.add()  # TensorFlow 1 wrote no graph.
        else:
            graph.ParseFromString(data)
        self._nodes = graph.nodes
        self._paths = _paths_of(graph.nodes)
        self._optimizers = [
            node
            for node in self._paths
            if {"_iterations", OWN_VARIABLES} <= {*self._children(node)}
        ]

    def tensors(self) -> dict[str, Keys]:
        """Give the path of each tensor that has one, by its key."""
        paths = dict(self._paths)
        # What no attribute leads to has only its place in one of an optimizer's lists.
        for optimizer, name in product(self._optimizers, (OWN_VARIABLES, PARAMETERS)):
            for place, node in enumerate(self._items_of(optimizer, name)):
                paths.setdefault(node, (*paths[optimizer], name, place))
        return {
            attribute.checkpoint_key: keys if attribute.name == VALUE else (*keys, attribute.name)
            for node, keys in paths.items()
            for attribute in self._nodes[node].attributes
        }

    def iterators(self) -> dict[str, Keys]:
        """Give the path of each iterator, by the key of its state."""
        return {
            attribute.checkpoint_key.removesuffix(attribute.name) + ending: keys
            for node, keys in self._paths.items()
            for attribute in self._nodes[node].attributes
            if (ending := ITERATOR_KEYS.get(attribute.name))
        }

    def untracked_weights(self) -> dict[str, Keys]:
        """Give a path in their model to the tensors that only its optimizer leads to."""
        return {
            attribute.checkpoint_key: keys
            for node, keys in self._untracked.items()
            for attribute in self._nodes[node].attributes
        }

    def optimizers(self) -> dict[Keys, dict[str, Any]]:
        """Give what is recorded of each optimizer, by its path."""
        return {self._paths[node]: self._recorded(node) for node in self._optimizers}

    def _recorded(self, optimizer: int) -> dict[str, Any]:
        counter = self._variable_name(self._children(optimizer)["_iterations"])
        recorded: dict[str, Any] = {"name": counter.rpartition("/")[0].rpartition("/")[2]}
        recorded["names"] = [*map(self._variable_name, self._items_of(optimizer, OWN_VARIABLES))]
        # In older releases a loss-scaling optimizer leaves the list to the one that it wraps.
        inner = self._children(optimizer).get("inner_optimizer", optimizer)
        listed = self._items_of(optimizer, PARAMETERS) or self._items_of(inner, PARAMETERS)
        parameters = listed or self._named_parameters(optimizer)
        paths = [self._paths.get(node) or self._untracked.get(node) for node in parameters]
        if paths and all(paths):
            recorded["parameters"] = [list(keys) for keys in paths if keys]
        return recorded

    def _named_parameters(self, optimizer: int) -> list[int]:
        """tf_keras lists no parameters, but has them in its slots' names: `m/dense/kernel`."""
        names = [name for name in self._children(optimizer) if not _private.is_bookkeeping(name)]
        slots = [self._items_of(optimizer, name) for name in names]
        parameters = []
        for variables in zip(*filter(None, slots), strict=False):
            endings = set.intersection(*(_endings(self._variable_name(v)) for v in variables))
            name = max(endings & self._weights_by_name.keys(), key=len, default=None)
            if name is None or len(self._weights_by_name[name]) > 1:
                return []
            parameters += self._weights_by_name[name]
        return parameters if len(set(parameters)) == len(parameters) else []

    @cached_property
    def _weights_by_name(self) -> dict[str, list[int]]:
        optimizers = [self._paths[node] for node in self._optimizers]
        weights = defaultdict(list)
        for node, keys in self._paths.items():
            is_slot = any(keys[: len(optimizer)] == optimizer for optimizer in optimizers)
            if not is_slot and (name := self._variable_name(node)):
                weights[name].append(node)
        return weights

    @cached_property
    def _untracked(self) -> dict[int, Keys]:
        """Keras 3 hides from `tf.train` the layers that a model keeps in a list or a dict."""
        for optimizer in self._optimizers:
            parameters = dict(enumerate(self._items_of(optimizer, PARAMETERS)))
            hidden = {place: node for place, node in parameters.items() if node not in self._paths}
            if hidden and (model := self._model_of(optimizer)) is not None:
                return {node: (*model, UNTRACKED_WEIGHTS, place) for place, node in hidden.items()}
        return {}

    def _model_of(self, optimizer: int) -> Keys | None:
        """Give the path of the model that was compiled with it, or else of the only candidate."""
        holders = [n for n in self._paths if self._children(n).get("optimizer") == optimizer]
        compiled = [node for node in holders if "_compiled_trainable_state" in self._children(node)]
        # The graph names no classes, and a model that keeps all in lists has no children.
        items = {
            node
            for node in self._children(0).values()
            if node not in self._optimizers
            and not self._nodes[node].attributes
            and "_state_var" not in self._children(node)
        }
        models = compiled or [*items]
        return self._paths.get(models[0]) if len(models) == 1 else None

    def _children(self, node: int) -> dict[str, int]:
        return {edge.local_name: edge.node_id for edge in self._nodes[node].children}

    def _items_of(self, owner: int, attribute: str) -> list[int]:
        """Give the items of an attribute that is a list with no gaps, and otherwise nothing."""
        node = self._children(owner).get(attribute)
        items = {} if node is None else self._children(node)
        places = [str(place) for place in range(len(items))]
        return [items[place] for place in places] if items.keys() == set(places) else []

    def _variable_name(self, node: int) -> str:
        return next((str(attribute.full_name) for attribute in self._nodes[node].attributes), "")


def _endings(name: str) -> set[str]:
    parts = name.split("/")
    return {"/".join(parts[start:]) for start in range(len(parts))}


def _paths_of(nodes: Any) -> dict[int, Keys]:
    paths: dict[int, Keys] = {0: ()}
    waiting = deque([0])
    while waiting:
        parent = waiting.popleft()
        for keys, child in _edges(nodes, parent):
            if child not in paths:
                paths[child] = paths[parent] + keys
                waiting.append(child)
    # Only legacy optimizers keep their slots this way.
    for optimizer in [*paths]:
        for slot in nodes[optimizer].slot_variables:
            if (parameter := paths.get(slot.original_variable_node_id)) is not None:
                keys = (*paths[optimizer], slot.slot_name, *parameter)
                paths.setdefault(slot.slot_variable_node_id, keys)
    return paths


def _edges(nodes: Any, parent: int) -> Iterator[tuple[Keys, int]]:
    """Give each child of a node, with the keys that lead to it in a live model."""
    edges = {edge.local_name: edge.node_id for edge in nodes[parent].children}
    # An optimizer's lists repeat its slots and parameters, and tf_keras lists its layers twice.
    names = [
        name
        for name in edges
        if not _private.is_bookkeeping(name) and not name.startswith("layer_with_weights-")
    ]
    for name, bare_name in zip(names, without_underscores(names), strict=True):
        number = key_of(name.removeprefix("layer-"))
        if name.startswith("layer-") and isinstance(number, int):
            yield ("layers", number), edges[name]
        elif name == "_state_var":
            yield ("state",), edges[name]
        else:
            yield (key_of(bare_name),), edges[name]
    is_sequential = "_functional" in edges
    if is_sequential:
        edges = {edge.local_name: edge.node_id for edge in nodes[edges["_functional"]].children}
    if "_operations" in edges:
        # Only the operations that are layers are listed, and a Sequential hides its input.
        layers = sorted(nodes[edges["_operations"]].children, key=lambda e: int(e.local_name))
        if is_sequential:
            layers = layers[1:]
        for number, edge in enumerate(layers):
            yield ("layers", number), edge.node_id

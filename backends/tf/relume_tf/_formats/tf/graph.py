"""The object graph of a TensorFlow checkpoint, which says whose variable each tensor is."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from relume.plugin import Fields, Keys, Leaf, Ranked, Record
from relume_tf import _private
from relume_tf._names import key_of, without_underscores

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "VARIABLE_VALUE"

# Keras 3 tracks `kernel` as `_kernel`, behind a property, so the graph gets both names.
_UNDERSCORED = ("kernel", "embeddings")


def tensor_key(leaf: Leaf) -> str:
    return f"{leaf.name}/.ATTRIBUTES/{VALUE}"


def write_graph(record: Record) -> bytes:
    """Describe a record so that `tf.train.Checkpoint` finds its arrays by their paths."""
    data: bytes = _GraphBuilder(record).build().SerializeToString()
    return data


class _GraphBuilder:
    """Owns the graph of one record while it grows. A node's ID is its place in `graph.nodes`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._graph = _private.object_graph()
        self._variables: dict[Leaf, int] = {}
        """The node of each stored leaf, which the leaves tied to it share."""

    def build(self) -> Any:
        # The root must be node 0, so it is added before its children.
        root = self._graph.nodes.add()
        tree = self._record.tree
        if isinstance(tree, Ranked):
            tree = tree.first
        for name, child in self._add_children(tree).items():
            root.children.add(local_name=name, node_id=child)
        return self._graph

    def _add(self, tree: Any) -> int | None:
        """Add the nodes of a tree, and give the top one, or None if the tree stores no array."""
        if isinstance(tree, Ranked):
            return self._add(tree.first)
        if isinstance(tree, Leaf):
            return self._add_variable(self._record.owner(tree))
        children = self._add_children(tree)
        return self._add_node(children) if children else None

    def _add_variable(self, leaf: Leaf) -> int | None:
        if leaf not in self._variables and not leaf.omitted:
            self._variables[leaf] = self._add_node({})
            self._graph.nodes[-1].attributes.add(name=VALUE, checkpoint_key=tensor_key(leaf))
        return self._variables.get(leaf)

    def _add_children(self, tree: Any) -> dict[str, int]:
        found = {_printable(key): self._add(child) for key, child in _items(tree)}
        children = {name: child for name, child in found.items() if child is not None}
        if isinstance(tree, Fields):
            children = {f"_{n}": children[n] for n in _UNDERSCORED if n in children} | children
            if tree.kind == "keras.src.models.sequential:Sequential" and "layers" in children:
                children["_functional"] = self._add_functional(children["layers"])
        return children

    def _add_functional(self, layers: int) -> int:
        """Add the model through which a Sequential tracks its layers. Its input is operation 0."""
        edges = self._graph.nodes[layers].children
        operations = {str(int(edge.local_name) + 1): edge.node_id for edge in edges}
        return self._add_node({"_operations": self._add_node(operations)})

    def _add_node(self, children: dict[str, int]) -> int:
        node = self._graph.nodes.add()
        for name, child in children.items():
            node.children.add(local_name=name, node_id=child)
        return len(self._graph.nodes) - 1


def _items(tree: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(tree, dict):
        return tree.items()
    if isinstance(tree, list | tuple | deque):
        return enumerate(tree)
    return ()


def _printable(key: object) -> str:
    return str(key).encode(errors="backslashreplace").decode()


def read_graph(data: bytes) -> dict[str, Keys | None]:
    """Give each tensor's key the path that relume would give its variable, if there is one.

    The keys themselves are the shortest paths, which often lead to a model's weights by their
    positions in an optimizer's list.
    """
    graph = _private.object_graph()
    graph.ParseFromString(data)
    nodes = graph.nodes
    paths: dict[int, Keys] = {0: ()}
    waiting = deque([0])
    while waiting:
        parent = waiting.popleft()
        for keys, child in _edges(nodes, parent):
            if child not in paths:
                paths[child] = paths[parent] + keys
                waiting.append(child)
    for optimizer in [*paths]:
        for slot in nodes[optimizer].slot_variables:
            if (parameter := paths.get(slot.original_variable_node_id)) is not None:
                keys = (*paths[optimizer], slot.slot_name, *parameter)
                paths.setdefault(slot.slot_variable_node_id, keys)
    named: dict[str, Keys | None] = {}
    for number, node in enumerate(nodes):
        for attribute in node.attributes:
            tail = () if attribute.name == VALUE else (attribute.name,)
            named[attribute.checkpoint_key] = paths[number] + tail if number in paths else None
    return named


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

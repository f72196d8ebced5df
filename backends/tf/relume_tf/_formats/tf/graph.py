"""The object graph of a TensorFlow checkpoint, which says whose variable each tensor is."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from relume.plugin import Fields, Keys, Leaf, Ranked, Record
from relume_tf import _private
from relume_tf._names import key_of, tidy

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "VARIABLE_VALUE"

# Keras 3 has these behind a property.
_UNDERSCORED = ("kernel", "embeddings")


def tensor_key(leaf: Leaf) -> str:
    return f"{leaf.name}/.ATTRIBUTES/{VALUE}"


def write_graph(record: Record) -> bytes:
    """Describe a record so that `tf.train.Checkpoint` finds its arrays by their paths."""
    graph = _private.object_graph()
    variables: dict[Leaf, int] = {}

    def node_for(children: dict[str, int]) -> int:
        node = graph.nodes.add()
        for name, child in children.items():
            node.children.add(local_name=name, node_id=child)
        return len(graph.nodes) - 1

    def add(tree: Any) -> int | None:
        if isinstance(tree, Ranked):
            return add(tree.first)
        if not isinstance(tree, Leaf):
            children = children_of(tree)
            return node_for(children) if children else None
        owner = record.owner(tree)
        if owner not in variables and not owner.omitted:
            variables[owner] = node_for({})
            graph.nodes[-1].attributes.add(name=VALUE, checkpoint_key=tensor_key(owner))
        return variables.get(owner)

    def children_of(tree: Any) -> dict[str, int]:
        items: Any = tree.items() if isinstance(tree, dict) else ()
        items = enumerate(tree) if isinstance(tree, list | tuple | deque) else items
        found = {_printable(key): add(child) for key, child in items}
        children = {name: child for name, child in found.items() if child is not None}
        if isinstance(tree, Fields):
            children = {f"_{n}": children[n] for n in _UNDERSCORED if n in children} | children
            if tree.kind == "keras.src.models.sequential:Sequential" and "layers" in children:
                layers = graph.nodes[children["layers"]].children
                after_input = {str(int(edge.local_name) + 1): edge.node_id for edge in layers}
                children["_functional"] = node_for({"_operations": node_for(after_input)})
        return children

    root = graph.nodes.add()
    tree = record.tree.first if isinstance(record.tree, Ranked) else record.tree
    for name, child in children_of(tree).items():
        root.children.add(local_name=name, node_id=child)
    data: bytes = graph.SerializeToString()
    return data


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
    edges = {edge.local_name: edge.node_id for edge in nodes[parent].children}
    # An optimizer's lists repeat its slots and parameters, and tf_keras lists its layers twice.
    names = [
        name
        for name in edges
        if not _private.is_bookkeeping(name) and not name.startswith("layer_with_weights-")
    ]
    for name, tidied in zip(names, tidy(names), strict=True):
        number = key_of(name.removeprefix("layer-"))
        if name.startswith("layer-") and isinstance(number, int):
            yield ("layers", number), edges[name]
        else:
            yield ("state" if name == "_state_var" else key_of(tidied),), edges[name]
    is_sequential = "_functional" in edges
    if is_sequential:
        edges = {edge.local_name: edge.node_id for edge in nodes[edges["_functional"]].children}
    if "_operations" in edges:
        # Only the operations that are layers are listed, and a Sequential hides its input.
        layers = sorted(nodes[edges["_operations"]].children, key=lambda e: int(e.local_name))
        for number, edge in enumerate(layers[is_sequential:]):
            yield ("layers", number), edge.node_id

"""The `_metadata` of a module's state dict. Its versions become a note on each leaf.

The note lists the versions of the modules that lead to the leaf. Leading ones may be left out.
"""

from collections import OrderedDict
from typing import Any

from relume.foreign import Call, SpanArray, Unpickler
from relume.plugin import Leaf

_MAX_MODULE_DEPTH = 100
_ADDED_KEY = "_metric_state"
"""relume adds such keys to a model, and torch's strict loading would refuse them."""
_SET_ASIDE = "set aside by relume"


def set_aside(tree: object) -> object:
    """Give what a state dict that relume wrote has in its `_metadata`, out of torch's sight."""
    metadata = getattr(tree, "_metadata", None)
    return metadata.get(_SET_ASIDE) if isinstance(metadata, dict) else None


def with_aside(state: dict[Any, Any], aside: object) -> dict[Any, Any]:
    """Give a state dict that carries more, which no `load_state_dict` comes across."""
    carrier: Any = OrderedDict(state)
    carrier._metadata = {_SET_ASIDE: aside}
    return carrier  # type: ignore[no-any-return]


def read_state_dict(call: Call, unpickler: Unpickler) -> object:
    """Note on each tensor the versions of the modules that lead to it, from `_metadata`."""
    state = OrderedDict(dict(*unpickler.read(call.args)) | unpickler.entries(call))
    attributes = unpickler.read(call.state)
    metadata = attributes.get("_metadata") if isinstance(attributes, dict) else None
    for key, array in state.items() if isinstance(metadata, dict) else ():
        if isinstance(key, str) and isinstance(array, SpanArray):
            array.notes = (array.notes or {}) | {"versions": _versions(metadata, key)}
    if isinstance(metadata, dict) and _SET_ASIDE in metadata:
        vars(state)["_metadata"] = metadata
    return state


def _versions(metadata: Any, key: str) -> list[int]:
    names = key.split(".", _MAX_MODULE_DEPTH)
    found = [metadata.get(".".join(names[:depth])) for depth in range(len(names))]
    versions = [entry.get("version") if isinstance(entry, dict) else None for entry in found]
    return [version if type(version) is int else 1 for version in versions]


def with_versions(tree: Any, leaves: Any) -> Any:
    """Give each module's state dict its `_metadata`. `leaves` is the same tree, with its leaves."""
    if type(tree) in (list, tuple) and isinstance(leaves, list | tuple):
        return type(tree)(map(with_versions, tree, leaves))
    if not isinstance(tree, dict) or len(tree) != len(leaves):
        return tree
    for key, part in zip(tree, leaves.values(), strict=True):
        tree[key] = with_versions(tree[key], part)
    metadata: dict[str, Any] = {}
    for key, leaf in leaves.items():
        chain = leaf.notes.get("versions", ()) if type(leaf) is Leaf and leaf.notes else ()
        names = str(key).split(".")
        for depth, version in zip(reversed(range(len(names))), reversed(chain), strict=False):
            if version != 1:
                metadata[".".join(names[:depth])] = {"version": version}
    added = [key for key in tree if str(key).rpartition(".")[2] == _ADDED_KEY]
    if added:
        metadata[_SET_ASIDE] = {key: tree.pop(key) for key in added}
    if metadata:
        tree = OrderedDict(tree)
        tree._metadata = metadata
    return tree

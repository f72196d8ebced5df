"""A record as the flat items of DCP, under the names that `dcp.load` will ask for."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from relume.plugin import Leaf, Record, materialise, spell
from relume_torch._formats.torch.optimizers import with_torch_optimizers
from relume_torch._formats.torch.tensors import has_dtype, loadable

Keys = tuple[str | int, ...]


class Item(NamedTuple):
    """A tensor or a plain value, and the keys that its name was joined from."""

    keys: Keys
    content: Any
    """A stored `Leaf`, or a value that the safe `torch.load` accepts."""


class Items:
    """All the items of one save, by name. Every rank makes the same."""

    def __init__(self, record: Record) -> None:
        self.by_name: dict[str, Item] = {}
        self.names: dict[str, str] = {}
        """What DCP calls each stored leaf."""
        self._record, self._taken = record, set[str]()
        self._renamed: list[str] = []
        self._converted: list[str] = []
        tree = materialise(record.tree, lambda leaf: None if leaf.omitted else leaf)
        tree = with_torch_optimizers(tree, by_name=True)
        self._add_all(tree.items() if isinstance(tree, dict) else [("state", tree)], ())
        # What has no place in that tree, such as the other ranks' values, goes in at the top.
        others = [leaf for leaf in record.stored if leaf.name not in self.names]
        self._add_all([(leaf.name, leaf) for leaf in others], ())
        self._unplaced = [leaf.path for leaf in others if leaf.name == leaf.path]

    def losses(self) -> dict[str, list[str]]:
        stored = self._record.stored
        return {
            "sees only the bytes of": [leaf.path for leaf in stored if not has_dtype(leaf)],
            "sees text or a plain list for": self._converted,
            "has another name for": self._renamed + self._unplaced,
        }

    def _add_all(
        self, children: Iterable[tuple[Any, Any]], parent: Keys, *, places: bool = False
    ) -> None:
        """Add a container's items. A key whose joined name is taken gains a `~`."""
        for key, child in children:
            own = key if places else str(key).encode(errors="backslashreplace").decode()
            if _joined((*parent, own)) in self._taken:
                self._renamed.append(spell((*parent, own)))
            while _joined((*parent, own)) in self._taken:
                own = f"{own}~"
            self._taken.add(_joined((*parent, own)))
            self._add(child, (*parent, own))

    def _add(self, node: Any, keys: Keys) -> None:
        if type(node) is Leaf:
            owner = self._record.owner(node)
            self.names.setdefault(owner.name, _joined(keys))
            self.by_name[_joined(keys)] = Item(keys, owner)
        elif isinstance(node, dict) and node:
            self._add_all(node.items(), keys)
        elif isinstance(node, dict):
            # DCP would drop an empty one, and then fail on the hole that it leaves in a list.
            self.by_name[_joined(keys)] = Item(keys, None)
        elif _is_flattened(node):
            # A list has no room for an item that is renamed, so it becomes a dict.
            has_room = all(_joined((*keys, i)) not in self._taken for i in range(len(node)))
            self._add_all(enumerate(node), keys, places=has_room)
        else:
            value = loadable(node)
            if type(value) in (str, list) and type(value) is not type(node) and node is not None:
                self._converted.append(spell(keys))
            self.by_name[_joined(keys)] = Item(keys, value)


def _joined(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _is_flattened(node: Any) -> bool:
    if isinstance(node, list | tuple | deque):
        return any(map(_is_flattened, node))
    return isinstance(node, dict | Leaf)

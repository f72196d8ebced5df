"""A saved tree as one rank sees it, with a look-up by path."""

from typing import Any

from msgspec import Struct

from relume._data.errors import ContractError, listing
from relume._data.paths import join, loosen, prefixes_of
from relume._data.record import Fields, Ranked
from relume._data.values import MAPPINGS, SEQUENCES, entries, is_plain, remake

ABSENT: Any = object()
_PRIVATE_FIELDS = {"_mapping", "_raw_value", "raw_value", "_modules", "_parameters", "_buffers"}
"""The first release had these in the paths of a pickled NNX object or torch module."""


def loosen_foreign(path: str) -> str:
    """Loosen a path, and take a slash inside a key for a boundary too, as Haiku's keys have."""
    return loosen(path.replace("%2F", "/"))


class Entry(Struct):
    """A saved container, leaf or plain value, and its path."""

    path: str
    value: Any
    resized: Ranked | None
    """Set under a per-rank value that has no part for this rank. It then holds the first's."""


class SavedTree:
    """An index of a saved tree, in which each per-rank value is resolved for one rank.

    With no `size`, each is the first rank's. Only `open_list` adds to the index.
    """

    def __init__(self, tree: Any, rank: int = 0, size: int | None = None) -> None:
        self._rank, self._size = rank, size
        self.entries: dict[str, Entry] = {}
        self.terminals: dict[str, Entry] = {}
        """The leaves and plain values. A list of plain values counts as one."""
        self._optional: set[str] = set()
        self._by_loose_path: dict[str, list[Entry]] = {}
        self._keys: dict[int, _LooseKeys] = {}
        """By the ID of each container that `subtree` has searched."""
        self._split: Any = None
        """The tree with dots for the slashes in its keys, once that has been needed."""
        self.root = self._index(tree, "", None)

    def _index(self, node: Any, path: str, resized: Ranked | None) -> Any:
        while (kind := type(node)) is Ranked:
            if node.size == self._size and self._rank in node.values:
                node = node.values[self._rank]
            else:
                resized = node if resized is None or node.resize == "never" else resized
                node = node.first
        if kind is Fields or kind in MAPPINGS or (kind in SEQUENCES and not is_plain(node)):
            children = {
                key: self._index(child, join(path, key), resized) for key, child in entries(node)
            }
            node = remake(node, children)
            if kind is Fields:
                self._optional.update(join(path, key) for key in node.optional)
            self.entries[path] = Entry(path, node, resized)
        else:
            self.entries[path] = self.terminals[path] = Entry(path, node, resized)
        return node

    def is_optional(self, path: str) -> bool:
        """Say whether a path is inside a part that a target may lack."""
        while path and path not in self._optional:
            path = path.rpartition("/")[0]
        return bool(path)

    def child(self, parent: Entry, key: object, value: Any) -> Entry:
        path = join(parent.path, key)
        return self.entries.get(path) or Entry(path, value, parent.resized)

    def open_list(self, entry: Entry) -> None:
        """Have the items of a list of plain values count one by one."""
        if type(entry.value) in SEQUENCES and entry.path in self.terminals:
            del self.terminals[entry.path]
            for index, item in enumerate(entry.value):
                self._index(item, join(entry.path, index), entry.resized)
            self._by_loose_path = {}

    def find_loosely(self, path: str, tail: str = "") -> Entry | None:
        """Find a path whichever way its boundaries are spelt. `tail` settles a tie."""
        keys = path.split("/")
        for depth in range(len(keys)):
            if holder := self.terminals.get("/".join(keys[:depth])):
                self.open_list(holder)
        if not self._by_loose_path:
            for entry in self.entries.values():
                self._by_loose_path.setdefault(loosen_foreign(entry.path), []).append(entry)
        found = self._by_loose_path.get(loosen_foreign(path), [])
        if not found and (plain := self._updated(path)) != loosen(path):
            return self.find_loosely(plain)
        if len(found) > 1:
            found = [entry for entry in found if loosen(entry.path) == loosen(path)] or found
        exact = [entry for entry in found if entry.path.endswith(tail)]
        if len(found) > 1 and len(exact) != 1:
            raise ContractError(f"{path!r} is ambiguous: it names {listing(e.path for e in found)}")
        return next(iter(exact or found), None)

    def subtree(self, prefix: str) -> Any:
        """Give what is under a prefix, which may end inside dotted keys, or else ABSENT."""
        if entry := self.entries.get(prefix):
            return entry.value
        found = self._under(self.root, loosen(prefix)) or self._under_slashes(prefix)
        found = found or self._under(self.root, self._updated(prefix))
        if len(found) > 1:
            raise ContractError(f"the prefix {prefix!r} is ambiguous; give its exact path")
        return found[0] if found else ABSENT

    def loose_prefix(self, prefix: str) -> str:
        """Spell a prefix from `sources` as `loosen_foreign` spells the paths that are under it."""
        plain = self._updated(prefix)
        is_former = plain != loosen(prefix) and not self._under(self.root, loosen(prefix))
        return loosen_foreign(plain if is_former else prefix)

    def _updated(self, path: str) -> str:
        """Give the present spelling of a path that the first release had into a pickled object."""
        keys = [key for key in loosen(path).split("/") if key not in _PRIVATE_FIELDS]
        if "_values" in keys[:-1]:
            # It had the variables of an NNX `FlatState` by position.
            at = keys.index("_values")
            holder = self.entries.get("/".join(keys[:at]))
            notes = getattr(holder and holder.value, "notes", None) or {}
            by_position = {str(n): str(p) for n, p in enumerate(notes.get("flat_paths", ()))}
            if keys[at + 1] in by_position:
                keys[at : at + 2] = [loosen(by_position[keys[at + 1]])]
        return "/".join(keys)

    def _under_slashes(self, prefix: str) -> list[Any]:
        """Give `{"mlp": x}` for the prefix `layer_0` of `{"layer_0/mlp": x}`."""
        if self._split is None:
            has_slashes = any("%2F" in path for path in self.entries)
            self._split = _slashes_as_dots(self.root) if has_slashes else {}
        return self._under(self._split, loosen_foreign(prefix))

    def _under(self, node: Any, prefix: str) -> list[Any]:
        """Give each part of a tree that a loose prefix names.

        The prefix `a` also names the part `{"b": x}` of the flat `{"a.b": x}`.
        """
        if not prefix:
            return [node]
        if not isinstance(node, dict) and type(node) not in SEQUENCES:
            return []
        if id(node) not in self._keys:
            self._keys[id(node)] = _LooseKeys(node)
        keys = self._keys[id(node)]
        found = [
            part
            for name in prefixes_of(prefix)
            for key in keys.named.get(name, ())
            for part in self._under(node[key], prefix[len(name) + 1 :])
        ]
        depth = prefix.count("/") + 1
        dotted = Fields(
            {key.split(".", depth)[-1]: node[key] for key in keys.below.get(prefix, ())}
        )
        return [*found, dotted] if dotted else found


def _slashes_as_dots(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    dotted = {key.replace("/", ".") if type(key) is str else key: node[key] for key in node}
    return remake(node, {key: _slashes_as_dots(part) for key, part in dotted.items()})


class _LooseKeys:
    """The keys of one container: by their loose names, and by each prefix that ends at a dot."""

    def __init__(self, container: Any) -> None:
        self.named: dict[str, list[Any]] = {}
        self.below: dict[str, list[str]] = {}
        for key, _ in entries(container):
            if name := loosen(join("", key)):
                self.named.setdefault(name, []).append(key)
            if type(key) is str:
                for prefix in [*prefixes_of(name)][1:-1]:
                    self.below.setdefault(prefix, []).append(key)

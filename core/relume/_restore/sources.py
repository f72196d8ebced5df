"""The `sources` option: which saved path each target path is read from."""

from collections import defaultdict
from collections.abc import Mapping

from relume._data.errors import ContractError
from relume._data.paths import loosen, prefixes_of
from relume._data.patterns import Patterns
from relume._formats.saved_tree import Entry, SavedTree
from relume._live.node import Node
from relume._restore.options import SourcesOption


class Sources:
    """The option for the length of one restore, and the redirections that it has made so far.

    A function is asked once for each path, and only with `ask`: that is, of a node that is read
    as a whole, and not of the containers on the way to it.
    """

    def __init__(self, option: SourcesOption, saved: SavedTree, *, foreign: bool) -> None:
        self._saved, self._foreign = saved, foreign
        self._function = option if callable(option) else None
        self._prefixes = dict(option) if isinstance(option, Mapping) else {}
        if option is not None and not callable(option) and not isinstance(option, Mapping):
            raise TypeError("sources must be {target prefix: saved prefix}, or a function")
        if len({loosen(prefix) for prefix in self._prefixes}) < len(self._prefixes):
            raise ContractError(f"sources is ambiguous: two of {[*self._prefixes]} are one prefix")
        if any("*" in prefix for pair in self._prefixes.items() for prefix in pair):
            raise ContractError("sources takes prefixes, not globs; pass a function to do more")
        self.patterns = Patterns("sources", self._prefixes)
        self._below: defaultdict[str, list[str]] = defaultdict(list)
        for prefix, source in self._prefixes.items():
            for above in [*prefixes_of(loosen(prefix))][1:]:
                self._below[above].append(source)
        self._parts_of: defaultdict[str, set[str]] = defaultdict(set)
        """For each item of the target, the top-level saved keys that a function has made it of."""
        self._answers: dict[str, str | None] = {}
        self.in_use: set[str] = set()
        """The saved prefixes in which nothing may be left over."""
        self.redirected: dict[str, str] = {}
        """For the report: the source of each target prefix, or of each path under a function."""

    @property
    def opaque(self) -> bool:
        """Whether it is unknown which saved paths a target that is yet to be built will take."""
        return self._function is not None

    def wanted(self, path: str, *, ask: bool = True) -> tuple[str, str] | None:
        """Give a redirected path's saved path, and the tail that the two share."""
        if self._function:
            if ask and path not in self._answers:
                self._answers[path] = self._function(path, self._saved.terminals.keys())
            if (source := self._answers.get(path)) is None or source == path:
                return None
            self.redirected[path] = source
            self._infer_use(path, source)
            return source, source
        if not self._prefixes or (prefix := self.patterns.match(path)) is None:
            return None
        tail = self.patterns.tail(prefix, path)
        source = self.redirected[prefix] = self._prefixes[prefix].strip("/")
        self.in_use.add(source)
        return "/".join(filter(None, (source, tail))), tail

    def _infer_use(self, path: str, source: str) -> None:
        """A function names no prefix, so the whole of each saved item that it reads is in use.

        A bare set of weights has no items. It shows when one item of the target is put together
        from several top-level keys, as `model` from `layer0.weight` and `layer1.weight`.
        """
        item, is_inside_item, _ = path.partition("/")
        key, is_nested, _ = source.partition("/")
        self.in_use.add(key if is_nested else loosen(key).partition("/")[0])
        is_shallower = loosen(source).count("/") < loosen(path).count("/")
        if is_inside_item and (is_shallower or not is_nested):
            self._parts_of[item].add(key)
            if len(self._parts_of[item]) > 1:
                self.in_use.add("")

    def find(self, path: str, *, ask: bool = True) -> tuple[str, Entry | None]:
        """Give the saved path for a target path, and its entry if it has one."""
        if wanted := self.wanted(path, ask=ask):
            return wanted[0], self._saved.find_loosely(*wanted)
        return path, self.find_saved(path)

    def find_saved(self, path: str) -> Entry | None:
        entry = self._saved.entries.get(path)
        return self._saved.find_loosely(path) if entry is None and self._foreign else entry

    def reach_into(self, node: Node) -> bool:
        """Say whether a part of this node has a source of its own."""
        if self._function:
            return any(self.wanted(part.path) for part in node.walk() if part.children is None)
        return bool(self.below(node.path))

    def below(self, path: str) -> list[str]:
        """Give the saved prefixes of the target prefixes that are inside this path."""
        return self._below.get(loosen(path), []) if self._below else []

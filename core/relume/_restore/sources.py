"""The `sources` option: which saved path each target path is read from."""

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import Any

from relume._data.errors import ContractError
from relume._data.paths import join, loosen, prefixes_of
from relume._data.patterns import Patterns
from relume._data.record import Record
from relume._formats.reshaping.derived import derive
from relume._formats.reshaping.source import Source, saved_paths
from relume._formats.saved_tree import Entry, SavedTree
from relume._live.node import Node
from relume._restore.options import SourcesOption

_STRICTNESS = ("first", "ask", "never")


class Sources:
    """The option for the length of one restore, and the redirections that it has made so far.

    A function is asked once for each path, and only with `ask`: that is, of a node that is read
    as a whole, and not of the containers on the way to it.
    """

    def __init__(self, option: SourcesOption, saved: SavedTree, record: Record) -> None:
        self._saved, self._record = saved, record
        self._function = option if callable(option) else None
        given = option if isinstance(option, Mapping) else {}
        self._prefixes = {prefix: _simplest(prefix, source) for prefix, source in given.items()}
        if option is not None and not callable(option) and not isinstance(option, Mapping):
            raise TypeError("sources must be {target prefix: saved prefix}, or a function")
        if len({loosen(prefix) for prefix in self._prefixes}) < len(self._prefixes):
            raise ContractError(f"sources is ambiguous: two of {[*self._prefixes]} are one prefix")
        named = [path for source in self._prefixes.values() for path in saved_paths(source)]
        if any("*" in prefix for prefix in (*self._prefixes, *named)):
            raise ContractError("sources takes prefixes, not globs; pass a function to do more")
        self.patterns = Patterns("sources", self._prefixes)
        self._below: defaultdict[str, list[str]] = defaultdict(list)
        for prefix, source in self._prefixes.items():
            for above in [*prefixes_of(loosen(prefix))][1:]:
                self._below[above] += saved_paths(source)
        self._parts_of: defaultdict[str, set[str]] = defaultdict(set)
        """For each item of the target, the top-level saved keys that a function has made it of."""
        self._answers: dict[str, str | Source | None] = {}
        self._defaults: dict[str, tuple[str, str | Source]] = {}
        """By target path: the loose saved path that a layout stands in for, and its source."""
        self._derived: dict[Source, Entry] = {}
        self._taken: set[str] = set()
        self.may_derive = self.opaque or any(isinstance(s, Source) for s in self._prefixes.values())
        """Whether a `Source` with steps may turn up."""
        self.named: set[str] = set()
        """The saved paths and prefixes that targets have been redirected to."""
        self.in_use: set[str] = set()
        """The saved prefixes in which nothing may be left over."""
        self.redirected: dict[str, str] = {}
        """For the report: the source of each target prefix, or of each path under a function."""

    @property
    def opaque(self) -> bool:
        """Whether it is unknown which saved paths a target that is yet to be built will take."""
        return self._function is not None

    def wanted(self, path: str, *, ask: bool = True) -> tuple[str | Source, str] | None:
        """Give a redirected path's source, and the tail that the two share."""
        if self._function:
            if ask and path not in self._answers:
                answer = self._function(path, self._saved.terminals.keys())
                self._answers[path] = None if answer is None else _simplest(path, answer)
            if (source := self._answers.get(path)) is None or source == path:
                return None
            self._note(path, source)
            for saved_path in saved_paths(source):
                self._infer_use(path, saved_path)
            return source, source if isinstance(source, str) else ""
        if not self._prefixes or (prefix := self.patterns.match(path)) is None:
            return None
        tail = self.patterns.tail(prefix, path)
        source = self._prefixes[prefix]
        source = source.strip("/") if isinstance(source, str) else source
        self._note(prefix, source)
        self.in_use.update(saved_paths(source))
        if isinstance(source, Source):
            return source, tail
        return "/".join(filter(None, (source, tail))), tail

    def _note(self, target: str, source: str | Source) -> None:
        self.redirected[target] = str(source)
        self.named.update(saved_paths(source))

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

    def add_defaults(self, path: str, saved_path: str, sources: Mapping[Any, Source]) -> list[str]:
        """Have parts of one object read other leaves than their namesakes, and give their paths."""
        parts = []
        for name, source in sources.items():
            keys = name if isinstance(name, tuple) else (name,)
            part = reduce(join, keys, path)
            default = _simplest(part, source)
            self._defaults[part] = loosen(reduce(join, keys, saved_path)), default
            self.may_derive |= isinstance(default, Source)
            parts.append(part)
        return parts

    def takes_default(self, path: str, *, ask: bool = True) -> bool:
        """Say whether a layout has a source for a path, and the user has given it no other."""
        if path not in self._defaults:
            return False
        usual, _ = self._defaults[path]
        wanted = self.wanted(path, ask=ask)
        return wanted is None or loosen(str(wanted[0])) == usual

    def find(self, path: str, *, ask: bool = True) -> tuple[str, Entry | None]:
        """Give the saved path for a target path, and its entry if it has one."""
        wanted = self.wanted(path, ask=ask) if self._prefixes or self._function else None
        if self._defaults and self.takes_default(path, ask=ask):
            _, default = self._defaults[path]
            self._note(path, default)
            wanted = default, default if isinstance(default, str) else ""
        if not wanted:
            return path, self.find_saved(path)
        source, tail = wanted
        if isinstance(source, str):
            return source, self._saved.find_loosely(source, tail)
        if tail:
            raise ContractError(
                f"{source!r} makes one array, and is given for a prefix of this; give each leaf "
                "its own Source"
            )
        return self._derive(source)

    def _derive(self, source: Source) -> tuple[str, Entry | None]:
        """Give an entry with a derived leaf, or else the first path that the checkpoint lacks."""
        if source not in self._derived:
            paths = saved_paths(source)
            found = {p: entry for p in paths if (entry := self._saved.find_loosely(p, p))}
            self._taken.update(entry.path for entry in found.values())
            if lacking := [path for path in paths if path not in found]:
                return lacking[0], None
            leaf = derive(source, {p: entry.value for p, entry in found.items()}, self._record)
            resized = [entry.resized for entry in found.values() if entry.resized]
            strictest = max(resized, key=lambda r: _STRICTNESS.index(r.resize), default=None)
            self._derived[source] = Entry(leaf.path, leaf, strictest)
        return self._derived[source].path, self._derived[source]

    def newly_taken(self) -> set[str]:
        """Give the paths of the leaves that Sources have read since the last call."""
        taken, self._taken = self._taken, set()
        return taken

    def find_saved(self, path: str) -> Entry | None:
        entry = self._saved.entries.get(path)
        return self._saved.find_loosely(path) if entry is None and self._record.foreign else entry

    def reach_into(self, node: Node) -> bool:
        """Say whether a part of this node has a source of its own."""
        if self._function:
            return any(self.wanted(part.path) for part in node.walk() if part.children is None)
        return bool(self.below(node.path))

    def below(self, path: str) -> list[str]:
        """Give the saved prefixes of the target prefixes that are inside this path."""
        return self._below.get(loosen(path), []) if self._below else []


def _simplest(target: str, source: object) -> str | Source:
    """A `Source` with no steps is just its path."""
    if isinstance(source, Source):
        return saved_paths(source)[0] if source._operation == "leaf" else source
    if not isinstance(source, str):
        raise TypeError(f"the source of {target!r} must be a path or a Source, not {source!r}")
    return source

"""Finds the saved leaves that nothing takes."""

from collections.abc import Iterable, Sequence

import msgspec

from relume._data.paths import prefixes_of
from relume._formats.saved_tree import loosen_foreign
from relume._live.node import Node
from relume._restore.context import Context
from relume._restore.plan import Findings

Unbuilt = list[tuple[str, str]]
"""The path and the saved path of each Build that is yet to be called."""


class Leftovers:
    """The saved paths that the ranks have accounted for, in all rounds so far.

    Only the items that the target names, and the sources in use, must be taken in full.
    """

    def __init__(self, context: Context, target: Node) -> None:
        self._context = context
        self._taken: set[str] = set()
        self._taken_whole: set[str] = set()
        self._untold: list[Findings] = []
        """This rank's rounds since its last message."""
        self._items = [""]
        if isinstance(target.value, dict) and target.children is not None:
            self._items = [item.path for item in target.children.values()]

    def add(self, findings: Findings) -> None:
        self._taken |= findings.taken
        self._taken_whole |= findings.taken_whole
        self._untold.append(findings)

    def pass_over(self, paths: Iterable[str]) -> None:
        """Have paths that were reported once not come up again."""
        self._taken.update(paths)

    def message(self) -> bytes:
        """Give what is new on this rank. It is equal on ranks that took the same."""
        rounds, self._untold = self._untold, []
        paths = sorted(path for findings in rounds for path in findings.taken)
        subtrees = sorted(path for findings in rounds for path in findings.taken_whole)
        return msgspec.msgpack.encode([paths, subtrees])

    def hear(self, messages: Iterable[bytes]) -> None:
        for message in messages:
            paths, subtrees = msgspec.msgpack.decode(message)
            self._taken.update(paths)
            self._taken_whole.update(subtrees)

    def find(self, unbuilt: Unbuilt) -> list[str]:
        context, sources = self._context, self._context.sources
        untaken = [
            path
            for path, entry in context.saved.terminals.items()
            if path not in self._taken and entry.value is not None
        ]
        if not untaken:
            return []
        # A foreign file's names match the target's loosely. Those of sources always do.
        spelling = loosen_foreign if context.record.foreign else str
        taken_whole = set(map(spelling, self._taken_whole))
        items = {spelling(item) for item in self._items if not sources.wanted(item, ask=False)}
        prefixes = set(map(context.saved.loose_prefix, sources.in_use))
        awaited = self._awaited(unbuilt)

        def is_left(path: str) -> bool:
            loose = loosen_foreign(path)
            if _is_within(spelling(path), taken_whole) or _is_within(loose, awaited):
                return False
            is_in_use = _is_within(spelling(path), items) or _is_within(loose, prefixes)
            return is_in_use and context.keeping.keep.match(path) is None

        return [*filter(is_left, untaken)]

    def _awaited(self, unbuilt: Sequence[tuple[str, str]]) -> set[str]:
        """Give the saved prefixes that a Build may yet take."""
        below = self._context.sources.below
        return {
            loosen_foreign(prefix)
            for path, saved in unbuilt
            for prefix in (path, saved, *below(path))
        }


def _is_within(path: str, prefixes: set[str]) -> bool:
    return bool(prefixes) and not prefixes.isdisjoint(prefixes_of(path))

"""The `keep` and `on_resize` options: which nodes stay as they are."""

from collections.abc import Mapping
from typing import NamedTuple

from relume._data.patterns import Patterns
from relume._formats.saved_tree import Entry
from relume._live.node import Node
from relume._restore.options import Options, Policy
from relume._restore.plan import Resized


class Choice(NamedTuple):
    """Whether a node stays, and the change in the number of ranks that the user must settle."""

    stays: bool
    unsettled: Resized | None = None


_READ, _STAY = Choice(stays=False), Choice(stays=True)


class Keeping:
    """The patterns of the two options, for the length of one restore."""

    def __init__(self, options: Options) -> None:
        self._policy = options.on_resize
        self.keep = Patterns("keep", options.keep)
        by_pattern = self._policy if isinstance(self._policy, Mapping) else ()
        self.on_resize = Patterns("on_resize", by_pattern)
        self._has_patterns = bool(self.keep or self.on_resize)
        self.is_in_optional_part = False
        """The user never asked for such a part, so only a pattern gives it the first rank's."""

    def choose(self, node: Node, entry: Entry | None) -> Choice:
        if not self._has_patterns and (entry is None or entry.resized is None):
            return _READ
        # Matching comes first: a pattern is no typo just because the number of ranks is the same.
        pattern = self.on_resize.match(node.path) if self.on_resize else None
        if self.keep and self.keep.match(node.path) is not None:
            return _STAY
        if entry is None or entry.resized is None:
            return _READ
        saved = entry.resized
        if saved.resize == "never":
            return Choice(True, Resized(node.label, saved.size, has_remedy=False))
        policy = self._policy_for(pattern, default="first" if saved.resize == "first" else "error")
        if policy == "error":
            return Choice(True, Resized(node.label, saved.size, has_remedy=True))
        return _READ if policy == "first" else _STAY

    def _policy_for(self, pattern: str | None, default: Policy) -> Policy:
        if isinstance(self._policy, Mapping):
            return default if pattern is None else self._policy[pattern]
        is_unmeant = self._policy == "first" and self.is_in_optional_part
        return default if self._policy == "error" or is_unmeant else self._policy

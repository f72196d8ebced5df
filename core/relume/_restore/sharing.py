"""Notices an object that stands twice in a target, as after `ema = params`, and parts the two."""

from collections import deque
from typing import Any, NamedTuple

import msgspec

from relume._contracts.reconstruction import Stage
from relume._data.boxes import Box
from relume._data.digests import checksum
from relume._data.errors import ContractError
from relume._data.leaf import Leaf
from relume._data.values import MAPPINGS, shallow_copy
from relume._formats.codec import encode
from relume._formats.reader import Reader, read_boxes
from relume._formats.reshaping.derived import derivation_of
from relume._live.node import Node
from relume._live.objects import is_data_object
from relume._live.walk import Walk
from relume._plugins.roles import Branch

_ELEMENTS_AT_ONCE = 1 << 22


class Unique(NamedTuple):
    """A claim that is like no saved tree, and like another only if their reasons are equal."""

    reason: str


KEPT = Unique("it is kept")


def piecemeal(path: str) -> Unique:
    """The claim of a place whose parts may each come from anywhere."""
    return Unique(f"it is put together at {path}")


class Sharing:
    """What each object met so far is to become: its first claim, which is mostly a saved tree."""

    def __init__(self, reader: Reader, walk: Walk) -> None:
        self._reader, self._walk = reader, walk
        # Each entry holds its object, so that no other can take its ID.
        self._first: dict[int, tuple[object, Any]] = {}

    def unshared(self, node: Node, saved: Any) -> Node:
        """Give the node, or a copy's if its container stands twice and must hold two things."""
        value = node.value
        if self._is_container(node):
            if not self.claim(value, saved):
                return self._walk.in_place_of(node, shallow_copy(value))
        elif _loads_whole(node.branch) and not self.claim(value, saved, by_value=True):
            raise ContractError("it stands twice in the target, with two different states")
        return node

    def claim(self, value: object, saved: Any, *, by_value: bool = False) -> bool:
        """Claim an object for a saved tree. It fails if the object is to become something else.

        Leaves are the same if they are tied or, with `by_value`, if their data is equal.
        """
        _, first = self._first.setdefault(id(value), (value, saved))
        if first is saved:
            return True
        if type(first) is Unique or type(saved) is Unique:
            return type(first) is type(saved) and bool(first == saved)
        try:
            return self._signature(first, by_value) == self._signature(saved, by_value)
        except (TypeError, ValueError):
            # A foreign file may hold values that have no JSON form.
            return False

    def are_equal(self, one: Leaf, other: Leaf) -> bool:
        return one.shape == other.shape and self.content(one) == self.content(other)

    def content(self, leaf: Leaf) -> tuple[str, str]:
        """Give what is equal for leaves of one shape exactly when their data is."""
        owner = self._reader.record.owner(leaf)
        parts = Box.whole(leaf.shape).split(_ELEMENTS_AT_ONCE)
        values = (read_boxes(self._reader, [(owner, box)])[0] for box in parts)
        return str(leaf.dtype), leaf.fingerprint or checksum(values)

    def _is_container(self, node: Node) -> bool:
        """Say whether a copy may stand in. None may for a module, even if its class is a dict."""
        if not isinstance(node.value, dict | list | deque | set):
            return is_data_object(node.value)
        if type(node.value) in MAPPINGS:
            return True
        may_be_module = node.branch and not _loads_whole(node.branch)
        return not (may_be_module and self._walk.ask_frameworks(node.value))

    def _signature(self, saved: Any, by_value: bool) -> bytes:
        def identify(leaf: Leaf) -> dict[str, object]:
            if by_value or derivation_of(leaf):
                return {"leaf": self.content(leaf)}
            return {"leaf": self._reader.record.owner(leaf).name}

        return msgspec.json.encode(encode(saved, identify))


def _loads_whole(branch: Branch | None) -> bool:
    if branch is None:
        return False
    return branch.stage != Stage.MODEL or branch.replaced or branch.per_rank is not None

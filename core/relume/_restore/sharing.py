"""Notices an object that stands twice in a target, as after `ema = params`."""

from typing import Any

import msgspec

from relume._data.boxes import Box
from relume._data.digests import checksum
from relume._data.record import Leaf
from relume._formats.codec import encode
from relume._formats.reader import Reader, read_boxes
from relume._formats.saved_tree import ABSENT


class Sharing:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._first: dict[int, tuple[object, Any]] = {}

    def conflicts(self, value: object, saved: Any, *, by_value: bool = False) -> bool:
        """Say whether the object already takes something else. ABSENT means that it is kept.

        Leaves are the same if they are tied or, with `by_value`, if their data is equal.
        """
        first = self._first.setdefault(id(value), (value, saved))[1]
        if first is saved or first is ABSENT or saved is ABSENT:
            return first is not saved
        try:
            return self._signature(first, by_value) != self._signature(saved, by_value)
        except (TypeError, ValueError):
            # A foreign file may hold values that have no JSON form.
            return True

    def content(self, leaf: Leaf) -> tuple[str, str]:
        """Give what is equal for leaves of one shape exactly when their data is."""
        owner = self._reader.record.owner(leaf)
        parts = Box.whole(leaf.shape).split(1 << 22)
        values = (read_boxes(self._reader, [(owner, box)])[0] for box in parts)
        return str(leaf.dtype), leaf.fingerprint or checksum(values)

    def _signature(self, saved: Any, by_value: bool) -> bytes:
        def identify(node: Any, form: Any) -> Any:
            if type(node) is not Leaf:
                return form
            return self.content(node) if by_value else self._reader.record.owner(node).name

        return msgspec.json.encode(encode(saved, identify))

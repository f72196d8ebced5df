"""Leads from a failure to the bug."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import relume
from relume.plugin import Leaf, Reader
from relume_conformance._harness.compare import same
from relume_conformance._harness.errors import Difference, explain


def diagnose(error: BaseException, again: Callable[[], object]) -> str:
    """Explain a failure. A checksum says only that something is wrong, so go without and look."""
    if isinstance(error, relume.CorruptError):
        try:
            with mock.patch.object(Reader, "_require_saved", _require_only_a_fit):
                again()
        except Difference as difference:
            return f"{difference}\nwith checksums on, a user would get a CorruptError"
        except BaseException:
            pass
    return explain(error)


def _require_only_a_fit(reader: Reader, leaf: Leaf, values: Any, slabs: Iterable[object]) -> None:
    expected, found = f"{leaf.dtype}{[*leaf.shape]}", f"{values.dtype}{[*values.shape]}"
    same(expected, found, f"what is fetched for {leaf.name}")
    deque(slabs, maxlen=0)  # Going through them is what fills the caller's buffer.

"""Leads from a failure to the bug."""

from collections.abc import Callable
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
            with mock.patch.object(Reader, "_verified", _unverified):
                again()
        except Difference as difference:
            return f"{difference}\nwith checksums on, a user would get a CorruptError"
        except BaseException:
            pass
    return explain(error)


def _unverified(reader: Reader, leaf: Leaf, fetch: Callable[[Leaf], Any]) -> Any:
    values = fetch(leaf)
    expected, found = f"{leaf.dtype}{[*leaf.shape]}", f"{values.dtype}{[*values.shape]}"
    same(expected, found, f"what is fetched for {leaf.name}")
    return values

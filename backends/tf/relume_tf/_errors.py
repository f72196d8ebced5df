"""Words for messages, such as those in the errors of TensorFlow and HDF5."""

from collections.abc import Sequence
from typing import Any

_MOST_LISTED = 5


def first_line(error: Any) -> str:
    """Give the cause in one of TensorFlow's errors, safe to print."""
    # An operation's error starts with its node, as in "{{function_node Name}} the cause".
    _, _, message = str(getattr(error, "message", error)).rpartition("}} ")
    line, _, _ = message.partition("\n")
    return printable(line[:300])


def printable(text: str) -> str:
    """Escape all but plain ASCII, as `ascii` does, without its quotes."""
    return ascii(text)[1:-1]


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MOST_LISTED])
    return f"{shown} and {len(names) - _MOST_LISTED} more" if names[_MOST_LISTED:] else shown

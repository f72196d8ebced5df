"""Puts the errors of TensorFlow and HDF5 into words for relume's own."""

from typing import Any


def first_line(error: Any) -> str:
    """Give the cause in one of TensorFlow's errors, safe to print."""
    # An operation's error starts with its node, as in "{{function_node Name}} the cause".
    _, _, message = str(getattr(error, "message", error)).rpartition("}} ")
    line, _, _ = message.partition("\n")
    return printable(line[:300])


def printable(text: str) -> str:
    """Escape all but plain ASCII, as `ascii` does, without its quotes."""
    return ascii(text)[1:-1]

"""Puts TensorFlow's errors into words for relume's own."""

from typing import Any


def first_line(error: Any) -> str:
    """Give the cause in one of TensorFlow's errors, safe to print."""
    message = str(getattr(error, "message", error)).rpartition("}} ")[2]
    return ascii(message.partition("\n")[0][:300])[1:-1]

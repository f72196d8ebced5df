"""Turns the names that TensorFlow and Keras use into keys, alike for live objects and files."""

from collections import Counter

from relume.plugin import Keys


def keys_of(name: str) -> Keys:
    """Split a name. A number in it is a position, as in a live model's paths."""
    return tuple(map(key_of, name.split("/")))


def key_of(name: str) -> str | int:
    """Give "12" as the position 12. Other text stays text, as do "012" and very long numbers."""
    is_number = name.isascii() and name.isdigit() and len(name) < 19 and name == str(int(name))
    return int(name) if is_number else name


def without_underscores(names: list[str]) -> list[str]:
    """Drop leading underscores, which Keras adds and removes between releases, if none collide."""
    counts = Counter(name.lstrip("_") for name in names)
    return [name.lstrip("_") if counts[name.lstrip("_")] == 1 else name for name in names]

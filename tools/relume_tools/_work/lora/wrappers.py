"""Takes the wrappers of PEFT and NNX out of names.

In a wrapped model, `h.0.weight` is `base_model.model.h.0.base_layer.weight`.
"""

from collections.abc import Container

from relume.plugin import Keys
from relume_tools._state.names import Segments, segments, without_segments

NNX_WRAPPER = "base_module"
_PEFT_ROOT = ("base_model", "model")


def _root_end(path: Segments) -> int:
    """Give the position after `base_model.model`, or 0 if a path lacks it."""
    starts = [i for i in range(len(path) - 1) if path[i : i + 2] == _PEFT_ROOT]
    return starts[0] + 2 if starts else 0


def _wrapping(path: Segments) -> set[int]:
    """Give the places of the segments that PEFT's wrappers added to a name."""
    end = _root_end(path)
    added = {end - 2, end - 1} if end else set()
    for index, part in enumerate(path):
        if part in ("base_layer", "original_module"):
            added.add(index)
        elif part == "modules_to_save":
            added |= {index, index + 1}  # The adapter's name follows.
    return added


def plain(path: Segments) -> Segments:
    """Give the name that a weight had before PEFT wrapped its model."""
    added = _wrapping(path)
    return tuple(part for index, part in enumerate(path) if index not in added)


def inside_model(path: Segments) -> Segments:
    """Give a weight's plain name within the model that PEFT wrapped."""
    return plain(path[_root_end(path) :])


def plain_keys(keys: Keys) -> Keys:
    """Do as `plain` does, and keep the path nested or dotted as it is."""
    return without_segments(keys, _wrapping(segments(keys)))


def without_nnx_wrappers(keys: Keys, adapted: Container[Segments]) -> Keys:
    """Make `X/base_module/kernel` into `X/kernel`, wherever `X` is one of the `adapted` modules."""
    path = segments(keys)
    added = {i for i, part in enumerate(path) if part == NNX_WRAPPER and path[:i] in adapted}
    return without_segments(keys, added)

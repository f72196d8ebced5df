"""Compares trees by type, order and bits, which `==` does not."""

import dataclasses
import struct
from collections import defaultdict, deque
from pathlib import Path

import numpy as np


def portrait(tree):
    """Give a value that is equal for two trees only if they are exactly the same."""
    kind = type(tree)
    if isinstance(tree, np.ndarray | np.generic):
        return kind, tree.dtype, tree.shape, tree.tobytes()
    if isinstance(tree, float | complex):
        return kind, struct.pack("dd", tree.real, tree.imag)
    if isinstance(tree, dict):
        factory = tree.default_factory if isinstance(tree, defaultdict) else None
        return kind, factory, [(portrait(key), portrait(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple | deque):
        return kind, getattr(tree, "maxlen", None), [portrait(item) for item in tree]
    if isinstance(tree, set | frozenset):
        return kind, sorted(repr(portrait(item)) for item in tree)
    if dataclasses.is_dataclass(tree):
        return kind, [portrait(getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return kind, bytes(tree) if kind is bytearray else tree


def assert_exact(found, expected):
    assert portrait(found) == portrait(expected), f"{found!r} is not exactly {expected!r}"


def files_in(folder):
    """Give the content and time of change of everything under a folder."""
    return {
        str(entry.relative_to(folder)): entry.is_file()
        and (entry.read_bytes(), entry.stat().st_mtime_ns)
        for entry in Path(folder).rglob("*")
    }


def data_files(checkpoint):
    return sorted(Path(checkpoint).glob("[!.]*.safetensors"))


def flip_bit(file, position, bit=0):
    """Flip a bit of the byte at a position, which may count from the end."""
    with open(file, "r+b") as handle:
        handle.seek(position, 2 if position < 0 else 0)
        byte = handle.read(1)[0]
        handle.seek(-1, 1)
        handle.write(bytes([byte ^ 1 << bit]))


def damage(checkpoint, values):
    """Flip a bit where a checkpoint in the default format stores these values."""
    [(file, position)] = [
        (file, position)
        for file in data_files(checkpoint)
        if (position := file.read_bytes().find(values.tobytes())) >= 0
    ]
    flip_bit(file, position)
    return file

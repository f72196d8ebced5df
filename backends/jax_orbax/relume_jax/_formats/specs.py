"""The formats of Orbax, Flax and Equinox, and how to tell them without importing any."""

import re
from contextlib import closing
from typing import TYPE_CHECKING

from relume.plugin import FormatSpec, Location

if TYPE_CHECKING:
    from relume.foreign import Span

MANIFEST = "_RELUME_MANIFEST"
"""The one file that relume adds to an Orbax folder."""
TREE_METADATA = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
AGGREGATE = "checkpoint"
"""The msgpack file in which older releases of Orbax kept the tree and its small arrays."""
VERSION_1_MARK = "orbax.checkpoint"
UNFINISHED = ".orbax-checkpoint-tmp"
"""Orbax has this in a folder's name until it commits the folder."""

_ORBAX_MARKS = {MANIFEST, STEP_METADATA, VERSION_1_MARK, "manifest.ocdbt", "ocdbt.process_0"}

STEP_NAME = re.compile(r"(?:.*_)?([0-9]+)")
"""What a manager calls a step: its number, which may be padded and may follow a prefix."""

_MAP_BY_NAME = re.compile(
    rb"(?:[\x81-\x8f]|\xde..|\xdf....)(?:[\xa1-\xbf]|\xd9.)[^\x00-\x1f]", re.DOTALL
)
FLAX_ARRAY = re.compile(rb"(?:\xc7.|\xc8..|\xc9....|\xd8)\x01\x93", re.DOTALL)
"""How two msgpack values begin: a map whose first key is text, and an array of Flax."""

_NPY = b"\x93NUMPY"


def _is_eqx(location: Location) -> int:
    """One array alone is NumPy's own file, unless its name says otherwise."""
    head = location.head
    if head.startswith(b"{"):
        return 60 if b"}\n" + _NPY in head or location.name.endswith(".eqx") else 0
    if not head.startswith(_NPY):
        return 0
    return 60 if location.name.endswith(".eqx") or _has_second_array(location) else 0


def _has_second_array(location: Location) -> bool:
    from relume.foreign import Span, parsing, read_npy

    with closing(Span.open(location)) as file, parsing(location):
        return is_array_at(file, read_npy(file)[1])


def is_array_at(file: "Span", start: int) -> bool:
    """Say whether an array begins at a place, even one that is cut short or damaged there."""
    found = file.part(start, min(file.size - start, 32)).read()
    return bool(found) and (_NPY.startswith(found[: len(_NPY)]) or b"{'descr'" in found)


def _is_flax(location: Location) -> int:
    # Msgpack has no magic number, so any format that has one is surer.
    return 10 if _MAP_BY_NAME.match(location.head) or FLAX_ARRAY.match(location.head) else 0


def holds_tree(folder: Location) -> bool:
    """Say whether Orbax put a tree in this very folder, and not in folders inside it."""
    names = folder.names
    return TREE_METADATA in names or (AGGREGATE in names and _is_flax(folder / AGGREGATE) > 0)


def _is_orbax(location: Location) -> int:
    if not location.names:
        return 0
    if _ORBAX_MARKS & set(location.names) or holds_tree(location) or UNFINISHED in location.name:
        return 90
    return 50 if _is_unmarked_step(location) else 0


def _is_unmarked_step(folder: Location) -> bool:
    """Know an older manager's step by the trees in it, such as `x/default` or `100/params`."""
    is_numbered = folder.name.removeprefix("checkpoint_").isdigit()  # T5X's have that prefix.
    names = [name for name in folder.names if name == "default" or (is_numbered and name.isalpha())]
    items = [folder / name for name in names]
    return any(holds_tree(item) and STEP_METADATA not in item.names for item in items)


def _orbax_step(entry: Location) -> int | None:
    name = STEP_NAME.fullmatch(entry.name)
    if not name or entry.name.startswith("ocdbt.") or not _is_orbax(entry):
        return None
    # The items of one checkpoint may end in numbers too.
    marks = (entry.parent / mark for mark in (STEP_METADATA, TREE_METADATA, VERSION_1_MARK))
    return None if any(mark.size() is not None for mark in marks) else int(name[1])


def _flax_step(entry: Location) -> int | None:
    name = STEP_NAME.fullmatch(entry.name)
    return int(name[1]) if name and "_" in entry.name and _is_flax(entry) else None


FORMATS = (
    FormatSpec(
        name="orbax",
        factory="relume_jax._formats.orbax.format:OrbaxFormat",
        capabilities=frozenset({"write", "contract", "checksums", "sharded", "remote_read"}),
        requires=("jax", "orbax", "tensorstore"),
        extra="relume[jax]",
        recognise=_is_orbax,
        step_of=_orbax_step,
        is_debris=lambda location: UNFINISHED in location.name,
    ),
    FormatSpec(
        name="flax",
        factory="relume_jax._formats.flax:FlaxFormat",
        recognise=_is_flax,
        step_of=_flax_step,
        kit="relume_jax._kit:FlaxKit",
    ),
    FormatSpec(
        name="eqx",
        factory="relume_jax._formats.eqx.format:EqxFormat",
        capabilities=frozenset({"remote_read"}),
        recognise=_is_eqx,
        kit="relume_jax._formats.eqx.kit:EqxKit",
    ),
)

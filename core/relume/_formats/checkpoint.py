"""Reading a checkpoint with no target."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from relume._data.boxes import Box
from relume._data.collector import collecting
from relume._data.errors import CorruptError, NotFoundError, nearest
from relume._data.leaf import Leaf
from relume._data.paths import join
from relume._data.record import Ranked, Record, materialise, without_asides
from relume._data.values import IMMUTABLE, SEQUENCES, entries
from relume._formats.detect import format_to_read
from relume._formats.reader import Reader, bind_arrays, read_boxes
from relume._formats.reshaping.derived import DerivedReader, derive, require_one_dtype
from relume._formats.reshaping.source import Source, saved_paths
from relume._formats.saved_tree import ABSENT, SavedTree
from relume._formats.steps import newest_step
from relume._plugins import registry
from relume._storage.location import Location, PathLike

_DAMAGE_SHOWN = 100


class Checkpoint:
    """An open checkpoint, which reads arrays only when they are asked for.

    `relume.open` gives one. The function of a `Build` gets one that shows only its own part.
    """

    def __init__(self, path: str, format: str, reader: Reader, tree: Any) -> None:
        self.path = path
        """Where the checkpoint is."""
        self.format = format
        """The name of its format, such as `relume` or `torch`."""
        self.metadata: Any = reader.record.metadata
        """What was saved as `metadata=`."""
        self._reader, self._tree = reader, tree
        self._owns_reader = True

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}, {self.format}, {len(self.leaves)} leaves>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the checkpoint's files. Leaving a `with` block does so too."""
        if self._owns_reader:
            self._reader.close()

    def _part(self, tree: Any) -> Checkpoint:
        """Give a view for a `Build`. Closing it leaves the restore's files open."""
        part = Checkpoint(self.path, self.format, self._reader, tree)
        part._owns_reader = False
        return part

    @cached_property
    def leaves(self) -> dict[str, Leaf]:
        """Every array by path, as a `Leaf` without its data. A per-rank one is the first rank's."""
        return dict(_leaves(self._tree, ""))

    @cached_property
    def record(self) -> Record:
        """The whole checkpoint. Its leaves read on demand, and may be put in a state to save."""
        bind_arrays(self._reader)
        return self._reader.record

    @property
    def files(self) -> Mapping[str, bytes]:
        """What was saved as `files=`, by name. Each is read and verified when it is asked for."""
        return self._reader.files

    def read(self, prefix: str | Source = "") -> Any:
        """Give what is under a prefix, as NumPy arrays, plain values and built-in containers.

        A prefix is a path or the start of one, such as `model`. The default is everything. Tied
        weights are one array. An array that `omit=` left out stays a `Leaf`. A `Source` gives one
        array, and reads only what that needs: `read(Source("w")[:8])`.
        """
        if isinstance(prefix, Source):
            return self._read_source(prefix)
        tree = without_asides(self._subtree(prefix) if prefix else self._tree)
        record = self._reader.record
        owners = dict.fromkeys(record.owner(leaf) for _, leaf in _leaves(tree, None))
        wanted = [(leaf, Box.whole(leaf.shape)) for leaf in owners if not leaf.omitted]
        read = zip(wanted, read_boxes(self._reader, wanted), strict=True)
        arrays = {leaf: leaf.unpack(values) for (leaf, _), values in read}
        return materialise(tree, lambda leaf: arrays.get(record.owner(leaf), leaf))

    def _read_source(self, source: Source) -> Any:
        saved = {path: self._subtree(path) for path in saved_paths(source)}
        leaf = derive(source, saved, self._reader.record)
        require_one_dtype(leaf, "read each by itself")
        return read_boxes(DerivedReader(self._reader), [(leaf, Box.whole(leaf.shape))])[0]

    def _subtree(self, prefix: str) -> Any:
        if (tree := self._index.subtree(prefix)) is ABSENT:
            hint = nearest(prefix, self._index.entries)
            raise NotFoundError(f"{self.path} holds nothing under {prefix!r}{hint}")
        return tree

    @cached_property
    def _index(self) -> SavedTree:
        return SavedTree(self._tree)

    def verify(self, leaves: Iterable[Leaf] | None = None, *, files: bool = False) -> bool:
        """Read all the data, or that of these leaves, and raise `CorruptError` naming all damage.

        The result says whether the format had checksums to compare with. With `leaves`, the
        checkpoint's `files` are checked only if `files` is set.
        """
        record = self._reader.record
        files = files or (leaves is None and self._tree is record.tree)
        if leaves is None:
            leaves = record.stored if self._tree is record.tree else self.leaves.values()
        owners = dict.fromkeys(map(record.owner, leaves))
        found = self._reader.verify([leaf for leaf in owners if not leaf.omitted])
        if files:
            found = [*found, *self._reader.verify_files()]
        if damage := list(dict.fromkeys(found)):
            lines = damage[:_DAMAGE_SHOWN]
            if len(damage) > _DAMAGE_SHOWN:
                lines.append(f"and {len(damage) - _DAMAGE_SHOWN} more")
            raise CorruptError("\n".join(lines))
        return self._reader.checksummed


def _leaves(node: Any, path: str | None) -> Iterator[tuple[str, Leaf]]:
    """Give each leaf and its path. A caller that needs no paths passes None, which is faster."""
    if type(node) is Leaf:
        yield path or "", node
    elif type(node) is Ranked:
        yield from _leaves(node.first, path)
    elif isinstance(node, dict) or type(node) in SEQUENCES:
        for key, child in entries(node):
            if type(child) not in IMMUTABLE:
                yield from _leaves(child, None if path is None else join(path, key))


def open(path: PathLike, *, trust: bool = False) -> Checkpoint:
    """Open a checkpoint of any format, to look inside it or read a part.

    Args:
        path: A checkpoint, or a run's folder for its newest step.
        trust: Allow code that the file names to run, as unpickling does. Without it, none runs.

    Returns:
        A `Checkpoint`, which reads arrays when they are asked for. Close it, or use `with`.
    """
    location = newest_step(Location(path))
    spec = format_to_read(location)
    with collecting(False):
        reader = registry.implementation(spec).open(location, trust=trust)
    return Checkpoint(str(location), spec.name, reader, reader.record.tree)


def load(path: PathLike, *, trust: bool = False) -> Any:
    """Read a whole checkpoint as NumPy arrays, plain values and built-in containers.

    It needs no model to fill: a saved model comes back as a dict of its arrays. `path` and `trust`
    are as for `open`.
    """
    with collecting(False), open(path, trust=trust) as checkpoint:
        return checkpoint.read()

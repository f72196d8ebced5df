"""Writes an Orbax folder. Each rank stores its own chunks, and rank 0 joins and describes them."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from hashlib import file_digest
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from relume.foreign import warn_of_losses
from relume.plugin import Array, Box, Leaf, Location, Record, Team, spell
from relume_jax._formats.orbax import grain
from relume_jax._formats.orbax.adapt import Adapted, named_values
from relume_jax._formats.orbax.grid import Grid, agree_on_grids
from relume_jax._formats.orbax.items import (
    JSON_FILE,
    FolderLayout,
    Item,
    choose_layout,
    divide,
    json_files,
    whole_tree,
)
from relume_jax._formats.orbax.zarr import Writer, join_stores
from relume_jax._formats.specs import MANIFEST, STEP_METADATA, VERSION_1_MARK

Files = dict[str, tuple[int, str]]
"""The size and checksum of each file, by its path in the folder."""


class FolderWriter:
    """One save, as one rank sees it. All ranks make theirs together, which writes nothing."""

    def __init__(self, location: Location, record: Record, team: Team) -> None:
        self._record, self._team, self._began = record, team, time.time_ns()
        layout = choose_layout(location, record.tree) if team.rank == 0 else FolderLayout.TREE
        self._layout: FolderLayout = team.exchange("choosing the items", layout, FolderLayout)[0]
        self._grids = agree_on_grids(record, team)
        self._adapted = Adapted(record)
        self._items = divide(self._adapted.tree, self._layout)
        self._json = json_files(record, team.size) if self._layout is FolderLayout.NAMED else {}
        self.names: dict[str, str] = {}
        """The root's name for each stored leaf."""
        self._values = {item.folder: self._named_arrays(item) for item in self._items}
        # A leaf that has no place in Orbax's tree goes under a name that only the manifest knows.
        first = self._items[0]
        for number, leaf in enumerate(record.stored):
            if leaf.name not in self.names:
                name = f"{first.prefix}{MANIFEST}/{number}"
                self._values[first.folder][name] = leaf
                self.names[leaf.name] = first.root_name(name)

    def _named_arrays(self, item: Item) -> dict[str, Any]:
        values = {name: part for name, part in named_values(item.tree) if not isinstance(part, str)}
        for name, value in values.items():
            if isinstance(value, Leaf):
                self.names.setdefault(value.name, item.root_name(name))
        return values

    def warn(self) -> None:
        def paths(places: list[Any]) -> list[str]:
            return [spell(keys) for keys in places if not keys or keys[0] not in self._json]

        as_bytes = [leaf.path for leaf in self._record.stored if self._grids[leaf.name].as_bytes]
        losses = {
            "sees None for": paths(self._adapted.dropped),
            "sees only the bytes of": as_bytes,
            "has another name for": paths(self._adapted.renamed),
        }
        warn_of_losses(self._record, "Orbax", losses, per_rank=self._json)

    def write(self, folder: Path) -> Files | None:
        """Write this rank's part. Rank 0 goes on to finish the folder, and gets all its files."""
        stores = [self._write_arrays(folder / item.folder, item) for item in self._items]
        own = [store for store in stores if store] if self._team.size > 1 else []
        for path in (path for store in own for path in [*store.rglob("*"), store]):
            Location(path).sync()
        report = {name: facts for store in own for name, facts in _files(folder, store, {})}
        gathered = self._team.gather("written", [msgspec.msgpack.encode(report)])
        if self._team.rank != 0:
            return None
        known: Files = {}
        for (text,) in gathered:
            known |= msgspec.msgpack.decode(text, type=Files)
        self._join(folder, known)
        self._describe(folder)
        return known | dict(_files(folder, folder, known))

    def _write_arrays(self, folder: Path, item: Item) -> Path | None:
        """Write this rank's chunks of an item, and give their store, if there are any."""
        rank, is_shared = self._team.rank, self._team.size > 1
        store = folder / _store_of(rank) if is_shared else folder
        # No rank has a whole array to take a checksum of, so each chunk gets a CRC.
        writer, is_used = Writer(str(store), with_crcs=is_shared), False
        for name, value in self._values[item.folder].items():
            if isinstance(value, Leaf) and value.boxes and value.nbytes:
                assert value.array
                writer.write(name, value.array, value.boxes, self._grids[value.name])
            elif rank == 0 and not (isinstance(value, Leaf) and value.nbytes):
                array = _HostArray(value)
                writer.write(name, array, array.boxes, Grid.of(array))
            else:
                continue
            is_used = True
        writer.commit()
        return store if is_used else None

    def _join(self, folder: Path, of_ranks: Files) -> None:
        """Give each item an index of its ranks' stores, and the root one of the items."""
        for item in self._items:
            stores = [Path(item.folder, _store_of(rank)) for rank in range(self._team.size)]
            used = [store for store in stores if f"{store.as_posix()}/manifest.ocdbt" in of_ranks]
            join_stores(folder / item.folder, [(store.name, "", "") for store in used])
        if self._layout is not FolderLayout.TREE:
            stored = [item for item in self._items if self._values[item.folder]]
            join_stores(folder, [(item.folder, item.prefix, item.root_prefix) for item in stored])

    def _describe(self, folder: Path) -> None:
        # Only this needs Orbax and JAX, which are slow to import.
        from relume_jax._formats.orbax import describe as orbax

        orbax.describe(folder, whole_tree(self._adapted.tree), {"relume": MANIFEST})
        if self._layout is FolderLayout.TREE:
            self._mark_finished(folder, orbax.TREE_HANDLER)
            return
        handlers = {}
        for item in self._items:
            (folder / item.folder).mkdir(exist_ok=True)
            orbax.describe(folder / item.folder, item.tree)
            handlers[item.folder] = orbax.TREE_HANDLER
        files = dict(self._json)
        if (folder / orbax.KEYS_FOLDER).exists():
            # A manager takes every folder for an item, and fails on one that it cannot restore.
            files[orbax.KEYS_FOLDER] = {JSON_FILE: b"{}"}
        for name, contents in files.items():
            handlers[name] = orbax.JSON_HANDLER if JSON_FILE in contents else grain.HANDLER
            for file, data in contents.items():
                (folder / name / file).write_bytes(data)
        self._mark_finished(folder, handlers)
        # Without this mark, Orbax's version 1 would take the step for the lone tree at its root.
        (folder / VERSION_1_MARK).touch()

    def _mark_finished(self, folder: Path, handlers: str | dict[str, str]) -> None:
        """Write the files with which a Checkpointer commits a save."""
        step = {
            "item_handlers": handlers,
            "custom_metadata": {},
            "init_timestamp_nsecs": self._began,
            "commit_timestamp_nsecs": time.time_ns(),
        }
        text = json.dumps(step)
        # Metadata that JSON cannot hold is in the manifest alone.
        with suppress(TypeError, ValueError):
            text = json.dumps(step | {"custom_metadata": self._record.metadata})
        (folder / STEP_METADATA).write_text(text)
        (folder / "commit_success.txt").write_text("Checkpoint commit was successful")


def file_checksum(file: Location) -> str:
    with file.open() as stream:
        return str(file_digest(stream, xxh3_64).hexdigest())  # type: ignore[call-overload]


def _store_of(rank: int) -> str:
    return f"ocdbt.process_{rank}"


def _files(root: Path, folder: Path, known: Files) -> Iterator[tuple[str, tuple[int, str]]]:
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(root).as_posix()
        if name not in known and file.is_file():
            yield name, (file.stat().st_size, file_checksum(Location(file)))


class _HostArray(Array):
    """A number, a small NumPy array or a leaf with no elements, in the form that `Writer` takes."""

    def __init__(self, value: Any) -> None:
        is_leaf = isinstance(value, Leaf)
        values = np.empty(value.shape, value.dtype) if is_leaf else np.asarray(value)
        super().__init__(values.shape, values.dtype, values)

    def get(self, box: Box) -> NDArray[Any]:
        values: NDArray[Any] = self.value[box.slices()]
        return values

"""The folders of `torch.distributed.checkpoint`. One that relume writes has a manifest in it."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from numpy.typing import NDArray
from xxhash import xxh3_64

from relume import CorruptError, NotFoundError, UnsupportedError
from relume.foreign import SpanReader, file_in, parsing
from relume.plugin import (
    Box,
    Leaf,
    Location,
    Reader,
    Record,
    Team,
    decode_manifest,
    encode_manifest,
    foreign_record,
    materialise,
)
from relume_torch._formats.dcp.folder import DcpFolder
from relume_torch._formats.specs import DCP_METADATA, MANIFEST

_MARK = "relume"


class UnfinishedError(NotFoundError, CorruptError):
    """Data files with no metadata: a save that never finished, or a checkpoint that lost it."""


class _Storage(msgspec.Struct):
    """This format's part of the manifest."""

    save_id: str
    names: dict[str, str]
    """What DCP calls each stored leaf."""
    files: dict[str, str]
    """The checksum of each other file."""


class DcpFormat:
    """Reads any DCP folder without torch, and writes one from a single rank. It keeps no state."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        if (location / DCP_METADATA).size() is None:
            if f"__0{DCP_METADATA}" in location.names:
                raise UnsupportedError(
                    f"{location} was saved with use_collectives=False, so no file describes the "
                    "whole of it; load it with DCP, and save it again"
                )
            raise UnfinishedError(
                f"{location} has no {DCP_METADATA}: its save never finished, or a copy left that "
                "hidden file behind"
            )
        folder = DcpFolder(location)
        if _is_own(location, folder):
            return _OwnReader(location, folder)
        with parsing(location):
            reader = SpanReader(foreign_record(folder.tree(trust=trust)), folder)
        reader.checksummed = True
        return reader

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        from torch.distributed.checkpoint.filesystem import FileSystemWriter
        from torch.distributed.checkpoint.metadata import StorageMeta
        from torch.distributed.checkpoint.state_dict_saver import save

        from relume_torch._formats.torch.tensors import loadable, storage_errors, tensors_of

        class Writer(FileSystemWriter):
            """Marks the metadata as relume's, and leaves the staging path out of it."""

            def storage_meta(self) -> Any:
                return StorageMeta(location.name, self.save_id, modules=[_MARK])

        tensors = tensors_of(record)
        state, names = _for_dcp(record, lambda leaf: tensors[record.owner(leaf)], loadable)
        with location.staged(overwrite=False) as path:
            # Staging syncs the files. Copying ahead would start CUDA, for tensors on the host.
            writer = Writer(path, sync_files=False, per_thread_copy_ahead=0)
            with storage_errors(), warnings.catch_warnings(action="ignore"):
                save(state, storage_writer=writer, no_dist=True)
            files = {
                file.name: _checksum(Location(file))
                for file in Path(path).iterdir()
                if file.stat().st_size
            }
            manifest = encode_manifest(record, _Storage(writer.save_id, names, files))
            Path(path, MANIFEST).write_bytes(manifest)


def _is_own(location: Location, folder: DcpFolder) -> bool:
    """Say whether relume wrote the metadata.

    A manifest alone does not show that: DCP may have saved over relume's checkpoint, and left the
    manifest there. It counts only if it has the ID of the save that wrote the metadata.
    """
    about = folder.metadata.storage_meta or {}
    if about.get("modules") == [_MARK]:
        return True
    if MANIFEST not in location.names:
        return False
    quoted_id = ascii(about.get("save_id"))
    return quoted_id[1:-1].encode() in (location / MANIFEST).read()


def _for_dcp(
    record: Record, tensor_of: Callable[[Leaf], object], loadable: Callable[[Any], object]
) -> tuple[Any, dict[str, str]]:
    """Give a state whose flattened names are all different, and the name of each leaf."""
    names: dict[str, str] = {}
    taken: set[str] = set()

    def convert(node: Any, name: str) -> Any:
        if type(node) is Leaf:
            names[node.name] = name
            return tensor_of(node)
        if isinstance(node, dict):
            # DCP would drop an empty one, and then fail on the hole that it leaves in a list.
            return children(node.items(), f"{name}.") or None
        if not _is_flattened(node):
            return loadable(node)
        # DCP looks inside lists but not tuples, and names their items as it does those of dicts.
        items = children(enumerate(node), f"{name}.")
        was_renamed = any(key.endswith("~") for key in items)
        return items if was_renamed else list(items.values())

    def children(items: Iterable[tuple[Any, Any]], prefix: str) -> dict[str, Any]:
        """Convert a container's items. A key whose flattened name is taken gains a `~`."""
        made: dict[str, Any] = {}
        for key, child in items:
            text = str(key).encode(errors="backslashreplace").decode()
            while prefix + text in taken:
                text += "~"
            taken.add(prefix + text)
            made[text] = convert(child, prefix + text)
        return made

    tree = materialise(record.tree, lambda leaf: None if leaf.omitted else leaf)
    state = children(tree.items() if isinstance(tree, dict) else [("state", tree)], "")
    # The tree has the first rank's values only. Those of the other ranks go in at the top.
    others = [(leaf.name, leaf) for leaf in record.stored if leaf.name not in names]
    state |= children(others, "")
    return state, {leaf.name: names[leaf.name] for leaf in record.stored}


def _is_flattened(node: Any) -> bool:
    if isinstance(node, list | tuple | deque):
        return any(map(_is_flattened, node))
    return isinstance(node, dict | Leaf)


def _checksum(file: Location) -> str:
    digest = xxh3_64()
    with file.open() as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


class _OwnReader(Reader):
    """Reads a folder that relume wrote, by its manifest. It owns the folder until `close`."""

    def __init__(self, location: Location, folder: DcpFolder) -> None:
        self._location, self._folder = location, folder
        manifest = file_in(location, MANIFEST, folder.where)
        record, self._storage = decode_manifest(manifest.read(), manifest, _Storage)
        super().__init__(record, self._values, location)
        if damage := self._damage_to(DCP_METADATA):
            raise CorruptError(damage)
        with parsing(manifest):
            self._arrays = {
                leaf: folder.tensor(self._storage.names[leaf.name]) for leaf in record.stored
            }
            for leaf, array in self._arrays.items():
                if leaf.nbytes != Box.whole(array.shape).size * array.dtype.itemsize:
                    raise ValueError(f"{leaf.name} is not what was saved")

    def _damage_to(self, name: str) -> str | None:
        file = file_in(self._location, name, self._location / MANIFEST)
        if _checksum(file) == self._storage.files.get(name):
            return None
        return f"{file} is damaged: it is not what was saved; use another copy"

    def _values(self, leaf: Leaf) -> NDArray[Any]:
        array = self._arrays[leaf]
        try:
            values = array.get(Box.whole(array.shape))
        except (CorruptError, UnsupportedError) as error:
            raise CorruptError(f"{leaf.name}: {error}") from error
        return values.reshape(-1).view(leaf.dtype).reshape(leaf.shape)

    def verify(self, leaves: Sequence[Leaf]) -> list[str]:
        damage = super().verify(leaves)
        if len(leaves) == len(self._arrays):
            # DCP's own copies of the plain values and of tied tensors are in no leaf.
            damage += filter(None, map(self._damage_to, self._storage.files))
        return damage

    def close(self) -> None:
        super().close()
        self._folder.close()

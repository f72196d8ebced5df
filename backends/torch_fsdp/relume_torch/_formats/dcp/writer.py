"""Each rank writes its own chunks to a file of its own, and rank 0 then describes them all."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.storage import WriteResult

from relume.plugin import Box, Leaf, Location, Record
from relume_torch._formats.dcp.folder import file_checksum
from relume_torch._formats.dcp.items import Items
from relume_torch._formats.specs import DCP_MARK
from relume_torch._formats.torch.tensors import as_tensor, has_dtype, storage_errors
from relume_torch._private.dcp import storage_info


class _Written(msgspec.Struct, array_like=True):
    """Where one chunk is in its rank's file. A plain value has no box."""

    name: str
    box: Box | None
    offset: int
    length: int


class Share(msgspec.Struct, array_like=True):
    """What one rank has written. With no parts, it has made no file."""

    file: str
    parts: list[_Written]
    checksum: str = ""


def write_share(folder: Path, record: Record, items: Items, rank: int) -> Share:
    """Write one chunk at a time, each as an archive of `torch.save`."""
    share = Share(f"__{rank}_0.distcp", [])
    with (folder / share.file).open("xb") as file, storage_errors():
        for name, box, value in _contents(record, items, rank):
            offset = file.tell()
            torch.save(value, file)
            share.parts.append(_Written(name, box, offset, file.tell() - offset))
    written = Location(folder / share.file)
    if not share.parts:
        written.remove()
        return share
    written.sync()
    share.checksum = file_checksum(written)
    return share


def _contents(record: Record, items: Items, rank: int) -> Iterator[tuple[str, Box | None, Any]]:
    for name, item in items.by_name.items() if rank == 0 else ():
        if type(item.content) is not Leaf:
            yield name, None, item.content
    for leaf in record.stored:
        name = items.names[leaf.name]
        if leaf.nbytes:
            for box in leaf.boxes:
                assert leaf.array
                yield name, _as_stored(leaf, box), as_tensor(leaf, leaf.array.get(box))
        elif rank == 0:
            nothing = as_tensor(leaf, np.empty(leaf.shape, leaf.dtype))
            yield name, _as_stored(leaf, Box.whole(leaf.shape)), nothing


def _as_stored(leaf: Leaf, box: Box) -> Box:
    """An array of a dtype that torch lacks has one more axis, for the bytes of each value."""
    return box if has_dtype(leaf) else Box((*box.offset, 0), (*box.shape, leaf.dtype.itemsize))


def write_metadata(folder: Path, items: Items, shares: Sequence[Share]) -> str:
    """Write `.metadata`, and give the ID of the save. Tied names point at the same chunks."""
    parts: dict[str, list[tuple[str, _Written]]] = {}
    for share in shares:
        for part in share.parts:
            parts.setdefault(part.name, []).append((share.file, part))
    described: dict[str, Any] = {}
    results = []
    for name, (_, content) in items.by_name.items():
        is_tensor = type(content) is Leaf
        own = parts[items.names[content.name] if is_tensor else name]
        boxes = [part.box for _, part in own if part.box]
        described[name] = _tensor(content, boxes) if is_tensor else dcp.BytesStorageMetadata()
        for file, part in own:
            index = dcp.MetadataIndex(name, part.box.offset if part.box else None)
            place = storage_info(file, part.offset, part.length)
            results.append(WriteResult(index, part.length, place))
    keys = {name: item.keys for name, item in items.by_name.items()}
    # Staging syncs the files.
    writer = _Writer(folder, sync_files=False)
    with storage_errors():
        writer.finish(dcp.Metadata(described, planner_data=keys), [results])
    return str(writer.save_id)


def _tensor(leaf: Leaf, boxes: list[Box]) -> dcp.TensorStorageMetadata:
    return dcp.TensorStorageMetadata(
        dcp.TensorProperties(getattr(torch, leaf.dtype.name) if has_dtype(leaf) else torch.uint8),
        torch.Size(_as_stored(leaf, Box.whole(leaf.shape)).shape),
        [dcp.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)) for box in boxes],
    )


class _Writer(FileSystemWriter):
    """Marks the metadata as relume's, and leaves the staging path out of it."""

    def storage_meta(self) -> dcp.StorageMeta:
        return dcp.StorageMeta(Path(self.path).name, self.save_id, modules=[DCP_MARK])

"""Files that are as a format wrote them, but for a pickle that shows whether it was run."""

import gzip
import io
import pickle
import tarfile
import zipfile
from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class _Marker(NamedTuple):
    """Unpickling this makes a folder."""

    folder: Path

    def __reduce__(self) -> Any:
        return Path.mkdir, (self.folder,)


def with_code(data: bytes, marker: Path) -> Iterator[tuple[str, bytes]]:
    """Give a file's content with a pickle at each place that may take one, and say where."""
    planted = pickle.dumps(_Marker(marker))
    objects = np.empty(1, object)
    objects[0] = _Marker(marker)
    np.save(npy := io.BytesIO(), objects, allow_pickle=True)
    start = data.find(pickle.PROTO)  # The byte with which a pickle begins.
    yield "with a pickle inside", data[:start] + planted + data[start:]
    if (start := data.find(np.lib.format.MAGIC_PREFIX)) >= 0:
        yield "with an array of objects inside", data[:start] + npy.getvalue() + data[start:]
    for kind, member in (("a pickle", planted), ("an array of objects", npy.getvalue())):
        yield f"as {kind}", member
        for name, container in _with_member(data, member):
            yield f"with {kind} as {name}", container


def _with_member(data: bytes, member: bytes) -> Iterator[tuple[str, bytes]]:
    """Give a valid container for each member that can be replaced."""
    if data.startswith(b"\x1f\x8b"):
        yield "its content", gzip.compress(member)
    elif zipfile.is_zipfile(io.BytesIO(data)):
        source = zipfile.ZipFile(io.BytesIO(data))
        for name in source.namelist():
            yield name, _zip_with(source, data, name, member)
    elif data[257:262] == b"ustar":
        archive = tarfile.open(fileobj=io.BytesIO(data))
        for name in archive.getnames():
            yield name, _tar_with(archive, name, member)


def _zip_with(source: zipfile.ZipFile, data: bytes, name: str, member: bytes) -> bytes:
    stream = io.BytesIO()
    stream.write(data[: min(info.header_offset for info in source.infolist())])
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = source.comment
        for info in source.infolist():
            archive.writestr(copy(info), member if info.filename == name else source.read(info))
    return stream.getvalue()


def _tar_with(source: tarfile.TarFile, name: str, member: bytes) -> bytes:
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for info in map(copy, source.getmembers()):
            content = source.extractfile(info)
            if info.name == name:
                info.size, content = len(member), io.BytesIO(member)
            archive.addfile(info, content)
    return stream.getvalue()

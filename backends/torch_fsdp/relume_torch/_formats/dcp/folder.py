"""Reads any folder of `torch.distributed.checkpoint` by chunks, and runs none of its pickles."""

from functools import lru_cache, partial
from hashlib import file_digest
from io import BytesIO
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64

from relume import CorruptError, UnsupportedError
from relume.foreign import Call, ChunkedArray, Span, SpanArray, Unpickler, file_in, parsing
from relume.plugin import Box, Location
from relume_torch._formats.dcp.embedded import EmbeddedSafetensors
from relume_torch._formats.specs import DCP_METADATA
from relume_torch._formats.torch.archive import TensorArchives, read_archive
from relume_torch._formats.torch.rules import RULES, dtype_named, variant_named

_FILES_KEPT_OPEN = 64


class _Place(msgspec.Struct):
    """DCP's `_StorageInfo`: where the archive of one chunk or value is."""

    relative_path: str
    offset: int
    length: int
    transform_descriptors: list[str] | None = None


class _Chunk(msgspec.Struct):
    """DCP's `ChunkStorageMetadata`: one box of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class _Item(msgspec.Struct):
    """A tensor, or with no size any other value."""

    size: tuple[int, ...] | None = None
    chunks: list[_Chunk] = []
    properties: dict[str, Any] = {}


class _Metadata(msgspec.Struct):
    """The parts of DCP's `Metadata` that a reader needs."""

    state_dict_metadata: dict[str, _Item]
    storage_data: dict[Any, _Place]
    """By an item's name and its chunk's offset, which is None for a plain value."""
    planner_data: Any = None
    """The keys that each flattened name came from."""
    storage_meta: dict[str, Any] | None = None


def file_checksum(file: Location) -> str:
    with file.open() as stream:
        return str(file_digest(stream, xxh3_64).hexdigest())  # type: ignore[call-overload]


def _index(call: Call, unpickler: Unpickler) -> object:
    state = unpickler.read(call.state)
    return state["fqn"], state.get("offset")


class DcpFolder:
    """One folder's metadata, checked when it is opened, and its open data files until `close`."""

    def __init__(self, folder: Location) -> None:
        self.where = where = folder / DCP_METADATA

        @lru_cache(_FILES_KEPT_OPEN)
        def open_file(name: str) -> Span:
            return Span.open(file_in(folder, name, where))

        self._open_file = open_file
        self._tensors = TensorArchives()
        self._safetensors: dict[str, EmbeddedSafetensors] = {}
        """By the name of their file."""
        rules = RULES | {"torch.distributed.checkpoint.metadata:MetadataIndex": _index}
        with parsing(where):
            tree = Unpickler(Span.open(where), rules).load()
            self.metadata = msgspec.convert(tree, _Metadata)
            # A file that is missing or cut short shows now, before any target has changed.
            for place in sorted(self.metadata.storage_data.values(), key=lambda p: p.relative_path):
                self._span(place)

    def _span(self, place: _Place) -> Span:
        if place.transform_descriptors:
            raise UnsupportedError(
                f"{self.where} needs the extensions {place.transform_descriptors!a}; load it with "
                "DCP, and save it without them"
            )
        file = self._open_file(place.relative_path)
        with parsing(file.where):
            return file.part(place.offset, place.length)

    def _content(self, name: str, item: _Item, *, trust: bool) -> Any:
        offset = None
        if item.size is not None:
            try:
                return self.tensor(name)
            except UnsupportedError:
                if len(item.chunks) != 1:
                    raise
            # A dtype that NumPy lacks, such as a quantised one, is read as in a `.pt` file.
            offset = item.chunks[0].offsets
        return read_archive(self._span(self.metadata.storage_data[name, offset]), trust=trust).tree

    def tensor(self, name: str) -> ChunkedArray:
        item = self.metadata.state_dict_metadata[name]
        kind = item.properties.get("dtype") or item.properties["state"][0]
        dtype = dtype_named(kind, self.where)
        chunks = [Box(chunk.offsets, chunk.sizes) for chunk in item.chunks if 0 not in chunk.sizes]
        for chunk in chunks:
            place = self.metadata.storage_data[name, chunk.offset]
            if chunk.size * dtype.itemsize > place.length:
                raise ValueError(f"a chunk of {name!r} is larger than its data")
            # An archive of torch's is always longer than its tensor.
            if chunk.size * dtype.itemsize == place.length:
                self._add_safetensors(place)
        array = ChunkedArray(item.size or (), dtype, chunks, partial(self._chunk, name, dtype))
        array.framework, array.variant = "torch", variant_named(kind)
        return array

    @property
    def has_checksums(self) -> bool:
        """Whether all the tensors that have been listed so far have CRCs."""
        return not self._safetensors

    def _add_safetensors(self, place: _Place) -> None:
        if place.relative_path not in self._safetensors:
            file = self._open_file(place.relative_path)
            self._safetensors[place.relative_path] = EmbeddedSafetensors(file, place.offset)

    def _chunk(self, name: str, dtype: np.dtype[Any], box: Box) -> SpanArray:
        place = self.metadata.storage_data[name, box.offset]
        if embedded := self._safetensors.get(place.relative_path):
            return embedded.chunk(self._open_file(place.relative_path), name, box, dtype)
        array = self._tensors.read(self._span(place), (box.shape, dtype))
        if type(array) is np.ndarray:  # A conjugate view has been worked out in memory.
            array = SpanArray(Span.of(BytesIO(array.tobytes()), name), array.shape, array.dtype)
        if type(array) is not SpanArray or (array.shape, array.dtype) != (box.shape, dtype):
            raise CorruptError(f"a chunk of {name!a} is not what {self.where} says that it is")
        return array

    def tree(self, *, trust: bool) -> dict[Any, Any]:
        """Nest the items as they were before DCP flattened them."""
        paths = self.metadata.planner_data if isinstance(self.metadata.planner_data, dict) else {}
        root: dict[Any, Any] = {}
        with parsing(self.where):
            for name, item in self.metadata.state_dict_metadata.items():
                *parents, last = paths.get(name, [name])
                if len(parents) > 100:
                    raise UnsupportedError(f"{self.where} is nested over 100 levels deep")
                node = root
                for key in parents:
                    node = node.setdefault(key, _Nest())
                if last in node:
                    raise ValueError(f"it holds {name!r} twice")
                node[last] = self._content(name, item, trust=trust)
        return {key: _with_lists(child) for key, child in root.items()}

    def close(self) -> None:
        self._open_file.cache_clear()


class _Nest(dict[Any, Any]):
    """A container that DCP flattened. Its keys are numbers only if it was a list."""


def _with_lists(node: Any) -> Any:
    if type(node) is not _Nest:
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    is_list = children.keys() == set(range(len(children)))
    return [children[index] for index in range(len(children))] if is_list else children

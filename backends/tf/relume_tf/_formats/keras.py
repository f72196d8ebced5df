"""Keras's own files: .keras, .weights.h5 and its shards. Only the arrays are read."""

import errno
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from relume import CorruptError, UnsupportedError
from relume.plugin import (
    Array,
    Box,
    Keys,
    Leaf,
    Location,
    Reader,
    Record,
    Team,
    dig,
    foreign_record,
)
from relume_tf._errors import printable
from relume_tf._formats.names import tree_of, with_optimizer_noted
from relume_tf._formats.specs import HDF5, KERAS_WEIGHTS, ZIP
from relume_tf._names import keys_of

_CONFIG = "config.json"
_BEST_COMPRESSION = 1100
"""Deflate shrinks data by less than this factor, so a dataset that claims more is damaged."""
_READ_FAILURES = (
    OSError,
    RuntimeError,
    ValueError,
    TypeError,
    LookupError,
    EOFError,
    OverflowError,
    zipfile.BadZipFile,
    zlib.error,
)


class KerasFormat:
    """Reads the weights in Keras's files with h5py alone. It cannot write them."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        with ExitStack() as files, _reading(location):
            return _KerasReader(location, files)

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        raise UnsupportedError("the format 'keras' cannot be written; use model.save")


@contextmanager
def _reading(where: object) -> Iterator[None]:
    try:
        yield
    except _READ_FAILURES as error:
        # HDF5 reports damage as an OSError with no number, or seeks to an impossible place.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = printable(str(error)[:200])
        raise CorruptError(f"{where} is damaged: {cause}; use another copy") from error


class _KerasReader(Reader):
    """Owns the open files until `close`. It checks an archive's CRC once, before the first read."""

    def __init__(self, location: Location, files: ExitStack) -> None:
        self._location = location
        self._unverified: zipfile.ZipFile | None = None
        metadata, config = {}, None
        if location.head.startswith(ZIP):
            archive = self._unverified = files.enter_context(zipfile.ZipFile(location.path))
            metadata = dict(json.loads(archive.read("metadata.json")))
            if _CONFIG in archive.namelist():
                config = archive.read(_CONFIG)
            sources: list[Any] = [files.enter_context(archive.open(KERAS_WEIGHTS))]
        else:
            sources = [files.enter_context(file.open()) for file in _weights_files(location)]
            if _CONFIG in location.names:
                config = (location / _CONFIG).read()
        values: list[tuple[Keys, object]] = []
        optimizers: dict[Keys, dict[str, Any]] = {}
        for source in sources:
            file = files.enter_context(h5py.File(source, "r"))
            datasets = _datasets(file, location)
            values += datasets
            optimizers |= _optimizers(file, [keys for keys, _ in datasets])
        if config and ("optimizer",) in optimizers:
            optimizers["optimizer",] |= _compiled_optimizer(json.loads(config))
        tree = tree_of(values, location)
        for keys, recorded in optimizers.items():
            tree = with_optimizer_noted(tree, keys, recorded)
        super().__init__(foreign_record(tree, metadata))
        self.checksummed = self._unverified is not None
        self._files = files.pop_all()

    def probe(self, wanted: Sequence[tuple[Leaf, Box]]) -> None:
        # An archive has one CRC for all the weights, which reading a part of them does not check.
        if wanted and self._unverified:
            with _reading(self._location):
                if (name := self._unverified.testzip()) is not None:
                    raise ValueError(f"the CRC of {name} does not match")
            self._unverified = None

    def close(self) -> None:
        self._files.close()


def _weights_files(location: Location) -> list[Location]:
    if location.names:
        return [location / KERAS_WEIGHTS]
    if location.head.startswith(HDF5):
        return [location]
    # It is an index, which gives each layer the name of its shard, or a list of such names.
    names: set[str] = set()
    for shards in dict(json.loads(location.read())["weight_map"]).values():
        names.update([shards] if isinstance(shards, str) else shards)
    if absent := names - set(location.parent.names):
        raise ValueError(f"its shard {min(absent)} is not beside it")
    return [location.parent / name for name in sorted(names)]


def _datasets(file: Any, where: Location) -> list[tuple[Keys, object]]:
    values: list[tuple[Keys, object]] = []

    def add(name: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset) or node.shape is None:
            return
        if node.external or node.is_virtual:
            raise UnsupportedError(f"{where} keeps {name!a} in another file, which is not read")
        if node.nbytes > node.id.get_storage_size() * (_BEST_COMPRESSION if node.chunks else 1):
            raise ValueError(f"{name} is larger than its data")
        if node.dtype.kind in "OS":
            values.append((keys_of(name), np.array(node[()], object).tolist()))
        else:
            values.append((keys_of(name), _Dataset(node, f"{where}, at {name!a},")))

    # It follows no link to another file.
    file.visititems(add)
    return values


def _optimizers(file: Any, datasets: list[Keys]) -> dict[Keys, dict[str, Any]]:
    """Give the name of each optimizer that `compile` attached, by its path."""
    groups = [keys[:-1] for keys in datasets if keys[-3:] == ("optimizer", "vars", 0)]
    return {
        keys[:-1]: {"name": str(file["/".join(map(str, keys))].attrs.get("name", ""))}
        for keys in groups
    }


def _compiled_optimizer(model: Any) -> dict[str, Any]:
    """Give what a model's config says of its optimizer, and of the layers that did not train."""
    recorded: dict[str, Any] = {"frozen": [*_frozen_layers(model, [])]}
    optimizer = dig(model, ("compile_config", "optimizer"))
    if isinstance(optimizer, dict):
        recorded["serialized"] = optimizer
    elif isinstance(optimizer, str):
        recorded["name"] = optimizer
    return recorded


def _frozen_layers(layer: Any, path: list[object]) -> Iterator[list[object]]:
    if dig(layer, ("config", "trainable")) is False:
        yield path
    elif dig(layer, ("class_name",)) in ("Sequential", "Functional"):
        entries = dig(layer, ("config", "layers"), ())
        # A model's `layers` has no bare operations, and a Sequential's has no input.
        has_input = layer["class_name"] == "Functional"
        layers = [
            entry
            for entry in entries
            if dig(entry, ("config", "trainable")) is not None
            or (has_input and dig(entry, ("class_name",)) == "InputLayer")
        ]
        for index, entry in enumerate(layers):
            yield from _frozen_layers(entry, [*path, "layers", index])


class _Dataset(Array):
    """An array in an open HDF5 file. Its values are read on demand."""

    def __init__(self, node: Any, where: str) -> None:
        is_bfloat16 = node.attrs.get("dtype") == "bfloat16"
        super().__init__(node.shape, np.dtype(ml_dtypes.bfloat16) if is_bfloat16 else node.dtype)
        self._node, self._where = node, where

    def get(self, box: Box) -> NDArray[Any]:
        with _reading(self._where):
            return np.asarray(self._node[box.slices()]).view(self.dtype)

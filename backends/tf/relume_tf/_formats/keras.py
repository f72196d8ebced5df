"""Keras's own files: .keras, .weights.h5 and its shards. Only the arrays are read."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import IO, Any

import h5py

from relume import UnsupportedError
from relume.foreign import Span, Zip
from relume.plugin import (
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
from relume_tf._formats.hdf5 import list_datasets, reading
from relume_tf._formats.names import tree_of, with_optimizer_noted
from relume_tf._formats.specs import HDF5, KERAS_WEIGHTS, ZIP

_CONFIG, _METADATA = "config.json", "metadata.json"
_ENCRYPTED = 1


class KerasFormat:
    """Reads the weights in Keras's files with h5py alone. It cannot write them."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        with ExitStack() as files, reading(location):
            return _KerasReader(location, files)

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        raise UnsupportedError("the format 'keras' cannot be written; use model.save")


class _KerasReader(Reader):
    """Owns the open files until `close`. It checks an archive's CRC once, before the first read."""

    def __init__(self, location: Location, files: ExitStack) -> None:
        self._location = location
        self._unverified: zipfile.ZipFile | None = None
        metadata, config = {}, None
        if location.head.startswith(ZIP):
            archive = self._unverified = files.enter_context(zipfile.ZipFile(location.path))
            _require_keras_archive(archive, location)
            metadata = dict(json.loads(archive.read(_METADATA)))
            if _CONFIG in archive.namelist():
                config = archive.read(_CONFIG)
            sources: list[Any] = [_weights_member(location, archive, files)]
        else:
            sources = [files.enter_context(file.open()) for file in _weights_files(location)]
            if _CONFIG in location.names:
                config = (location / _CONFIG).read()
        values: list[tuple[Keys, object]] = []
        optimizers: dict[Keys, dict[str, Any]] = {}
        for source in sources:
            file = files.enter_context(h5py.File(source, "r"))
            datasets = list_datasets(file, location)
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
        super().probe(wanted)
        # An archive has one CRC for all the weights, which reading a part of them does not check.
        if wanted and self._unverified:
            with reading(self._location):
                if (name := self._unverified.testzip()) is not None:
                    raise ValueError(f"the CRC of {name} does not match")
            self._unverified = None

    def close(self) -> None:
        self._files.close()


def _require_keras_archive(archive: zipfile.ZipFile, where: Location) -> None:
    if any(entry.flag_bits & _ENCRYPTED for entry in archive.infolist()):
        raise UnsupportedError(f"{where} is encrypted; unpack it, and name the folder")
    if {_METADATA, KERAS_WEIGHTS} <= set(archive.namelist()):
        return
    if (name := archive.testzip()) is not None:
        raise ValueError(f"its member {name} is not what its list says")
    raise UnsupportedError(
        f"{where} is a zip archive without the {KERAS_WEIGHTS} and {_METADATA} that Keras puts "
        "at the top of one; unpack it, and name the checkpoint inside"
    )


def _weights_member(location: Location, archive: zipfile.ZipFile, files: ExitStack) -> IO[bytes]:
    entry = archive.getinfo(KERAS_WEIGHTS)
    if entry.compress_type != zipfile.ZIP_STORED:
        return files.enter_context(archive.open(entry))
    # zipfile seeks by reading before Python 3.12, and to the wrong place in early 3.12 and 3.13.
    file = files.enter_context(closing(Span.open(location)))
    return file.part(Zip(file).start_of(entry), entry.file_size).stream()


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

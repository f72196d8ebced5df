"""The files of `torch.save`. Reading them needs no torch.

One that relume writes has a manifest as one more record in its zip. torch ignores it, and it
brings back the plain values that torch's safe load would refuse.
"""

from typing import Any
from zipfile import ZipFile

from relume import UnsupportedError
from relume.foreign import Span, SpanArray, SpanReader, file_in, loose_record, parsing, read_shards
from relume.plugin import (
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
from relume_torch._formats import INDEX_SUFFIX, main_file
from relume_torch._formats._archive import MANIFEST, Archive, read_archive


class TorchFormat:
    def open(self, location: Location, *, trust: bool) -> Reader:
        if name := main_file(location):
            location = file_in(location, name, location)
        files: list[Span] = []
        archives: list[Archive] = []

        def read(file: Location) -> Any:
            files.append(Span.open(file))
            archives.append(read_archive(files[-1], trust=trust))
            return archives[-1].tree

        if location.name.endswith(INDEX_SUFFIX):
            tree, manifest = read_shards(location, read), None
        else:
            tree, manifest = read(location), archives[0].manifest
        with parsing(location):
            record = foreign_record(tree) if manifest is None else _own(manifest, tree, location)
        reader = SpanReader(record, *files)
        reader.checksummed = all(archive.has_checksums for archive in archives)
        return reader

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        try:
            import torch
        except ImportError as error:
            raise UnsupportedError("writing 'torch' needs torch; install relume[torch]") from error
        from relume_torch._formats._tensors import has_dtype, loadable, storage_errors, tensors_of

        shown = set(in_order := _leaves(record))
        for leaf in record.leaves.values():
            if leaf not in shown or not has_dtype(leaf):
                what = f"is {leaf.variant or leaf.dtype}" if leaf in shown else "differs by rank"
                raise UnsupportedError(
                    f"{leaf.path} {what}, which a .pt file cannot keep; use the default format"
                )
        tensors = tensors_of(record)
        tree = loadable(materialise(record.tree, lambda leaf: tensors[record.owner(leaf)]))
        if len(_instances(tree, torch.Tensor)) != len(in_order):
            raise UnsupportedError("two keys of one dict are the same to torch; make them text")
        with location.staged(overwrite=overwrite) as path:
            with open(path, "wb") as file, storage_errors():
                torch.save(tree, file)
            with ZipFile(path, "a") as archive:
                archive.comment = MANIFEST.encode()
                archive.writestr(f"archive/{MANIFEST}", encode_manifest(record, checksums=False))


def _own(manifest: bytes, tree: Any, location: Location) -> Record:
    record, _ = decode_manifest(manifest, location)
    for leaf, array in zip(_leaves(record), _instances(tree, SpanArray), strict=True):
        if (leaf.shape, leaf.dtype) != (array.shape, array.dtype):
            raise ValueError(f"{leaf.path} is not what was saved")
        leaf.array, array.storage = array, record.owner(leaf)
    if any(leaf.array is None for leaf in record.leaves.values()):
        raise ValueError("it lacks some of its arrays")
    return loose_record(record)


def _leaves(record: Record) -> list[Leaf]:
    leaves: list[Leaf] = []
    materialise(record.tree, leaves.append)
    return leaves


def _instances(tree: Any, kind: type) -> list[Any]:
    if isinstance(tree, dict | list | tuple):
        children = tree.values() if isinstance(tree, dict) else tree
        return [found for child in children for found in _instances(child, kind)]
    return [tree] if isinstance(tree, kind) else []

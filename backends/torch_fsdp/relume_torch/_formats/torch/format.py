"""The files of `torch.save`. Reading them needs no torch.

One that relume writes has a manifest as one more record in its zip. torch ignores it, and it
brings back the plain values that torch's safe load would refuse, and the IDs of optimizers' state.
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
from relume_torch._formats.specs import INDEX_SUFFIX, MANIFEST, main_file
from relume_torch._formats.torch.archive import Archive, read_archive
from relume_torch._formats.torch.optimizers import with_torch_optimizers
from relume_torch._formats.torch.versions import set_aside, with_versions


class TorchFormat:
    """Reads and writes `.pt` files, and reads Hugging Face's folders of them. It keeps no state."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        if name := main_file(location):
            location = file_in(location, name, location)
        files: list[Span] = []
        archives: list[Archive] = []

        def read(file: Location) -> Any:
            span = Span.open(file)
            files.append(span)
            archive = read_archive(span, trust=trust)
            archives.append(archive)
            return archive.tree

        if location.name.endswith(INDEX_SUFFIX):
            tree, manifest = read_shards(location, read), None
        else:
            tree = read(location)
            manifest = archives[0].manifest
        with parsing(location):
            if manifest is None:
                record = foreign_record(tree)
            else:
                record = _own_record(manifest, tree, location)
        reader = SpanReader(record, *files)
        reader.checksummed = all(archive.has_checksums for archive in archives)
        return reader

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        try:
            import torch
        except ImportError as error:
            raise UnsupportedError("writing 'torch' needs torch; install relume[torch]") from error
        from relume_torch._formats.torch.tensors import (
            has_dtype,
            loadable,
            storage_errors,
            tensors_of,
        )

        # The tree that torch sees has the first rank's values only.
        shown: set[Leaf] = set()
        materialise(record.tree, shown.add)
        for leaf in record.leaves.values():
            if leaf not in shown or not has_dtype(leaf):
                what = f"is {leaf.variant or leaf.dtype}" if leaf in shown else "differs by rank"
                raise UnsupportedError(
                    f"{leaf.path} {what}, which a .pt file cannot keep; use the default format"
                )
        tensors = tensors_of(record)
        tree = loadable(materialise(record.tree, lambda leaf: tensors[record.owner(leaf)]))
        tree = with_torch_optimizers(
            with_versions(tree, materialise(record.tree, lambda leaf: leaf))
        )
        name_of = {id(tensor): leaf.name for leaf, tensor in tensors.items()}
        names = [name_of[id(tensor)] for tensor in _instances(tree, torch.Tensor)]
        if len(names) < len(shown):
            raise UnsupportedError("two keys of one dict are the same to torch; make them text")
        manifest = encode_manifest(record, names, checksums=False)
        with location.staged(overwrite=overwrite) as path:
            with open(path, "wb") as file, storage_errors():
                torch.save(tree, file)
            with ZipFile(path, "a") as archive:
                archive.comment = MANIFEST.encode()
                archive.writestr(f"archive/{MANIFEST}", manifest)


def _own_record(manifest: bytes, tree: Any, location: Location) -> Record:
    """The manifest names the stored leaf of each tensor in the file, in order."""
    record, names = decode_manifest(manifest, location, list[str])
    arrays = dict(zip(names, _instances(tree, SpanArray), strict=True))
    for leaf in record.leaves.values():
        array = arrays[record.owner(leaf).name]
        if (leaf.shape, leaf.dtype) != (array.shape, array.dtype):
            raise ValueError(f"{leaf.path} is not what was saved")
        leaf.array, array.storage = array, record.owner(leaf)
    return loose_record(record)


def _instances(tree: Any, kind: type) -> list[Any]:
    if isinstance(tree, dict | list | tuple):
        children = [*tree.values(), set_aside(tree)] if isinstance(tree, dict) else tree
        return [found for child in children for found in _instances(child, kind)]
    return [tree] if isinstance(tree, kind) else []

"""TensorFlow's checkpoints. relume writes one in a folder, with its manifest as a tensor."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray

from relume import CorruptError, ExistsError, NotFoundError, UnsupportedError
from relume.plugin import (
    Array,
    Box,
    Keys,
    Leaf,
    Location,
    Reader,
    Record,
    Team,
    decode_manifest,
    encode_manifest,
    foreign_record,
    spell,
)
from relume_tf._errors import first_line
from relume_tf._formats.names import tree_of
from relume_tf._formats.specs import prefixes
from relume_tf._formats.tf.graph import GRAPH_KEY, read_graph, tensor_key, write_graph
from relume_tf._names import keys_of

_PREFIX = "relume-arrays"
_MANIFEST_KEY = "_RELUME_MANIFEST"
_POINTER = f'model_checkpoint_path: "{_PREFIX}"\nall_model_checkpoint_paths: "{_PREFIX}"\n'.encode()
_SHARD_BYTES = 64 << 20
_STORAGE_FAILURES = (
    *(errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EACCES, errno.EPERM),
    *(errno.EIO, errno.EMFILE, errno.EROFS, errno.ESTALE),
)


class TensorFlowFormat:
    def open(self, location: Location, *, trust: bool) -> Reader:
        found = prefixes(location)
        if len(found) > 1:
            names = ", ".join(repr(prefix.name) for prefix in found[-50:])
            raise NotFoundError(
                f"{location} is a folder that holds several checkpoints; name one: {names}"
            )
        bundle = _Bundle(found[0])
        if _MANIFEST_KEY not in bundle.shapes and found[0].name != _PREFIX:
            return _ForeignReader(bundle)
        record, _ = decode_manifest(bundle.tensor(_MANIFEST_KEY), found[0])
        pointer = location / "checkpoint"
        is_own_folder = location.names and found[0].name == _PREFIX
        if is_own_folder and pointer.head != _POINTER:
            raise CorruptError(f"{pointer} is damaged or missing; open {found[0]} instead")
        return _BundleReader(record, bundle)

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        if not location.exists() and prefixes(location):
            raise ExistsError(f"{location} is the prefix of a checkpoint; save to another path")
        texts = {GRAPH_KEY: write_graph(record), _MANIFEST_KEY: encode_manifest(record)}
        with location.staged(overwrite=overwrite) as folder, tf.device("CPU:0"):
            os.mkdir(folder)
            parts: list[str] = []
            try:
                for tensors in _shards(record, texts):
                    parts.append(os.path.join(folder, f"part{len(parts)}"))
                    tf.raw_ops.SaveV2(
                        prefix=parts[-1],
                        tensor_names=[*tensors],
                        shape_and_slices=[""] * len(tensors),
                        tensors=[*tensors.values()],
                    )
                tf.raw_ops.MergeV2Checkpoints(
                    checkpoint_prefixes=parts,
                    destination_prefix=os.path.join(folder, _PREFIX),
                    delete_old_dirs=False,
                )
            except tf.errors.OpError as error:
                failure = _storage_failure(error, location)
                raise failure or OSError(f"{location}: {first_line(error)}") from error
            Path(folder, "checkpoint").write_bytes(_POINTER)


def _shards(record: Record, texts: dict[str, bytes]) -> Iterator[dict[str, Any]]:
    """Copy the leaves into tensors, a bounded amount at a time."""
    tensors, size = {key: tf.constant(text) for key, text in texts.items()}, 0
    for leaf in record.stored:
        if size and size + leaf.nbytes > _SHARD_BYTES:
            yield tensors
            tensors.clear()
            size = 0
        values = leaf.read()
        if not _is_native(leaf.dtype):
            values = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        tensors[tensor_key(leaf)] = tf.constant(values)
        size += leaf.nbytes
    yield tensors


def _is_native(dtype: np.dtype[Any]) -> bool:
    """Say whether a checkpoint can hold this dtype. Any other is stored as bytes."""
    standard = dtype.type.__module__ == "numpy" and dtype.char not in "gG"
    return dtype.isnative and (standard or dtype.name == "bfloat16")


def _storage_failure(error: Exception, where: object) -> OSError | None:
    codes = [code for code in _STORAGE_FAILURES if f"; {os.strerror(code)}" in str(error)]
    return OSError(codes[0], os.strerror(codes[0]), str(where)) if codes else None


class _Bundle:
    """The tensors under one prefix. TensorFlow checks each one's CRC as it reads it."""

    def __init__(self, prefix: Location) -> None:
        self.prefix, path = prefix, prefix.path
        self._files = [n for n in prefix.parent.names if n.startswith(f"{prefix.name}.")]
        if f"{prefix.name}.index" not in self._files:
            raise CorruptError(f"{prefix}.index is missing; use another copy")
        if re.search(r"[*?\[\\]", path):
            # TensorFlow would take the path for a pattern.
            self._links = TemporaryDirectory()
            path = os.path.join(self._links.name, "linked")
            for name in self._files:
                os.symlink((prefix.parent / name).path, path + name.removeprefix(prefix.name))
        with self._reading(f"{prefix}.index"):
            self._reader = tf.compat.v1.train.NewCheckpointReader(path)
            self.shapes = self._reader.get_variable_to_shape_map()
            self.dtypes = self._reader.get_variable_to_dtype_map()

    def tensor(self, key: str) -> Any:
        with self._reading(f"{self.prefix}, at {spell(keys_of(key.partition('/.ATTR')[0]))},"):
            return self._reader.get_tensor(key)

    def check_files(self) -> None:
        shards = [re.search(r"\.data-\d{5}-of-(\d{5})$", name) for name in self._files]
        count = max((int(found[1]) for found in shards if found), default=1)
        for number in range(count):
            if (name := f"{self.prefix.name}.data-{number:05}-of-{count:05}") not in self._files:
                raise CorruptError(f"{self.prefix.parent / name} is missing; use another copy")

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError, ValueError, LookupError, TypeError) as error:
            failure = _storage_failure(error, self.prefix)
            damage = CorruptError(f"{what} is damaged: {first_line(error)}; use another copy")
            raise failure or damage from error


class _BundleReader(Reader):
    def __init__(self, record: Record, bundle: _Bundle) -> None:
        bundle.check_files()
        # Only TensorFlow uses the graph, but damage to it should not go unseen.
        bundle.tensor(GRAPH_KEY)
        super().__init__(record, self._whole, bundle.prefix)
        self._bundle = bundle

    def _whole(self, leaf: Leaf) -> NDArray[Any]:
        values = np.asarray(self._bundle.tensor(tensor_key(leaf)))
        if _is_native(leaf.dtype) or values.nbytes != leaf.nbytes:
            return values
        return values.view(leaf.dtype).reshape(leaf.shape)


class _ForeignReader(Reader):
    def __init__(self, bundle: _Bundle) -> None:
        bundle.check_files()
        try:
            paths = read_graph(bundle.tensor(GRAPH_KEY)) if GRAPH_KEY in bundle.shapes else {}
        except (DecodeError, LookupError, ValueError) as error:
            raise CorruptError(f"{bundle.prefix} has a damaged object graph") from error
        self._bundle, self._held = bundle, dict[str, NDArray[Any]]()
        values: list[tuple[Keys, object]] = []
        for key in sorted(bundle.shapes.keys() - {GRAPH_KEY}):
            keys = paths.get(key) or keys_of(key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"))
            dtype = bundle.dtypes[key]
            if dtype == tf.string:
                values.append((keys, np.array(bundle.tensor(key), object).tolist()))
            elif dtype.is_quantized:
                raise UnsupportedError(f"{bundle.prefix} holds {key!a} as {dtype.name}")
            elif dtype.is_numpy_compatible:
                shape = tuple(bundle.shapes[key])
                values.append((keys, _Tensor(self, key, shape, np.dtype(dtype.as_numpy_dtype))))
        super().__init__(foreign_record(tree_of(values, bundle.prefix)))
        self.checksummed = True

    def whole(self, key: str) -> NDArray[Any]:
        """Read a tensor, and keep the last, which may be asked for in parts."""
        held = self._held
        if key not in held:
            held = self._held = {key: np.asarray(self._bundle.tensor(key))}
        return held[key]


class _Tensor(Array):
    def __init__(
        self, reader: _ForeignReader, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(shape, dtype)
        self._reader, self._key = reader, key

    def get(self, box: Box) -> NDArray[Any]:
        part: NDArray[Any] = self._reader.whole(self._key)[box.slices()]
        return part

"""A tensor bundle: the index and the data files under one prefix."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from relume import CorruptError
from relume.foreign import ChunkedArray, SpanArray
from relume.plugin import Location, spell
from relume_tf._errors import first_line
from relume_tf._names import keys_of

if TYPE_CHECKING:
    from relume_tf._formats.tf.data_files import DataFiles

_STORAGE_FAILURES = (
    errno.ENOSPC,
    errno.EFBIG,
    errno.EDQUOT,
    errno.EACCES,
    errno.EPERM,
    errno.EIO,
    errno.EMFILE,
    errno.EROFS,
    errno.ESTALE,
)


def storage_failure(error: Exception, where: object) -> OSError | None:
    """Give the system's error, which TensorFlow reports only as text, or None if there is none."""
    for code in _STORAGE_FAILURES:
        if f"; {os.strerror(code)}" in str(error):
            return OSError(code, os.strerror(code), str(where))
    return None


def is_native(dtype: np.dtype[Any]) -> bool:
    """Say whether a checkpoint can hold this dtype. Any other is stored as bytes."""
    is_long_double = dtype.type in (np.longdouble, np.clongdouble)
    standard = dtype.type.__module__ == "numpy" and not is_long_double
    return dtype.isnative and (standard or dtype.name == "bfloat16")


def _open_data_files(prefix: Location) -> "DataFiles | None":
    # Someone who installed TensorFlow without the extra `tf` may lack this package.
    if not find_spec("google_crc32c"):
        return None
    from relume_tf._formats.tf.data_files import DataFiles

    return DataFiles.open(prefix)


class Bundle:
    """Owns two readers of one prefix, which check CRCs: TensorFlow's, and one that reads parts."""

    def __init__(self, prefix: Location) -> None:
        self.prefix, path = prefix, prefix.path
        self._files = [n for n in prefix.parent.names if n.startswith(f"{prefix.name}.")]
        if f"{prefix.name}.index" not in self._files:
            raise CorruptError(f"{prefix}.index is missing; use another copy")
        if re.search(r"[*?\[\\]", path):
            # TensorFlow would take the path for a pattern, so it gets links with plain names.
            self._links = TemporaryDirectory()
            path = os.path.join(self._links.name, "linked")
            for name in self._files:
                os.symlink((prefix.parent / name).path, path + name.removeprefix(prefix.name))
        self._path = path
        with self._reading(f"{prefix}.index"):
            self._reader = tf.compat.v1.train.NewCheckpointReader(path)
            self.shapes = self._reader.get_variable_to_shape_map()
            self.dtypes = self._reader.get_variable_to_dtype_map()
        self._data_files = _open_data_files(prefix)

    def array(
        self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> SpanArray | ChunkedArray | None:
        """Give a numeric tensor that is read on demand, or None if it can only be read whole."""
        if self._data_files is None:
            return None
        return self._data_files.array(key, shape, dtype, self._place_of(key))

    def tensor(self, key: str) -> Any:
        with self._reading(self._place_of(key)):
            return self._reader.get_tensor(key)

    def serialized_variant(self, key: str) -> bytes:
        """Read a tensor of the dtype `variant`, of which NumPy and so the reader know nothing."""
        with self._reading(self._place_of(key)), tf.init_scope(), tf.device("CPU:0"):
            [variant] = tf.raw_ops.RestoreV2(
                prefix=self._path, tensor_names=[key], shape_and_slices=[""], dtypes=[tf.variant]
            )
            return bytes(tf.io.serialize_tensor(variant).numpy())

    def check_files(self) -> None:
        shards = [re.search(r"\.data-\d{5}-of-(\d{5})$", name) for name in self._files]
        count = max((int(found[1]) for found in shards if found), default=1)
        for number in range(count):
            name = f"{self.prefix.name}.data-{number:05}-of-{count:05}"
            if name not in self._files:
                raise CorruptError(f"{self.prefix.parent / name} is missing; use another copy")

    def close(self) -> None:
        # TensorFlow's reader closes its files only when it is freed.
        self._reader = None
        if self._data_files:
            self._data_files.close()

    def _place_of(self, key: str) -> str:
        name, _, _ = key.partition("/.ATTR")
        return f"{self.prefix}, at {spell(keys_of(name))},"

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError, ValueError, LookupError, TypeError) as error:
            failure = storage_failure(error, self.prefix)
            damage = CorruptError(f"{what} is damaged: {first_line(error)}; use another copy")
            raise failure or damage from error

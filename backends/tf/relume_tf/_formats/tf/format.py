"""TensorFlow's checkpoints. relume writes one in a folder, with its manifest as a tensor."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from relume import CorruptError, ExistsError, InexactWarning, NotFoundError
from relume.plugin import (
    Array,
    Leaf,
    Location,
    Reader,
    Record,
    Team,
    decode_manifest,
    encode_manifest,
)
from relume_tf._errors import first_line, listing
from relume_tf._formats.specs import prefixes
from relume_tf._formats.tf.bundle import Bundle, is_native, storage_failure
from relume_tf._formats.tf.foreign import ForeignReader
from relume_tf._formats.tf.graph import GRAPH_KEY
from relume_tf._formats.tf.tracking import Tracking, tensor_key

_PREFIX = "relume-arrays"
_MANIFEST_KEY = "_RELUME_MANIFEST"
_POINTER = f'model_checkpoint_path: "{_PREFIX}"\nall_model_checkpoint_paths: "{_PREFIX}"\n'.encode()
"""The file `checkpoint`, through which `tf.train.latest_checkpoint` finds the prefix."""
_SHARD_BYTES = 64 << 20


class TensorFlowFormat:
    """Writes folders that `tf.train.Checkpoint` can restore, and reads TensorFlow's own too."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        found = prefixes(location)
        if len(found) > 1:
            names = ", ".join(repr(prefix.name) for prefix in found[-50:])
            raise NotFoundError(
                f"{location} is a folder that holds several checkpoints; name one: {names}"
            )
        prefix = found[0]
        bundle = Bundle(prefix)
        if _MANIFEST_KEY not in bundle.shapes and prefix.name != _PREFIX:
            return ForeignReader(bundle)
        record, _ = decode_manifest(bundle.tensor(_MANIFEST_KEY), prefix)
        pointer = location / "checkpoint"
        is_own_folder = location.names and prefix.name == _PREFIX
        if is_own_folder and pointer.head != _POINTER:
            raise CorruptError(f"{pointer} is damaged or missing; open {prefix} instead")
        return _OwnReader(record, bundle)

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        if not location.exists() and prefixes(location):
            raise ExistsError(f"{location} is the prefix of a checkpoint; save to another path")
        tracking = Tracking(record)
        for loss in _losses(tracking):
            warnings.warn(f"{location}: {loss}", InexactWarning, stacklevel=2)
        with location.staged(overwrite=overwrite) as folder, tf.device("CPU:0"):
            os.mkdir(folder)
            try:
                _write_bundle(folder, _shards(record, tracking))
            except tf.errors.OpError as error:
                failure = storage_failure(error, location)
                raise failure or OSError(f"{location}: {first_line(error)}") from error
            Path(folder, "checkpoint").write_bytes(_POINTER)


def _losses(tracking: Tracking) -> Iterator[str]:
    if tracking.left_behind:
        yield (
            "tf.train.Checkpoint restores only the variables and iterators that it tracks, so only "
            f"relume will bring back {listing(tracking.left_behind)}"
        )
    if tracking.through_optimizer:
        yield (
            "Keras hides from tf.train.Checkpoint the layers that are in lists and dicts, so it "
            f"finds {listing(tracking.through_optimizer)} only through the optimizer; build that "
            "before you read, or keep the layers in tuples"
        )


def _write_bundle(folder: str, shards: Iterator[dict[str, Any]]) -> None:
    """Save each shard under a prefix of its own, and then give them all one index."""
    parts: list[str] = []
    for number, tensors in enumerate(shards):
        part = os.path.join(folder, f"part{number}")
        tf.raw_ops.SaveV2(
            prefix=part,
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )
        parts.append(part)
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts,
        destination_prefix=os.path.join(folder, _PREFIX),
        delete_old_dirs=False,
    )


def _shards(record: Record, tracking: Tracking) -> Iterator[dict[str, Any]]:
    """Copy the leaves into tensors, a bounded amount at a time."""
    texts = {GRAPH_KEY: tracking.graph(), _MANIFEST_KEY: encode_manifest(record)}
    tensors, size = {key: tf.constant(text) for key, text in texts.items()}, 0
    for key, state in tracking.iterators.items():
        tensors[key] = tf.io.parse_tensor(state.read().tobytes(), tf.variant)
    for leaf in record.stored:
        if size and size + leaf.nbytes > _SHARD_BYTES:
            yield tensors
            # The caller still holds the dict, so only emptying it frees the tensors.
            tensors.clear()
            size = 0
        values = leaf.read()
        if not is_native(leaf.dtype):
            values = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        tensors[tensor_key(leaf)] = tf.constant(values)
        size += leaf.nbytes
    yield tensors


class _OwnReader(Reader):
    """Reads a bundle that relume wrote."""

    def __init__(self, record: Record, bundle: Bundle) -> None:
        bundle.check_files()
        # Only TensorFlow uses the graph, but damage to it should not go unseen.
        bundle.tensor(GRAPH_KEY)
        super().__init__(record, self._fetch_leaf, bundle.prefix)
        self._bundle = bundle

    def close(self) -> None:
        super().close()
        self._bundle.close()

    def _fetch_leaf(self, leaf: Leaf) -> NDArray[Any] | Array:
        key = tensor_key(leaf)
        if leaf.nbytes and (array := self._bundle.array(key, leaf.shape, leaf.dtype)):
            return array
        values = np.asarray(self._bundle.tensor(key))
        if is_native(leaf.dtype) or values.nbytes != leaf.nbytes:
            return values
        return values.view(leaf.dtype).reshape(leaf.shape)

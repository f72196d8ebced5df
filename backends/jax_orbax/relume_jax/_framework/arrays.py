"""JAX arrays as leaves: concrete or abstract, on any sharding, typed keys included."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from copy import copy
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from numpy.typing import NDArray

from relume import UnsupportedError
from relume.plugin import Array, Box, Branch, Leaf, Scope
from relume_jax import _private
from relume_jax._framework import transfers
from relume_jax._framework.fingerprints import start_fingerprint
from relume_jax._variants import KEY, WEAK

_ALIGNMENT = 64
"""The CPU backend adopts host memory without a copy if its address is a multiple of this."""
_ON_DEVICE = (None, "device")
"""The kinds of memory that an accelerator computes on."""


class _Shards(NamedTuple):
    """Where this process's parts of an array are."""

    devices: tuple[Any, ...]
    by_device: tuple[Box, ...]
    """The box of each of `devices`. Replicas repeat a box."""
    distinct: tuple[Box, ...]


@lru_cache(maxsize=4096)
def _shards(sharding: Any, shape: tuple[int, ...]) -> _Shards:
    indices = sharding.addressable_devices_indices_map(shape)
    boxes = []
    for index in indices.values():
        spans = [range(size)[part] for part, size in zip(index, shape, strict=True)]
        boxes.append(Box(tuple(span.start for span in spans), tuple(map(len, spans))))
    return _Shards(
        devices=tuple(indices), by_device=tuple(boxes), distinct=tuple(dict.fromkeys(boxes))
    )


class JaxArray(Array):
    """An array that a restore makes anew, with the placement of the one it replaces.

    It owns the host buffers that a restore fills, from `buffer` until `finish` moves them to the
    devices. The array that it describes never changes, though `release` deletes it.
    """

    framework = "jax"
    staging = "whole"

    _data: Any = None
    """The present values, which for a typed key are its raw words."""
    _key_dtype: Any = None
    """The dtype of a typed key, or None for an ordinary array."""
    _layout: Any = None
    """The order of the axes in device memory, if the restored array must keep it."""
    _unusable: str | None = None
    """Why no saved leaf can be restored into this array."""

    def __init__(self, value: Any) -> None:
        """Describe a `jax.Array` or a `ShapeDtypeStruct`."""
        self.value = self.replaces = value
        self.abstract = isinstance(value, jax.ShapeDtypeStruct) or value.is_deleted()
        shape, dtype, sharding = value.shape, value.dtype, value.sharding
        if isinstance(dtype, np.dtype):
            self.variant = WEAK if value.weak_type else ""
        elif jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            name, words = _private.key_algorithm(dtype)
            self._key_dtype, self.variant = dtype, KEY + name
            shape, dtype = shape + words, np.dtype(np.uint32)
        else:
            raise UnsupportedError(f"arrays of the dtype {dtype} have no bytes to store")
        if isinstance(value, jax.ShapeDtypeStruct):
            sharding, self._layout = _on_real_mesh(sharding), value.format.layout
            self._committed = sharding is not None
        else:
            self._committed = value.committed
        if not self.abstract:
            self._data = value if self._key_dtype is None else jax.random.key_data(value)
            sharding = self._data.sharding
            self._layout = self._data.format.layout if self._committed else None
        partition = getattr(sharding, "spec", None)
        if getattr(partition, "unreduced", None):
            raise UnsupportedError("its devices hold unreduced partial sums; reduce it first")
        self._sharding = sharding or _private.default_sharding()
        self._set_shape(shape, dtype)
        self.constant_source, self.lends_memory = self._data, self._is_viewable()
        self._transfers = None if self.lends_memory else transfers.Transfers()

    def _set_shape(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self.boxes = shape, dtype, ()
        self.distributed = not self._sharding.is_fully_addressable
        self._filled: dict[Box, NDArray[Any]] = {}
        try:
            self._shards = _shards(self._sharding, shape)
            self.boxes = self._shards.distinct
        except (ValueError, IndexError) as error:
            self._unusable = f"its sharding does not fit the shape {shape}: {error}"

    def _holding(self, box: Box) -> Box:
        return box if box in self.boxes else next(b for b in self.boxes if b.intersect(box))

    def _shard(self, held: Box) -> Any:
        if self._data.is_deleted():
            raise UnsupportedError("an array was deleted or donated while it was being saved")
        # Replicas are read as shards too: JAX 0.11 could not donate them after a look at the whole.
        if len(self._shards.devices) == 1 and not self.distributed:
            return self._data
        device = self._shards.devices[self._shards.by_device.index(held)]
        return next(shard for shard in _private.shards_of(self._data) if shard.device is device)

    def get(self, box: Box) -> NDArray[Any]:
        held = self._holding(box)
        if self._transfers:
            values = self._transfers.take(self._shard(held), held, box.size)
        else:
            values = np.asarray(self._shard(held))
        return values if box == held else values[box.slices(held)]

    def start_copy(self, box: Box, out: NDArray[Any]) -> Callable[[], None] | None:
        if not self._transfers:
            return None
        held = self._holding(box)
        self._transfers.start(self._shard(held), held)
        return lambda: np.copyto(out, self.get(box))

    def start_fingerprint(self, box: Box) -> Callable[[], int] | None:
        # JAX cannot take the bits of the other dtypes.
        has_lanes = self.dtype.kind not in "bc" and not transfers.is_packed(self.dtype)
        if self._is_on_host() or not has_lanes or self._sharding.memory_kind not in _ON_DEVICE:
            return None
        held = self._holding(box)
        return start_fingerprint(self._shard(held), held, box)

    def _is_on_host(self) -> bool:
        return not self.boxes or transfers.is_host(self._shards.devices[0])

    def _is_viewable(self) -> bool:
        """Say whether NumPy can read the array where it is."""
        order = getattr(self._layout, "major_to_minor", ())
        is_row_major = list(order) == sorted(order)
        return self._is_on_host() and is_row_major and not transfers.is_packed(self.dtype)

    def buffer(self, box: Box) -> NDArray[Any]:
        # A cast arrives in parts of a shard.
        held = self._holding(box)
        if held not in self._filled:
            self._filled[held] = self._new_shard(held)
        return self._filled[held] if box == held else self._filled[held][box.slices(held)]

    def _new_shard(self, box: Box) -> NDArray[Any]:
        # Each box gets new memory, since the restored array may go on living in it.
        raw = np.empty(prod(box.shape) * self.dtype.itemsize + _ALIGNMENT, np.uint8)
        padding = -raw.ctypes.data % _ALIGNMENT
        return np.ndarray(box.shape, self.dtype, buffer=raw, offset=padding)

    def memory(self) -> Collection[Hashable]:
        # Two arrays can share device memory, as after a `device_put` that had nothing to move.
        return [shard.unsafe_buffer_pointer() for shard in self._live_shards()]

    def _live_shards(self) -> list[Any]:
        shards = [] if self._data is None else _private.shards_of(self._data)
        return [shard for shard in shards if not shard.is_deleted()]

    def release(self) -> None:
        # One array may stand at several paths, and so be gone already.
        if self._live_shards():
            self._data.delete()

    def finish(self) -> object:
        filled, self._filled = self._filled, {}
        # Empty boxes are never filled.
        shards = [
            filled[box] if box.size else self._new_shard(box) for box in self._shards.by_device
        ]
        made = _private.assemble(
            shape=self.shape,
            dtype=self.dtype,
            sharding=self._sharding,
            shards=shards,
            devices=self._shards.devices,
            weak=self.variant == WEAK,
            committed=self._committed,
        )
        if isinstance(self._layout, Layout) and shards and made.format.layout != self._layout:
            made = jax.device_put(made, Format(self._layout, self._sharding))
        self._data, self.constant_source = made, None
        return made if self._key_dtype is None else _private.wrap_key(made, self._key_dtype)

    def like(self, leaf: Leaf) -> JaxArray:
        other = copy(self)
        other._layout = other._unusable = None
        other._set_shape(leaf.shape, leaf.dtype.newbyteorder("="))
        variant = leaf.variant if leaf.framework == "jax" else ""
        # A key in the target stays a key when the checkpoint has only its raw words.
        stays_a_key = self._key_dtype is not None and not variant
        if variant == self.variant or stays_a_key:
            return other
        other._key_dtype, other.variant = None, variant
        if variant.startswith(KEY):
            try:
                other._key_dtype = _private.key_dtype(variant.removeprefix(KEY))
            except ValueError:
                other._unusable = f"JAX knows no {variant!a}; put such a key in the target"
        return other

    def objection(self, leaf: Leaf) -> str | None:
        if self._unusable:
            return self._unusable
        if self._key_dtype is not None and leaf.dtype != np.uint32:
            return f"the target is a random key, and the checkpoint has {leaf.dtype} values there"
        if (
            self._key_dtype is not None
            and leaf.variant.startswith(KEY)
            and leaf.variant != self.variant
        ):
            saved, own = leaf.variant.removeprefix(KEY), self.variant.removeprefix(KEY)
            return f"the saved key uses {saved!a}, and the target's uses {own!r}; use the same"
        if self.dtype.type in (np.longdouble, np.clongdouble):
            return f"JAX has no {self.dtype}; restore it into a NumPy array"
        if self.dtype.itemsize >= 8 and jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            return (
                f"JAX would truncate {self.dtype} to 32 bits; turn on jax_enable_x64, restore it "
                "into a NumPy array, or give a 32-bit target and pass cast=True"
            )
        return None


class HeldArray(JaxArray):
    """The array in a mutable holder, such as an NNX variable. The holder is what can be tied.

    `finish` gives the restored array to `assign`, which puts it in the holder.
    """

    def __init__(self, holder: object, array: Any, assign: Callable[[Any], object]) -> None:
        super().__init__(array)
        self.value, self.storage, self._assign = holder, id(holder), assign

    def finish(self) -> object:
        # Letting go of each old array as its successor arrives keeps the peak at one model.
        self.replaces = super().finish()
        self._assign(self.replaces)
        return self.value


class RefArray(JaxArray):
    """The array in a `jax.Ref`. `finish` writes it in place, so its shape and dtype are fixed."""

    def __init__(self, ref: Any) -> None:
        super().__init__(_private.array_in(ref))
        self.value, self.storage, self.replaces = ref, id(ref), None
        self.constant_source, self.lends_memory = None, False

    def finish(self) -> object:
        self.value[...] = super().finish()
        return self.value

    def objection(self, leaf: Leaf) -> str | None:
        if (self.shape, self.dtype) != (
            self.value.shape,
            self.value.dtype,
        ) and self._key_dtype is None:
            return (
                f"a jax.Ref cannot become {leaf.dtype}{list(leaf.shape)}; build it as it was saved"
            )
        return super().objection(leaf)


def describe_array(value: Any) -> Array | Branch:
    if isinstance(value, jax.ShapeDtypeStruct):
        return JaxArray(value)
    if not _is_traced(value) and not value.is_deleted():
        return JaxArray(value)

    # Only a branch gets the scope, which has the path and says whether this is a restore.
    def content(scope: Scope) -> Array:
        require_values(value, scope)
        return JaxArray(value)

    return Branch(content, lambda restored: restored)


def require_values(value: Any, scope: Scope) -> None:
    """Refuse an array that has lost its values. A deleted one still serves as a target."""
    if _is_traced(value):
        raise UnsupportedError(
            f"{scope.path or 'the root'} is a tracer; call relume outside jit, grad and vmap"
        )
    if scope.restoring or isinstance(value, jax.ShapeDtypeStruct):
        return
    if value.is_deleted():
        raise UnsupportedError(
            f"{scope.path or 'the root'} has been deleted, or donated to a jitted function; "
            "save the array that the function returned"
        )


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def create(leaf: Leaf) -> Array:
    """Give an uncommitted array on the default device, which any `jit` accepts."""
    return JaxArray(jax.ShapeDtypeStruct((), np.float32)).like(leaf)


def _on_real_mesh(sharding: Any) -> Any:
    """Put a sharding from `eval_shape`, whose mesh may have no devices, on the current mesh."""
    mesh = getattr(sharding, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return sharding
    if mesh.empty:
        return None
    current = _private.current_mesh()
    if current.shape_tuple != mesh.shape_tuple:
        raise UnsupportedError(
            f"its sharding is on the abstract mesh {dict(mesh.shape)}, which names no devices; "
            "restore inside `with jax.set_mesh(mesh)`, or give it a sharding on a real mesh"
        )
    return sharding.update(mesh=current)

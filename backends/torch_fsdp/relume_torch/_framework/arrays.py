"""Tensors as arrays: read and filled in place on the host, and in bounded chunks elsewhere."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from operator import sub
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.graph import increment_version

from relume import Leaf, UnsupportedError
from relume.plugin import Array, Box
from relume_torch._framework import cuda
from relume_torch._framework.dtypes import AS_NUMPY, dtype_of, variant_of
from relume_torch._framework.fingerprints import start_fingerprint
from relume_torch._framework.layouts import Layout, memory_order

# torch keeps pinned blocks for reuse, so a request for a whole large tensor must not be pinned.
_MAX_PINNED_BYTES = 32 << 20

Wait = Callable[[], object]


class _Memory(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """Host memory from an address on, which keeps the tensor's storage alive as its `owner`.

    It stands in for `Tensor.numpy`, after which a tensor can never be resized. Its length is a mere
    upper bound, so that one ctypes class serves for every tensor.
    """

    __slots__ = ("owner",)


_LOWEST_ADDRESS = 64
_ALL_MEMORY = memoryview(_Memory.from_address(_LOWEST_ADDRESS))


def _host_view(tensor: torch.Tensor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = _Memory.from_address(tensor.data_ptr())
    memory.owner = tensor.untyped_storage()
    strides = None if tensor.is_contiguous() else [n * dtype.itemsize for n in tensor.stride()]
    return np.ndarray(shape, dtype, memory, 0, strides)


class _Geometry(NamedTuple):
    """What follows from a tensor's shape, strides and dtype, which are its `key`."""

    key: Hashable
    shape: tuple[int, ...]
    boxes: tuple[Box]
    dtype: np.dtype[Any]
    variant: str
    byte_strides: tuple[int, ...]


@lru_cache(maxsize=4096)
def _geometry(size: torch.Size, strides: tuple[int, ...], native: torch.dtype) -> _Geometry:
    """Most tensors share theirs with many others."""
    shape, (dtype, variant) = tuple(size), AS_NUMPY[native]
    return _Geometry(
        key=(shape, strides, native),
        shape=shape,
        boxes=(Box.whole(shape),),
        dtype=dtype,
        variant=variant,
        byte_strides=tuple(stride * dtype.itemsize for stride in strides),
    )


def _is_addressless(tensor: torch.Tensor) -> bool:
    """A device that compiles graphs, such as XLA, gives every tensor the address 0."""
    return not (tensor.is_cpu or tensor.is_cuda or tensor.data_ptr())


def _identify_memory(tensor: torch.Tensor, geometry: _Geometry) -> Hashable:
    """Give what is equal for tensors that are the same view of the same memory."""
    address = tensor.data_ptr()
    if 0 in geometry.shape or (not address and _is_addressless(tensor)):
        return id(tensor)
    # Freed memory has the address 0, to which a view adds its offset.
    if not address or (tensor.storage_offset() and not tensor.untyped_storage().nbytes()):
        raise UnsupportedError("its memory has been freed; give the model that owns it")
    return address, geometry.key


class _TorchArray(Array):
    """What all of torch's arrays share: a dtype that is stored as raw bits is never cast."""

    framework = "torch"

    def objection(self, leaf: Leaf) -> str | None:
        saved_variant = leaf.variant and variant_of(leaf)
        if saved_variant == self.variant:
            return None
        if not saved_variant and leaf.dtype == self.dtype:
            # Plain integers of the same width are taken as the target's bits.
            return None
        saved, own = saved_variant or leaf.dtype.name, self.variant or self.dtype.name
        return f"the saved dtype is {saved!a}, and the target's is {own}; they do not convert"


class HostArray(_TorchArray):
    """A dense tensor in host memory, which is read and filled in place, with no copy."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.value = tensor
        geometry = _geometry(tensor.shape, tensor.stride(), tensor.dtype)
        _, self.shape, self.boxes, self.dtype, self.variant, self._byte_strides = geometry
        self.storage = _identify_memory(tensor, geometry)
        if not tensor.is_contiguous():
            self.notes = {"order": memory_order(tensor)}

    def get(self, box: Box) -> NDArray[Any]:
        whole = _host_view(self.value, self.shape, self.dtype)
        return whole if box.shape == self.shape else whole[box.slices()]

    def buffer(self, box: Box) -> NDArray[Any]:
        tensor = self.value
        if box.shape != self.shape or 0 in self.shape or not tensor.is_contiguous():
            return self.get(box)
        # It needs no owner, since this array outlives it.
        return np.ndarray(self.shape, self.dtype, _ALL_MEMORY, tensor.data_ptr() - _LOWEST_ADDRESS)

    def start_reading(self) -> Wait | None:
        # A device may still be writing to pinned memory, as under CPU offloading.
        is_pinned = torch.cuda.is_initialized() and self.value.is_pinned()  # type: ignore[no-untyped-call]
        return cuda.wait_for_all if is_pinned else None

    def address(self) -> tuple[Hashable, int, Sequence[int]] | None:
        tensor = self.value
        if 0 in self.shape or not (start := tensor.data_ptr()):
            return None
        return "cpu" if tensor.is_cpu else str(tensor.device), start, self._byte_strides

    def finish(self) -> object:
        # Autograd and caches of derived weights do not see a write through NumPy.
        increment_version(self.value)
        return self.value

    def like(self, leaf: Leaf) -> Array:
        return PiecedArray(Layout(leaf.shape, self.value.device).ordered_as(leaf), dtype_of(leaf))


class StagedArray(HostArray):
    """A tensor whose values pass through host memory: on a device, or a conjugate view.

    It owns the host copy of each box from `buffer` until `put`.
    """

    staging = "chunks"

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.storage = (self.storage, tensor.device, tensor.is_conj(), tensor.is_neg())
        self._staged: dict[Box, torch.Tensor] = {}

    def address(self) -> tuple[Hashable, int, Sequence[int]] | None:
        # The memory of a conjugate or a negative view does not hold its values.
        return None if self.value.is_conj() or self.value.is_neg() else super().address()

    def part(self, box: Box) -> torch.Tensor:
        whole: torch.Tensor = self.value.detach()
        return whole if box.shape == self.shape else whole[box.slices()]

    def _stage(self, box: Box) -> torch.Tensor:
        return torch.empty(box.shape, dtype=self.value.dtype, device="cpu")

    def get(self, box: Box) -> NDArray[Any]:
        # Between devices, torch applies the sign of a strided conjugate or negative view twice.
        part = self.part(box).resolve_conj().resolve_neg()
        # Such a device cannot copy into a tensor of the host's.
        host = self._stage(box).copy_(part.cpu() if _is_addressless(self.value) else part)
        return _host_view(host, box.shape, self.dtype)

    def buffer(self, box: Box) -> NDArray[Any]:
        self._staged[box] = self._stage(box)
        return _host_view(self._staged[box], box.shape, self.dtype)

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        self._upload(box, non_blocking=False)

    def _upload(self, box: Box, *, non_blocking: bool) -> None:
        with torch.inference_mode(self.value.is_inference()):
            self.part(box).copy_(self._staged.pop(box), non_blocking=non_blocking)


class CudaArray(StagedArray):
    """A tensor on a CUDA device. Its copies go through pinned memory, and few of them block."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.pin_block = cuda.pin_block
        # Reads come from other threads, and must queue behind the caller's pending work.
        self._stream = torch.cuda.current_stream(tensor.device)

    def _stage(self, box: Box) -> torch.Tensor:
        pin = box.size * self.dtype.itemsize <= _MAX_PINNED_BYTES
        return torch.empty(box.shape, dtype=self.value.dtype, device="cpu", pin_memory=pin)

    def get(self, box: Box) -> NDArray[Any]:
        # A new thread's device is the first one, which may not be this rank's.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            return super().get(box)

    def start_reading(self) -> Wait:
        # Any stream may still be writing, as FSDP2's do while they reduce gradients.
        return cuda.wait_for(self._stream.device)

    def start_copy(self, box: Box, out: NDArray[Any]) -> Wait:
        return cuda.start_copy(self.part(box), out)

    def start_fingerprint(self, box: Box) -> Callable[[], int]:
        return start_fingerprint(self.part(box), box.offset)

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        # A part of a large tensor blocks, so that staging memory cannot pile up.
        self._upload(box, non_blocking=box.shape == self.shape)

    def finish(self) -> object:
        # The first array of a batch waits for the copies of them all.
        cuda.catch_up(torch.cuda.current_stream(self._stream.device))
        return super().finish()


def local_array(tensor: torch.Tensor) -> HostArray:
    if tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg()):
        return HostArray(tensor)
    return CudaArray(tensor) if tensor.is_cuda else StagedArray(tensor)


class PiecedArray(_TorchArray):
    """A tensor in any layout, with one local array for each of the layout's boxes.

    Given `tensor`, it reads and fills that one. Otherwise it allocates one at the first `buffer` or
    at `finish`. `install` takes the filled tensor, and gives the restored object.
    """

    def __init__(
        self,
        layout: Layout,
        dtype: torch.dtype,
        tensor: torch.Tensor | None = None,
        install: Callable[[torch.Tensor], object] | None = None,
    ) -> None:
        self.shape, self.boxes, self.distributed = layout.shape, layout.boxes, layout.distributed
        self.dtype, self.variant = AS_NUMPY[dtype]
        self.staging = "none" if layout.device.type == "cpu" else "chunks"
        self._layout, self._native_dtype, self._install = layout, dtype, install
        self._tensor = self.value = tensor
        self._pieces: list[HostArray] = []
        if layout.device.type == "cuda":
            self.pin_block = cuda.pin_block
        if tensor is not None:
            self.storage = layout.memory_of(tensor)
            self._pieces = [local_array(view) for view in layout.cut(tensor)]

    def _allocated(self) -> torch.Tensor:
        if self._tensor is None:
            # An inference tensor could never be trained.
            is_inferring = torch.is_inference_mode_enabled()
            with torch.inference_mode(False) if is_inferring else nullcontext():
                self._tensor = self._layout.allocate(self._native_dtype)
            self._pieces = [local_array(view) for view in self._layout.cut(self._tensor)]
        return self._tensor

    def _locate(self, box: Box) -> tuple[HostArray, Box]:
        """Give the piece that holds a box of the whole, and where the box is in that piece."""
        if self.boxes[0] == box:
            return self._pieces[0], self._pieces[0].boxes[0]
        for own, piece in zip(self.boxes, self._pieces, strict=True):
            if own.intersect(box):
                return piece, Box(tuple(map(sub, box.offset, own.offset)), box.shape)
        raise ValueError(f"this process does not hold {box}")

    def get(self, box: Box) -> NDArray[Any]:
        piece, part = self._locate(box)
        return piece.get(part)

    def start_reading(self) -> Wait | None:
        return self._pieces[0].start_reading() if self._pieces else None

    def start_copy(self, box: Box, out: NDArray[Any]) -> Wait | None:
        piece, part = self._locate(box)
        return piece.start_copy(part, out)

    def start_fingerprint(self, box: Box) -> Callable[[], int] | None:
        piece, part = self._locate(box)
        return start_fingerprint(piece.part(part), box.offset) if type(piece) is CudaArray else None

    def address(self) -> tuple[Hashable, int, Sequence[int]] | None:
        is_one_piece = self._tensor is not None and len(self._pieces) == 1
        return self._pieces[0].address() if is_one_piece else None

    def buffer(self, box: Box) -> NDArray[Any]:
        self._allocated()
        piece, part = self._locate(box)
        return piece.buffer(part)

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        piece, part = self._locate(box)
        piece.put(part, buffer)

    def finish(self) -> object:
        tensor = self._allocated()
        if self.staging == "chunks":
            for piece in self._pieces:
                piece.finish()
        if tensor is self.value:
            increment_version([tensor, *(piece.value for piece in self._pieces)])
        return self._install(tensor) if self._install else tensor

    def like(self, leaf: Leaf) -> Array:
        return PiecedArray(self._layout.with_shape(leaf.shape).ordered_as(leaf), dtype_of(leaf))


class ReadsAnother(Array):
    """An array whose values are read from `_source`, however it is restored."""

    _source: Array

    def _read_from(self, source: Array) -> None:
        self._source, self.pin_block = source, source.pin_block

    def get(self, box: Box) -> NDArray[Any]:
        return self._source.get(box)

    def start_reading(self) -> Wait | None:
        return self._source.start_reading()

    def start_copy(self, box: Box, out: NDArray[Any]) -> Wait | None:
        return self._source.start_copy(box, out)

    def start_fingerprint(self, box: Box) -> Callable[[], int] | None:
        return self._source.start_fingerprint(box)

"""TensorFlow's tensors and variables as leaves."""

import ctypes
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from relume import UnsupportedError
from relume.plugin import Array, Box, Leaf

_LARGE_BYTES = 1 << 20
"""From here on a copy costs more than the operations that avoid it."""


class _TensorFlowArray(Array):
    """What tensors and variables share: a device, and the way to read a part of their values."""

    framework = "tf"
    staging: Literal["none", "whole", "chunks"] = "whole"

    def __init__(self, shape: tuple[int, ...], dtype: Any, device: str, value: Any = None) -> None:
        super().__init__(shape, np.dtype(dtype), value)
        self._device = device
        self._large = prod(shape) * self.dtype.itemsize >= _LARGE_BYTES
        # TensorFlow has few kernels for the narrow types of ml_dtypes.
        common = self.dtype.type.__module__ == "numpy" or self.dtype.name == "bfloat16"
        self._by_parts = self._large and common
        """Whether to move it a part at a time, which spares a copy of the whole."""

    def like(self, leaf: Leaf) -> Array:
        return NewTensor(leaf.shape, leaf.dtype, self._device)

    def buffer(self, box: Box) -> NDArray[Any]:
        return np.empty(box.shape, self.dtype)

    def _part(self, tensor: Any, box: Box) -> NDArray[Any]:
        if box.shape == self.shape:
            # A scalar of one of ml_dtypes' types fails to give a view.
            return np.asarray(tensor if self.shape else tensor.numpy())
        if _is_host(self._device) or not self._by_parts:
            return _view(np.asarray(tensor), box)
        with tf.device(self._device):
            return np.asarray(tf.slice(tensor, box.offset, box.shape))


class NewTensor(_TensorFlowArray):
    """A tensor that the restore makes. An empty device stands for the default one.

    It owns the values from the first `buffer` until `finish`. A large tensor on this host is made
    first and filled in place. Any other is gathered in a NumPy array, and made from that.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any, device: str, value: Any = None) -> None:
        super().__init__(shape, dtype, device, value)
        self._made: Any = None
        if self._by_parts and _is_host(device) and device.startswith("/job:localhost/"):
            self.staging = "none"

    def objection(self, leaf: Leaf) -> str | None:
        if _has_dtype(self.dtype):
            return None
        return f"TensorFlow has no dtype {self.dtype}; restore it into a NumPy array"

    def buffer(self, box: Box) -> NDArray[Any]:
        if self.staging != "none":
            return super().buffer(box)
        if self._made is None:
            with tf.device(self._device):
                self._made = tf.raw_ops.Empty(shape=self.shape, dtype=tf.as_dtype(self.dtype))
        return _view(_writable(self._made), box)

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        if self.staging == "none":
            return
        if box.shape != self.shape:
            # A cast arrives in parts.
            if self._made is None:
                self._made = np.empty(self.shape, self.dtype)
            self._made[box.slices()] = buffer
        else:
            self._made = buffer

    def finish(self) -> object:
        if self.staging != "none":
            values = np.empty(self.shape, self.dtype) if self._made is None else self._made
            with tf.device(self._device or None):
                self._made = tf.constant(values)
        return self._made


class Tensor(NewTensor):
    """A live tensor. It cannot change, so a restore makes a new one on the same device."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(tuple(tensor.shape), _numpy_dtype(tensor.dtype), tensor.device, tensor)
        self.replaces = tensor

    def get(self, box: Box) -> NDArray[Any]:
        return self._part(self.value, box)


class Variable(_TensorFlowArray):
    """One or more replicas that hold the same values, each on its own device.

    A restore writes them in place, in one of three ways that `staging` names:

    - "none": a large variable on this host is filled through a view of its own memory.
    - "chunks": any other large variable is assigned a part at a time.
    - "whole": a small one, or one of a rare dtype, is gathered and then assigned at once.
    """

    def __init__(self, replicas: Sequence[Any], value: Any) -> None:
        first = replicas[0]
        shape = first.shape if first.shape.is_fully_defined() else first.read_value().shape
        super().__init__(tuple(shape), _numpy_dtype(first.dtype), first.device, value)
        self._handles = [replica.handle for replica in replicas]
        self._type = first.dtype
        self._memory: NDArray[Any] | None = None
        """During a restore: the view of its own memory, or the parts gathered so far."""
        self.storage = id(self._handles[0])
        if self._by_parts:
            self.staging = "none" if len(replicas) == 1 and _is_host(self._device) else "chunks"

    def get(self, box: Box) -> NDArray[Any]:
        return self._part(self._read(), box)

    def buffer(self, box: Box) -> NDArray[Any]:
        if self.staging == "none" and self._memory is None:
            self._memory = self._own_memory()
            self.staging = "chunks" if self._memory is None else "none"
        if self.staging == "none" and self._memory is not None:
            return _view(self._memory, box)
        return super().buffer(box)

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        if self.staging == "none":
            return
        if box.shape == self.shape:
            self._assign(buffer)
        elif self._by_parts:
            begin = np.array(box.offset, np.int64)
            part = {"begin": begin, "end": begin + box.shape, "strides": np.ones_like(begin)}
            for handle in self._handles:
                tf.raw_ops.ResourceStridedSliceAssign(ref=handle, value=buffer, **part)
        else:
            if self._memory is None:
                self._memory = np.empty(self.shape, self.dtype)
            self._memory[box.slices()] = buffer

    def finish(self) -> object:
        if self._memory is not None and not self._by_parts:
            self._assign(self._memory)
        self._memory = None
        return self.value

    def _own_memory(self) -> NDArray[Any] | None:
        """Give the variable's memory, shared with nothing. A remote variable has none here."""
        # A variable shares its memory with the tensors that were read from it or assigned to it.
        # Sparse access, even to no rows, makes it take a copy if any of them is alive.
        self._read_in_place()
        no_rows = np.empty(0, np.int64)
        tf.raw_ops.ResourceGather(resource=self._handles[0], indices=no_rows, dtype=self._type)
        memory = _writable(self._read())
        return memory if np.may_share_memory(memory, np.asarray(self._read())) else None

    def _assign(self, values: NDArray[Any]) -> None:
        for handle in self._handles:
            tf.raw_ops.AssignVariableOp(resource=handle, value=values)

    def _read(self) -> Any:
        if self._large:
            self._read_in_place()
        return tf.raw_ops.ReadVariableOp(resource=self._handles[0], dtype=self._type)

    def _read_in_place(self) -> None:
        """End the mode in which every read copies, which a variable enters on sparse access."""
        tf.raw_ops.DisableCopyOnRead(resource=self._handles[0])


def replicas_of(variable: Any) -> Sequence[Any]:
    """Give this process's copies of a variable, which under no strategy is the variable itself."""
    if isinstance(variable, tf.distribute.DistributedValues):
        return tuple(variable.values)
    if not hasattr(variable, "handle"):
        raise UnsupportedError(f"a {type(variable).__name__} cannot be captured; use tf.Variable")
    return (variable,)


def is_summed(variable: Any) -> bool:
    """Say whether a variable's value is the sum of its replicas, as a metric's is."""
    return bool(
        variable.synchronization == tf.VariableSynchronization.ON_READ
        and variable.aggregation == tf.VariableAggregation.SUM
    )


@cache
def _numpy_dtype(dtype: Any) -> Any:
    if not dtype.is_numpy_compatible or dtype.is_quantized:
        raise UnsupportedError(f"values of the dtype {dtype.name} cannot be stored")
    return np.dtype(dtype.as_numpy_dtype)


def _has_dtype(dtype: np.dtype[Any]) -> bool:
    try:
        return bool(dtype.isnative and tf.as_dtype(dtype))
    except TypeError:
        return False


def _is_host(device: str) -> bool:
    return "CPU:" in device


def _view(whole: NDArray[Any], box: Box) -> NDArray[Any]:
    part: NDArray[Any] = whole[box.slices()]
    return part


def _writable(tensor: Any) -> NDArray[Any]:
    """View the memory of a host tensor that no other tensor shares."""
    view = np.asarray(tensor)
    memory: Any = (ctypes.c_char * view.nbytes).from_address(view.ctypes.data)
    memory.owner = tensor  # The view must keep the tensor alive.
    return np.frombuffer(memory, view.dtype).reshape(view.shape)

"""One array, seen from both sides: `Leaf` as a checkpoint describes it, `Array` as it lives."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from relume._data.boxes import Box, Shape
from relume._data.packed import unpack
from relume._data.paths import Keys

Role = Literal["parameter", "slot", "buffer", "gradient", "value"]
Wait = Callable[[], object]
"""Returns once some work of a device is done. Of those that are equal, only one is called."""


@dataclass(slots=True, eq=False, repr=False)
class Leaf:
    """One saved array, described without its data."""

    keys: Keys
    """The keys that lead to it in the saved tree, such as `("model", "head.weight")`."""
    path: str
    """Those keys as text, such as `model/head.weight`."""
    name: str
    """The path, with a suffix for the values of later ranks. It is unique in a record."""
    shape: Shape
    """The shape of the whole array, across all ranks."""
    dtype: np.dtype[Any]
    role: Role = "value"
    """What it is for, which is "parameter", "buffer", "slot", "gradient" or "value"."""
    trainable: bool | None = None
    """Whether it was being trained, or None if that is not known."""
    framework: str = "numpy"
    """The name of the framework whose array it was."""
    variant: str = ""
    """The `variant` of the array that was saved."""
    tied_to: str | None = None
    """The name of the leaf that stores this one's data."""
    fingerprint: str | None = None
    """What stands for its values if `omit=` left them out, or else None."""
    shards: int = 1
    """In how many parts the array was held when it was saved."""
    checksum: str | None = None
    """The checksum of its values, if the manifest has one."""
    array: Array | None = None
    """Where the values can be had."""
    boxes: Sequence[Box] = ()
    """In a save, the parts that this rank writes."""
    notes: dict[str, Any] | None = None
    """The `notes` of the array that was saved."""

    def __repr__(self) -> str:
        remark = ", omitted" if self.omitted else ""
        return f"Leaf({self.path!r}, {self.dtype}{list(self.shape)}{remark})"

    @property
    def omitted(self) -> bool:
        """Whether `omit=` left its values out, so that only a fingerprint was saved."""
        return self.fingerprint is not None

    @property
    def nbytes(self) -> int:
        """The size of the whole array, across all ranks."""
        return prod(self.shape) * self.dtype.itemsize

    def unpack(self, values: NDArray[Any]) -> Any:
        """Give the records or bytes that are packed in all the values, or else the values."""
        return unpack(self.variant, values)

    def read(self) -> NDArray[Any]:
        """Give all the values. The result may be a view of live memory: do not change it."""
        if self.array is None:
            raise ValueError(f"{self!r} has no data")
        if len(self.array.boxes) == 1 and self.nbytes:
            return self.array.get(self.array.boxes[0])
        whole = np.empty(self.shape, self.dtype)
        for box in self.array.boxes:
            if box.size:
                whole[box.slices()] = self.array.get(box)
        return whole


class Array:
    """One live array, as the core sees it. An array that is only read needs just `get`.

    A restore calls `buffer` and then `put` for each box, and at last `finish`, all on the
    caller's thread. Nothing may change or be allocated before the first `buffer`.

    An array is one of four kinds, and only these combinations are legal:

    ==============  ==========  =========  ==========  ===================================
    Kind            value       storage    replaces    `finish` gives
    ==============  ==========  =========  ==========  ===================================
    mutable         the object  its ID     None        the same object, filled in place
    immutable       the object  None       the object  a new object, placed as the old was
    abstract        the object  optional   optional    an object with values
    yet to be made  None        None       optional    a new object
    ==============  ==========  =========  ==========  ===================================

    - A mutable array with no elements has no `storage`, since it can be tied to nothing.
    - An abstract array sets `abstract`. It has a shape and no values, so a save refuses it. It is
      filled in place or replaced, as the framework's other arrays are.
    - An array that is yet to be made comes from `like` or `Framework.create`.
    - `release` is called only if `replaces` is set.
    - `boxes` is the one whole box, unless the framework has the capability `sharding`. If they
      do not cover the array, `distributed` must be set, and other ranks must hold the rest.

    `staging` says what `buffer` gives, and goes with any kind:

    - "none": the array's final memory. The reader fills it directly, so `put` has nothing to do.
      This suits an array in host memory.
    - "whole": host memory for exactly one of `boxes`, which `put` then takes. This suits a
      framework that can only make a shard in one piece.
    - "chunks": host memory for any part of a box, which `put` copies into place. This suits a
      device that takes partial writes, and bounds the host memory that a restore needs.

    When the dtype is converted, `buffer` and `put` are called for parts of a box in every mode.

    The `start_` methods and `pin_block` are optional, for arrays that are lazy or on a device.
    They are called on the caller's thread, for many arrays before any of their waits.
    """

    shape: Shape
    """The shape of the whole array, across all ranks."""
    dtype: np.dtype[Any]
    boxes: Sequence[Box]
    """The distinct parts that this process holds."""
    value: Any = None
    """The native object, or None for an array that is yet to be made."""
    framework: str = "numpy"
    """The name of the `FrameworkSpec` that makes such an array where a target has none."""
    variant: str = ""
    """What else the framework needs to make the array again, such as a key's algorithm."""
    notes: dict[str, Any] | None = None
    """JSON that the framework gets back with the leaf. A reader may ignore it, unlike `variant`."""
    role: Role = "value"
    """What it is for, which is "parameter", "buffer", "slot", "gradient" or "value".

    Unless an array is `distributed`, the ranks' copies are compared in full, and kept per rank
    where they differ. Buffers then resize to the first rank's, and gradients never.
    """
    sampled: bool = True
    """It has no effect, since no array is judged by a sample."""
    trainable: bool | None = None
    """Whether it is being trained, or None if the framework does not know."""
    distributed: bool = False
    """True if the framework knows this as one array across ranks, sharded or replicated."""
    storage: Hashable | None = None
    """Equal for arrays that are the same mutable storage, which ties them."""
    replaces: object | None = None
    """The immutable object that `finish` supersedes, or None for an array filled in place."""
    abstract: bool = False
    """True if there is a shape but no values, as on torch's meta device."""
    staging: Literal["none", "whole", "chunks"] = "none"
    """What `buffer` gives, which is "none", "whole" or "chunks", as described above."""
    constant_source: object | None = None
    """An object that has this array's values, can never change, and can be weakly referenced.
    A run need not look again at an array that had the same one at the last save."""
    lends_memory: bool = False
    """True if `get` copies nothing, and nothing can change its result while that is held, not even
    donation. A background save may then hold the result in place of a copy."""

    set_trainable: Callable[[bool], object] | None = None
    """Freezes or unfreezes `value`, for `check_trainable="saved"`. None if that cannot be done.
    It is called once all has been checked, and before any array of the model is filled. An
    optimizer is matched earlier, so `trainable` already says by then what the flag will be."""
    pin_block: Callable[[NDArray[np.uint8]], Callable[[], object]] | None = None
    """Registers the host memory that `start_copy` will be given parts of, and gives the function
    that undoes that. Of those that are equal, one is called, once in the life of the memory."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], value: Any = None) -> None:
        self.shape, self.dtype, self.value = shape, dtype, value
        self.boxes = (Box((0,) * len(shape), shape),)

    def get(self, box: Box) -> NDArray[Any]:
        """Give the values in a part of one of `boxes`, as a view if possible.

        It is called from several threads at once. The result may have any strides, and must stay
        valid for as long as the caller holds it.
        """
        raise NotImplementedError

    def start_reading(self) -> Wait | None:
        """Make the values ready for `get` on other threads, by the time that the wait returns.

        A lazy array is evaluated here, and a device finishes what it is still writing. A restore
        calls it too, before it fills an array whose `staging` is "chunks".
        """
        return None

    def start_copy(self, box: Box, out: NDArray[Any]) -> Wait | None:
        """Begin to copy a non-empty part of one of `boxes` into C-contiguous host memory.

        `out` is complete when the wait returns. None declines, and then `get` is used.
        """
        return None

    def start_fingerprint(self, box: Box) -> Callable[[], int] | None:
        """Begin the fingerprint of a non-empty part of one of `boxes`, where its values are.

        The function gives the sum that the format defines. None declines, and then `get` is used.
        """
        return None

    def buffer(self, box: Box) -> NDArray[Any]:
        """Give writable host memory, with any strides, for a part of one of `boxes`."""
        raise NotImplementedError

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        """Move a filled buffer to this array's own device."""

    def address(self) -> tuple[Hashable, int, Sequence[int]] | None:
        """Say where the one box of a mutable array lies, so that views which overlap are noticed.

        It gives the device ("cpu" for host memory), the address of the first element, and the
        strides in bytes. The core never reads that address. None means that it is unknown.
        """
        return None

    def memory(self) -> Collection[Hashable]:
        """Identify what `release` would free or, after `finish`, what the new array occupies."""
        return (id(self.replaces),)

    def release(self) -> None:
        """Free what this array replaces. `donate=True` calls it just before `finish`."""

    def finish(self) -> object:
        """Give the restored native object."""
        return self.value

    def like(self, leaf: Leaf) -> Array:
        """Give an array yet to be made, of the leaf's shape and dtype, placed as this one is."""
        raise NotImplementedError

    def objection(self, leaf: Leaf) -> str | None:
        """Say why this array cannot take the leaf, shape and dtype aside."""
        return None

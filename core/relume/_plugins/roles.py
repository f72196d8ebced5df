"""What a backend hands the core."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from relume._data.boxes import Box, Shape

if TYPE_CHECKING:
    from relume._data.paths import Keys
    from relume._data.record import Leaf, Record
    from relume._formats.reader import Reader
    from relume._ranks.team import Team
    from relume._storage.location import Location

Role = Literal["parameter", "slot", "buffer", "gradient", "value"]
Resize = Literal["first", "ask", "never"]


class Array:
    """One live array, as the core sees it. An array that is only read needs just `get`.

    A restore calls `buffer` and then `put` for each box, and at last `finish`, all on the
    caller's thread. Nothing may change or be allocated before the first `buffer`.
    """

    shape: Shape
    """The shape of the whole array, across all ranks."""
    dtype: np.dtype[Any]
    boxes: Sequence[Box]
    """The distinct parts that this process holds."""
    value: Any = None
    """The native object, or None for an array that is yet to be made."""
    framework: str = "numpy"
    variant: str = ""
    """What else the framework needs to make the array again, such as a key's algorithm."""
    role: Role = "value"
    """Parameters and slots are replicas across ranks. Anything else is compared, and kept
    per rank where it differs; buffers then resize to the first rank's, and gradients never."""
    sampled: bool = True
    """Whether equal first elements are enough to take a parameter or a slot for a replica."""
    trainable: bool | None = None
    distributed: bool = False
    """True if the framework knows this as one array across ranks, sharded or replicated."""
    storage: Hashable | None = None
    """Equal for arrays that are the same mutable storage, which ties them."""
    replaces: object | None = None
    """The immutable object that `finish` supersedes, or None for an array filled in place."""
    abstract: bool = False
    """True if there is a shape but no values, as on torch's meta device."""
    staging: Literal["none", "whole", "chunks"] = "none"
    """What `buffer` gives: final memory, or host memory for a whole box or for any part of one."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], value: Any = None) -> None:
        self.shape, self.dtype, self.value = shape, dtype, value
        self.boxes = (Box((0,) * len(shape), shape),)

    def get(self, box: Box) -> NDArray[Any]:
        """Give the values in a part of one of `boxes`, as a view if possible.

        It is called from several threads at once. The result may have any strides, and must stay
        valid for as long as the caller holds it.
        """
        raise NotImplementedError

    def buffer(self, box: Box) -> NDArray[Any]:
        """Give writable host memory, with any strides, for a part of one of `boxes`."""
        raise NotImplementedError

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        """Move a filled buffer to this array's own device."""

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


class Stage(IntEnum):
    """When an object is loaded. Models and plain values come first, and then each `Build`."""

    MODEL = 0
    OPTIMIZER = 1
    STATE = 2
    GRADIENTS = 3
    RANDOM = 4


class Scope(Protocol):
    """What a `Branch` may ask while it lists its content."""

    @property
    def path(self) -> str: ...

    @property
    def restoring(self) -> bool: ...

    @property
    def trust(self) -> bool: ...

    @property
    def saved(self) -> Any:
        """This object's saved tree, with a `Leaf` for each array. None if there is none."""

    def id_of(self, parameter: object, among: object = None) -> Keys | None:
        """Find a parameter's ID by identity, in a stage after `MODEL`. None if the state lacks it.

        `among` is a saved tree that `nest` made. The ID is then the one under which that tree
        knows the parameter, which may differ from its own because of `sources` or ties.
        """

    def arrays(self) -> Sequence[Array]:
        """Give every array that has an ID, in a stage after `MODEL`."""

    def expect(self, value: object, message: str) -> None:
        """Have a save warn with the message, unless the state holds this very object too."""

    def warn(self, message: str) -> None:
        """Tell the user of a restore that goes ahead with less than the whole contract."""


@dataclass(frozen=True, slots=True)
class Branch:
    """An object that holds other things: a model, an optimizer, a generator.

    `content` gives a tree of anything that a state may hold, including `Array` and `Branch`
    instances. It must change nothing, and raises `ContractError` if `scope.saved` does not fit.
    `Fields` in it are matched by key. `rebuild` takes that tree with restored values in it, and
    gives the restored object. There, a kept `Array` is its `value`, and a kept `Branch` is itself.
    In stage `MODEL` it runs again after each `Build` inside it.
    """

    content: Callable[[Scope], object]
    rebuild: Callable[[Any], object]
    stage: Stage = Stage.MODEL
    replaced: bool = False
    """Rebuild from what was saved, whatever its structure. The content only guides placement."""
    per_rank: Resize | None = None
    """Keep it per rank. With another number of ranks: take the first's, ask, or always refuse."""
    role: Role | None = None
    """The role of the arrays inside that have none of their own."""


class Framework(Protocol):
    """Describes a library's objects."""

    def describe(self, value: object) -> Array | Branch | None:
        """Describe an object, or give None to pass it on."""

    def create(self, leaf: Leaf) -> Array:
        """Give an array yet to be made, on the default device, for a leaf that this saved."""

    def random_state(self) -> object | None:
        """Give a tree that stands for the global generators. It must initialise no device."""


class Format(Protocol):
    """Reads and writes one kind of checkpoint."""

    def open(self, location: Location, *, trust: bool) -> Reader:
        """List the leaves, as cheaply as the format allows, and change nothing on disk."""

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        """Store the record durably and atomically, or raise and leave what was there."""


class Group(Protocol):
    """The processes that save or restore together."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, tag: str, data: bytes) -> Sequence[bytes]:
        """Give each rank's data in rank order, or raise `GroupError` naming the absent ranks.

        The nth call with a tag meets the nth call with that tag on the other ranks. Calls with
        different tags may come from different threads at once.
        """


class Engine(Protocol):
    """Finds the groups of one distributed library."""

    def connect(self, native: object | None, timeout: float) -> Group | None:
        """Wrap a native group, or the job's own for None. Give None if there is no such group."""

"""The arithmetic: a base weight plus the scaled product of two factors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Box, cast
from relume_tools._state.arrays import Computed, is_floating, read


@dataclass(eq=False, frozen=True)
class Update:
    """What one pair adds to a weight: `left` times `right`, summed over the rank, and scaled."""

    base: Leaf
    left: Leaf
    right: Leaf
    arrange: Callable[[NDArray[Any]], NDArray[Any]]
    """Puts the axes of the product in the base weight's order."""
    scale: float = 1
    rank_axis: int = -1
    """Which axis of `left` is the rank. In `right` it is the first."""
    stacked: tuple[int, ...] = ()
    """The axes along which a scan has stacked all three. The rest is said of one layer."""

    def __post_init__(self) -> None:
        for leaf in (self.base, self.left, self.right):
            if leaf.omitted:
                raise ContractError(
                    f"{leaf.path} was omitted from the checkpoint; fuse into the base that it was "
                    "trained on, and give this checkpoint as the adapters"
                )
            if not is_floating(leaf.dtype) or leaf.dtype.itemsize < 2:
                raise UnsupportedError(
                    f"{leaf.path} is {leaf.dtype}, and a quantised weight cannot be fused; "
                    "use the weights in 16 or 32 bits"
                )

    def compute(self) -> NDArray[Any]:
        arrays = [read(leaf) for leaf in (self.base, self.left, self.right)]
        if not self.stacked:
            return self._fused(*arrays)
        fused, count = np.empty(self.base.shape, self.base.dtype), len(self.stacked)
        out, *stacks = (np.moveaxis(x, self.stacked, range(count)) for x in (fused, *arrays))
        for layer in np.ndindex(out.shape[:count]):
            out[layer] = self._fused(*(stack[layer] for stack in stacks))
        return fused

    def _fused(self, base: NDArray[Any], left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
        # A float64 weight would lose its own digits in float32.
        work = np.promote_types(np.float32, f"f{base.dtype.itemsize}")
        product = np.tensordot(left.astype(work), right.astype(work), (self.rank_axis, 0))
        fused = self.arrange(product)
        fused *= work.type(self.scale)
        fused += base.astype(work, copy=False)
        return cast(fused, base.dtype, f"{self.base.path}, once fused,")


def misfit(base: Leaf, a: Leaf, b: Leaf) -> ContractError:
    return ContractError(
        f"{a.path} {list(a.shape)} and {b.path} {list(b.shape)} do not make {base.path} "
        f"{list(base.shape)}; they should be (input axes, rank) and (rank, output axes)"
    )


def lazy_leaves(updates: list[Update]) -> list[Leaf]:
    """Give leaves that are computed when they are read, with only a few in memory at a time.

    Each is computed whole, because a product's last bits depend on how it is cut up.
    """
    compute, lock = lru_cache(maxsize=3)(Update.compute), Lock()

    def lazy(update: Update) -> Leaf:
        def get(box: Box) -> NDArray[Any]:
            with lock:
                return np.asarray(compute(update)[box.slices()])

        array = Computed(update.base, update.base.dtype, get)
        return replace(update.base, array=array, tied_to=None, variant="")

    return [lazy(update) for update in updates]

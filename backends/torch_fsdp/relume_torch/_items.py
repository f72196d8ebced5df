"""The markers that a user puts in a state.

Checkpoints store the text `relume_torch._items:Gradients`, so neither name may ever change.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


@dataclass(eq=False)
class Gradients:
    """A model's pending gradients, with those hidden inside FSDP, as an item of a state.

    The other attributes are the caller's record of the accumulation window. They come back
    exactly, and are never applied to the gradients.
    """

    model: nn.Module = field(repr=False)
    microbatches: int = 0
    weight: float = 0.0
    scale: float = 1.0

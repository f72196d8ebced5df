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
    """Stands in a state for a model's gradients, to save in the middle of gradient accumulation.

    It includes those hidden inside FSDP. The other attributes are yours, to record how far the
    accumulation has come. They come back exactly, and are never applied to the gradients.
    """

    model: nn.Module = field(repr=False)
    """The model whose gradients these are."""
    microbatches: int = 0
    """How many microbatches have been accumulated."""
    weight: float = 0.0
    """Their total weight, such as a count of tokens."""
    scale: float = 1.0
    """The scale of the loss that they were computed with."""

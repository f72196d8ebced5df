"""The weights that an export has chosen."""

from dataclasses import dataclass, field
from typing import Any

from relume_tools._state.items import with_dtype


@dataclass
class Weights:
    """A tree of weights, and what to tell the user of it. Each step of choosing may change it."""

    tree: Any
    source: str
    """Where in the checkpoint they are."""
    notes: list[str] = field(default_factory=list)

    def in_dtype(self, dtype: Any) -> Any:
        """Give the tree with its floating-point arrays cast, or as it is if `dtype` is None."""
        # At the top level of a state, a weight called `step` would be taken for a counter.
        return with_dtype({"weights": self.tree}, dtype)["weights"]

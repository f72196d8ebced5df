"""The weights that an export has chosen."""

from dataclasses import dataclass, field
from typing import Any

from relume import ContractError
from relume_tools._state.items import with_dtype
from relume_tools._state.trees import leaves


@dataclass
class Weights:
    """A tree of weights, and what to tell the user of it. Each step of choosing may change it."""

    tree: Any
    source: str
    """Where in the checkpoint they are."""
    notes: list[str] = field(default_factory=list)

    @property
    def omitted(self) -> list[str]:
        return [leaf.path for leaf in leaves(self.tree).values() if leaf.omitted]

    def require_values(self) -> None:
        if omitted := self.omitted:
            raise ContractError(
                f"{omitted[0]} was omitted from the checkpoint; restore it onto its base and save "
                "that, use `relume lora fuse BASE DST --adapters CHECKPOINT`, or for a PEFT "
                "adapter give the folder of its adapter_config.json with --files"
            )

    def in_dtype(self, dtype: Any) -> Any:
        """Give the tree with its floating-point arrays cast, or as it is if `dtype` is None."""
        # At the top level of a state, a weight called `step` would be taken for a counter.
        return with_dtype({"weights": self.tree}, dtype)["weights"]

"""Tensors that a module computes for its `state_dict`, where it has no code that could load them.

One that follows from the module's other tensors comes back with those. Any other has to be equal
in the target already. A save notes its digest, so that a restore knows before it changes anything.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from relume.plugin import Array, Leaf
from relume_torch._framework.digests import hash_of
from relume_torch._framework.tensors import ORDINARY, CopiedArray
from relume_torch._private.modules import customises_loading
from relume_torch._private.tensors import tree_leaves


def has_no_loading_code(module: nn.Module) -> bool:
    return not any(
        customises_loading(part) or type(part).set_extra_state is not nn.Module.set_extra_state
        for part in module.modules()
    )


class UnloadedArray(CopiedArray):
    """One such tensor. `state_dict` calls the module's anew, and `given` is an earlier result."""

    def __init__(
        self, present: Array, key: str, given: dict[str, Any], state_dict: Callable[[], Any]
    ) -> None:
        super().__init__(present)
        self._key, self._given, self._state_dict = key, given, state_dict
        self._digest = hash_of(given[key]).hex()
        self.notes = {**(self.notes or {}), "digest": self._digest}

    def objection(self, leaf: Leaf) -> str | None:
        differs = (leaf.notes or {}).get("digest", self._digest) != self._digest
        if differs and leaf.dtype == self.dtype and self._is_out_of_reach():
            return (
                "its module saves it, and does not load it; give the module a load hook that does, "
                "or name it in keep="
            )
        return super().objection(leaf)

    def _is_out_of_reach(self) -> bool:
        """Say whether it is made anew for each `state_dict`, from none of the other entries."""
        with _Reads() as reads:
            again = self._state_dict().get(self._key)
        if (
            not isinstance(again, torch.Tensor)
            or again.data_ptr() == self._given[self._key].data_ptr()
        ):
            return False
        entries = [entry for entry in self._given.values() if isinstance(entry, torch.Tensor)]
        if any(type(tensor) not in ORDINARY for tensor in (*entries, *reads.tensors)):
            return False
        return {*map(_memory, entries)}.isdisjoint(map(_memory, reads.tensors))


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


class _Reads(TorchFunctionMode):
    """Notes each tensor that an operation is given."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors += filter(torch.is_tensor, tree_leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))

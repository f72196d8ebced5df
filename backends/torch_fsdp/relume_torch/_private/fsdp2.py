"""The private attributes of FSDP2 (`fully_shard`), which is never imported here."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import nn

from relume_torch._private.dtensor import assemble


def is_fsdp_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp._fully_shard")


def is_fully_sharded(module: nn.Module) -> bool:
    """Say whether `fully_shard` manages this module's own parameters."""
    hooks = module._load_state_dict_post_hooks
    return bool(hooks) and any(map(is_fsdp_hook, hooks.values()))


def reshard(module: nn.Module) -> None:
    """Put FSDP2's sharded parameters back in a module, as its `state_dict` would. It is local."""
    for hook in filter(is_fsdp_hook, module._state_dict_pre_hooks.values()):
        hook(module, "", False)


def adopt_parameters(module: nn.Module) -> None:
    """Have FSDP2 take up parameters that have left the meta device."""
    reshard(module)
    for hook in filter(is_fsdp_hook, module._load_state_dict_post_hooks.values()):
        hook(module, None)


def fsdp_modules(model: nn.Module, name: str) -> list[Any]:
    """Give a model's submodules that are of this class of `torch.distributed.fsdp`."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), name, None)
    if kind is None or not torch.distributed.is_initialized():
        return []
    return [module for module in model.modules() if isinstance(module, kind)]


@dataclass(frozen=True)
class UnshardedGradients:
    """A view of the two places where FSDP2 keeps one parameter's gradient until it is reduced.

    `unsharded` is the `grad` of the gathered parameter. `accumulated` is the sum of earlier
    microbatches, in the dtype of the reduction. `put` and `clear` change FSDP2's own objects.
    """

    group: Any
    """FSDP2's `FSDPParamGroup`."""
    record: Any
    """FSDP2's `FSDPParam`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.record._orig_size)

    @property
    def device(self) -> torch.device:
        return self.group.device  # type: ignore[no-any-return]

    @property
    def is_half_reduced(self) -> bool:
        return self.group._partial_reduce_output is not None

    @property
    def _gathered_gradient(self) -> torch.Tensor | None:
        gathered = getattr(self.record, "_unsharded_param", None)
        return None if gathered is None else gathered.grad

    @property
    def _gathered_dtype(self) -> torch.dtype:
        record = self.record
        return record.mp_policy.param_dtype or record.sharded_param.dtype  # type: ignore[no-any-return]

    def gradients(self) -> dict[str, torch.Tensor]:
        found = {
            "unsharded": self._gathered_gradient,
            "accumulated": self.record.unsharded_accumulated_grad,
        }
        return {place: grad for place, grad in found.items() if grad is not None}

    def dtype(self, place: str) -> torch.dtype | None:
        """Give the dtype of a gradient in this place, or None if any will do."""
        if place == "unsharded":
            return self._gathered_dtype
        return self.record.mp_policy.reduce_dtype or self.record.sharded_param.dtype  # type: ignore[no-any-return]

    def template(self) -> Any:
        """Give an empty DTensor like the unsharded parameter under tensor parallelism, or None."""
        record = self.record
        if not record.is_dtensor:
            return None
        # torch 2.11 and older call it `_tp_spec`.
        spec = record._tp_spec if hasattr(record, "_tp_spec") else record._unsharded_dtensor_spec
        return assemble(torch.empty(0, device="meta"), spec.mesh, spec.placements, spec.shape)

    def put(self, place: str, gradient: torch.Tensor) -> None:
        gathered = self._gathered_parameter()
        if place == "accumulated":
            self.record.unsharded_accumulated_grad = gradient
        else:
            gathered.grad = gradient

    def clear(self) -> None:
        self.record.unsharded_accumulated_grad = None
        self._clear_gathered()

    def _gathered_parameter(self) -> Any:
        record = self.record
        if not hasattr(record, "_unsharded_param"):
            # The first gather makes this parameter. Its values are not needed, so none is run.
            sizes = [prod(record.padded_sharded_param_size)]
            ranks = getattr(record.mesh_info, "shard_mesh_size", 1)
            record.init_dtype_attrs(record.mp_policy)
            record.init_all_gather_outputs(sizes, [self._gathered_dtype], ranks, self.device)
            record.init_unsharded_param()
            record.free_unsharded_param()
        return record._unsharded_param

    def _clear_gathered(self) -> None:
        self.group._partial_reduce_output = None
        if self._gathered_gradient is not None:
            self.record._unsharded_param.grad = None


class _SummedInPlace(UnshardedGradients):
    """From torch 2.15 on, the gathered parameter's `grad` is the sum too, in the wider dtype.

    It is saved under the name of the place where an older torch would hold it.
    """

    def gradients(self) -> dict[str, torch.Tensor]:
        if (gradient := self._gathered_gradient) is None:
            return {}
        return {"unsharded" if gradient.dtype == self._gathered_dtype else "accumulated": gradient}

    def dtype(self, place: str) -> torch.dtype | None:
        return self.record.mp_policy.reduce_dtype or self.record.sharded_param.grad_dtype  # type: ignore[no-any-return]

    def put(self, place: str, gradient: torch.Tensor) -> None:
        self._gathered_parameter().grad = gradient
        # `finalize_backward` reduces only the groups that are marked so.
        self.group._post_backward_pending = True

    def clear(self) -> None:
        self._clear_gathered()


def unsharded_gradients(model: nn.Module) -> dict[int, UnshardedGradients]:
    """Give the places of each of FSDP2's sharded parameters, by its id."""
    return {
        id(record.sharded_param): _places_of(group, record)
        for module in fsdp_modules(model, "FSDPModule")
        for group in _parameter_groups(module._get_fsdp_state())
        for record in group.fsdp_params
    }


def _places_of(group: Any, record: Any) -> UnshardedGradients:
    sums_in_place = hasattr(type(record), "unsharded_grad_dtype")
    return (_SummedInPlace if sums_in_place else UnshardedGradients)(group, record)


def offloaded_parameters(model: nn.Module) -> list[torch.Tensor]:
    """Give the sharded parameters that `CPUOffloadPolicy` keeps on the host."""
    records = (places.record for places in unsharded_gradients(model).values())
    return [record.sharded_param for record in records if record.offload_to_cpu]


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    # In torch 2.11 and older, a module has one group at most.
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]

"""Every use of the private attributes of DTensor and FSDP. It imports neither until one is met."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from relume import UnsupportedError


def local_part(tensor: Any) -> torch.Tensor:
    """Give a DTensor's own local tensor. `to_local` gives a view that autograd knows of."""
    local = tensor._local_tensor
    return local.wait() if hasattr(local, "trigger_wait") else local  # type: ignore[no-any-return]


def sharding_of(placement: Any) -> tuple[int, int] | None:
    """Give the axis that a placement shards, and into how many strides it is cut beforehand."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    if isinstance(placement, _StridedShard):
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if type(placement) is Shard else None


def reorders(tensor: Any) -> bool:
    """Say whether a DTensor's mesh dimensions shard it in another order than left to right."""
    spec = tensor._spec
    return bool(spec.shard_order) and not spec.is_default_device_order(spec.shard_order)


def assemble(
    local: Any, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> torch.Tensor:
    """Make a DTensor. `from_local` would move an offloaded part to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = tuple(prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
    meta = TensorMeta(torch.Size(shape), strides, local.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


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


def _instances(model: nn.Module, name: str) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), name, None)
    if kind is None or not torch.distributed.is_initialized():
        return []
    return [module for module in model.modules() if isinstance(module, kind)]


class Hiding(NamedTuple):
    """Where FSDP2 keeps one parameter's gradient while it is not reduced."""

    group: Any
    record: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.record._orig_size)

    @property
    def device(self) -> torch.device:
        return self.group.device  # type: ignore[no-any-return]

    @property
    def is_half_reduced(self) -> bool:
        return self.group._partial_reduce_output is not None

    def gradients(self) -> dict[str, torch.Tensor]:
        unsharded = getattr(self.record, "_unsharded_param", None)
        found = {
            "unsharded": None if unsharded is None else unsharded.grad,
            "accumulated": self.record.unsharded_accumulated_grad,
        }
        return {place: grad for place, grad in found.items() if grad is not None}

    def dtype(self, place: str) -> torch.dtype:
        policy = self.group.mp_policy
        chosen = policy.reduce_dtype if place == "accumulated" else policy.param_dtype
        return chosen or self.record.sharded_param.dtype  # type: ignore[no-any-return]

    def template(self) -> Any:
        """Give an empty DTensor like the unsharded parameter under tensor parallelism, or None."""
        if (spec := self.record._unsharded_dtensor_spec) is None:
            return None
        return assemble(torch.empty(0, device="meta"), spec.mesh, spec.placements, spec.shape)

    def put(self, place: str, gradient: torch.Tensor) -> None:
        record, group = self.record, self.group
        if not hasattr(record, "_unsharded_param"):
            # The first gather makes this parameter. Its values are not needed, so none is run.
            sizes = [prod(record.padded_sharded_param_size)]
            ranks = getattr(record.mesh_info, "shard_mesh_size", 1)
            record.init_all_gather_outputs(sizes, [self.dtype("unsharded")], ranks, group.device)
            record.init_unsharded_param()
            record.free_unsharded_param()
        if place == "accumulated":
            record.unsharded_accumulated_grad = gradient
        else:
            record._unsharded_param.grad = gradient

    def clear(self) -> None:
        self.group._partial_reduce_output = self.record.unsharded_accumulated_grad = None
        if hasattr(self.record, "_unsharded_param"):
            self.record._unsharded_param.grad = None


def hidings(model: nn.Module) -> dict[int, Hiding]:
    """Give the hiding place of each of FSDP2's sharded parameters, by its id."""
    return {
        id(record.sharded_param): Hiding(group, record)
        for module in _instances(model, "FSDPModule")
        for group in module._get_fsdp_state()._fsdp_param_groups
        for record in group.fsdp_params
    }


class Stretch(NamedTuple):
    """One of the parameters in a flat one, and the part of it that this rank holds."""

    identity: object
    original: nn.Parameter | None
    """The parameter that the user sees, with `use_orig_params=True`."""
    shape: tuple[int, ...]
    start: int
    length: int
    offset: int
    """Where that part begins in this rank's shard of the flat parameter."""


def is_flattened(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def stretches(flat: Any) -> list[Stretch]:
    """List what is in one of FSDP1's flat parameters. Any other parameter has nothing."""
    return [stretch(flat, index) for index in range(len(getattr(flat, "_shard_param_infos", ())))]


def stretch(flat: Any, index: int) -> Stretch:
    held = flat._shard_param_infos[index]
    original = None if flat._params is None else flat._params[index]
    identity = flat._param_infos[index] if original is None else original
    where = held.intra_param_start_idx or 0, held.numel_in_shard or 0, held.offset_in_shard or 0
    return Stretch(identity, original, tuple(flat._shapes[index]), *where)


def resting_shape(flat: Any, stretch: Stretch) -> tuple[int, ...]:
    """Give the shape in which an optimizer sees a stretch's parameter."""
    if stretch.original is None:
        return tuple(flat._sharded_size)
    return stretch.shape if is_replicated(flat) else (stretch.length,)


def is_replicated(flat: Any) -> bool:
    """Say whether every rank holds all of a flat parameter, as under `NO_SHARD`."""
    return bool(flat._sharded_size == flat._unpadded_unsharded_size) and flat.numel() > 1


class FlatGroup:
    """One of FSDP1's flat parameters."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._handle = wrapper, wrapper._handle
        self.parameter = flat = self._handle.flat_param
        self.stretches = stretches(flat)
        self.is_sharded: bool = self._handle.uses_sharded_strategy
        self.unsharded_size: int = prod(flat._unpadded_unsharded_size)
        if wrapper.training_state.name == "SUMMON_FULL_PARAMS":
            raise UnsupportedError("it is inside summon_full_params; call relume outside it")
        if any(flat._param_extensions) or not all(flat._contiguities):
            raise UnsupportedError(
                "FSDP1 has flattened tensor-parallel or non-contiguous parameters; use fully_shard"
            )

    @property
    def shard(self) -> torch.Tensor:
        """This rank's part. After a forward pass the parameter itself may be the gathered whole."""
        return getattr(self.parameter, "_local_shard", self.parameter.data)  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self._handle.device  # type: ignore[no-any-return]

    def homes(self) -> Iterator[tuple[nn.Module, str, int]]:
        """Give each module and name that stands for a stretch, with the stretch's index."""
        indices = {}
        for index, info in enumerate(self.parameter._param_infos):
            indices[info.module, info.param_name] = index
            yield info.module, info.param_name, index
        for tie in self.parameter._shared_param_infos:
            yield tie.module, tie.param_name, indices[tie.prim_module, tie.prim_param_name]

    def unreduced_gradients(self) -> dict[str, torch.Tensor]:
        """Under `no_sync`, give the whole flat gradient and any shard that was reduced before."""
        flat = self.parameter
        if not self.is_sharded or flat.grad is None or flat.grad.shape == flat._sharded_size:
            return {}
        # zero_grad() clears the original parameters alone, and FSDP follows suit later.
        if flat._params is not None and all(original.grad is None for original in flat._params):
            return {}
        if self._handle._offload_params:
            raise UnsupportedError("FSDP1 cannot keep unreduced gradients with CPU offloading")
        reduced = getattr(flat, "_saved_grad_shard", None)
        return {"flat": flat.grad} | ({} if reduced is None else {"flat_reduced": reduced})

    def put_unreduced(self, place: str, gradient: torch.Tensor) -> None:
        flat = self.parameter
        if place == "flat_reduced":
            flat._saved_grad_shard = gradient
            return
        # An assignment to `grad` insists on the shard's shape.
        flat.grad = torch.empty_like(flat)
        flat.grad.data = gradient
        if flat._params is not None:
            self._handle._use_unsharded_grad_views()

    def reset(self) -> None:
        """Drop every gradient, and any gathered copy of the old values."""
        from torch.distributed.fsdp._runtime_utils import _reshard

        flat = self.parameter
        flat.grad = None
        vars(flat).pop("_saved_grad_shard", None)
        for original in flat._params or ():
            original.grad = None
        # The root keeps its gathered copy after a forward pass, and would use it for the next.
        is_gathered = hasattr(flat, "_full_param_padded") and not self._handle.needs_unshard()
        if is_gathered or flat.data_ptr() != self.shard.data_ptr():
            _reshard(self._wrapper, self._handle, True)


def flat_groups(model: nn.Module) -> list[FlatGroup]:
    wrappers = _instances(model, "FullyShardedDataParallel")
    return [FlatGroup(wrapper) for wrapper in wrappers if wrapper._handle]

"""The private attributes of FSDP1, which is not imported until it is met."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from relume import UnsupportedError
from relume_torch._private.fsdp2 import fsdp_modules


class Stretch(NamedTuple):
    """One of the parameters in a flat one, and the part of it that this rank holds."""

    identity: object
    """What stands for it among a model's IDs: `original`, or else FSDP1's record of it."""
    original: nn.Parameter | None
    """The parameter that the user sees, with `use_orig_params=True`."""
    shape: tuple[int, ...]
    start: int
    """Where this rank's part begins in the parameter's own flattened values."""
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
    return Stretch(
        identity=identity,
        original=original,
        shape=tuple(flat._shapes[index]),
        start=held.intra_param_start_idx or 0,
        length=held.numel_in_shard or 0,
        offset=held.offset_in_shard or 0,
    )


def optimizer_shape(flat: Any, stretch: Stretch) -> tuple[int, ...]:
    """Give the shape in which an optimizer sees a stretch's parameter."""
    if stretch.original is None:
        return tuple(flat._sharded_size)
    return stretch.shape if is_replicated(flat) else (stretch.length,)


def is_replicated(flat: Any) -> bool:
    """Say whether every rank holds all of a flat parameter, as under `NO_SHARD`."""
    return bool(flat._sharded_size == flat._unpadded_unsharded_size) and flat.numel() > 1


class FlatGroup:
    """A view of one of FSDP1's flat parameters. Its properties and lists change nothing."""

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

    def owners(self) -> Iterator[tuple[nn.Module, str, int]]:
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
        gradients = {"flat": flat.grad}
        if (reduced := getattr(flat, "_saved_grad_shard", None)) is not None:
            gradients["flat_reduced"] = reduced
        return gradients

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

    def adopt_gradients(self) -> None:
        """Gather the gradients that were assigned to the original parameters into the flat one.

        FSDP1 does so itself at the next forward pass, but under `NO_SHARD` torch 2.7 and 2.8 raise.
        """
        if self.is_sharded or self._handle._offload_params or torch.__version__ >= "2.9":
            return
        gathered = None
        for part in self.stretches:
            if part.original is not None and part.original.grad is not None:
                if gathered is None:
                    gathered = self.parameter.grad = torch.zeros_like(self.parameter)
                view = gathered.narrow(0, part.offset, part.length).view_as(part.original)
                part.original.grad = view.copy_(part.original.grad)

    def clear_gradients(self) -> None:
        flat = self.parameter
        flat.grad = None
        vars(flat).pop("_saved_grad_shard", None)
        for original in flat._params or ():
            original.grad = None

    def reshard(self) -> None:
        """Drop any gathered copy of the old values."""
        from torch.distributed.fsdp._runtime_utils import _reshard

        flat = self.parameter
        # The root keeps its gathered copy after a forward pass, and would use it for the next.
        is_gathered = hasattr(flat, "_full_param_padded") and not self._handle.needs_unshard()
        if is_gathered or flat.data_ptr() != self.shard.data_ptr():
            _reshard(self._wrapper, self._handle, True)


def flat_groups(model: nn.Module) -> list[FlatGroup]:
    wrappers = fsdp_modules(model, "FullyShardedDataParallel")
    return [FlatGroup(wrapper) for wrapper in wrappers if wrapper._handle]

"""The places where a gradient waits for its reduction, each valid on its own rank only."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Fields, Scope
from relume_torch._framework.arrays import PiecedArray
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.layouts import Layout
from relume_torch._framework.tensors import is_dtensor, layout_of
from relume_torch._private import dtensor, fsdp1, fsdp2
from relume_torch._private.fsdp1 import FlatGroup
from relume_torch._private.fsdp2 import UnshardedGradients


class _Expected(NamedTuple):
    """What a place holds. None leaves a property to what was saved."""

    device: torch.device
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    like: Any = None
    """A DTensor of the gradient's mesh and global shape, if the gradient is one."""


class Places:
    """The places where one parameter's unreduced gradients may be. An ordinary one has none.

    A subclass for each kind of parallelism says what is there now, what fits there, and how to put
    a gradient back. They own no gradient, and only `put` changes the model.
    """

    def _found(self) -> dict[str, torch.Tensor]:
        return {}

    def _expected(self, place: str) -> _Expected | None:
        return None

    def _put(self, place: str, gradient: torch.Tensor) -> None:
        raise NotImplementedError

    def _signature(self) -> object:
        """Give what else must be the same for saved gradients to mean the same."""

    def describe(self) -> Fields:
        described = Fields()
        for place, gradient in self._found().items():
            described[place] = Fields(values=gradient, placements=None, layout=self._signature())
            if is_dtensor(gradient):
                from relume_torch._framework.mesh import format_placements

                local = dtensor.local_part(gradient)
                described[place].update(values=local, placements=format_placements(gradient))
        return described

    def offer(self, scope: Scope) -> Fields | None:
        if not isinstance(scope.saved, dict):
            return None
        return Fields((place, self._offer(place, saved)) for place, saved in scope.saved.items())

    def _offer(self, place: str, saved: Any) -> Fields:
        expected = self._expected(place)
        if expected is None or not self._fits(saved, expected):
            raise ContractError(
                "it is an unreduced gradient that only the same kind of parallelism can hold; "
                "shard the model as before, or leave the gradients out of the target"
            )
        if expected.like is not None:
            from relume_torch._framework.mesh import parse_placements

            parse_placements(saved["placements"], expected.like)
        leaf = saved["values"]
        layout = Layout(expected.shape or leaf.shape, expected.device)
        values = PiecedArray(layout, expected.dtype or dtype_of(leaf))
        return Fields(values=values, placements=None, layout=None)

    def _fits(self, saved: Any, expected: _Expected) -> bool:
        if not isinstance(saved["values"], Leaf):
            return False
        was_dtensor, is_dtensor_now = saved["placements"] is not None, expected.like is not None
        return was_dtensor == is_dtensor_now and saved["layout"] == self._signature()

    def put(self, restored: Fields | None) -> None:
        for place, parts in (restored or {}).items():
            gradient, expected = parts["values"], self._expected(place)
            if expected and (like := expected.like) is not None:
                from relume_torch._framework.mesh import parse_placements

                placements = parse_placements(parts["placements"], like)
                gradient = dtensor.assemble(gradient, like.device_mesh, placements, like.shape)
            self._put(place, gradient)


class _MeshPlaces(Places):
    """A DTensor's own `grad` may be partial, and FSDP2 keeps two more gradients apart from it."""

    def __init__(self, parameter: Any, unsharded: UnshardedGradients | None) -> None:
        self._parameter, self._unsharded = parameter, unsharded

    def _found(self) -> dict[str, torch.Tensor]:
        from relume_torch._framework.mesh import is_unreduced

        if self._unsharded and self._unsharded.is_half_reduced:
            raise UnsupportedError(
                "HSDP holds gradients that are scattered but not all-reduced; save at the end of "
                "the window, or accumulate with set_requires_gradient_sync(False) instead of "
                "set_requires_all_reduce(False)"
            )
        found = self._unsharded.gradients() if self._unsharded else {}
        own = self._parameter.grad
        if own is not None and is_unreduced(own):
            found["grad"] = own
        return found

    def _expected(self, place: str) -> _Expected | None:
        parameter, unsharded = self._parameter, self._unsharded
        if place == "grad":
            return _Expected(layout_of(parameter).device, dtype=parameter.dtype, like=parameter)
        if unsharded is None or place not in ("unsharded", "accumulated"):
            return None
        like = unsharded.template()
        shape = unsharded.shape if like is None else None
        return _Expected(unsharded.device, shape=shape, dtype=unsharded.dtype(place), like=like)

    def _signature(self) -> object:
        return self._parameter.device_mesh.mesh.tolist() if self._is_parallel else None

    @property
    def _is_parallel(self) -> bool:
        return self._unsharded is None or self._unsharded.template() is not None

    def _put(self, place: str, gradient: torch.Tensor) -> None:
        if place == "grad" or self._unsharded is None:
            self._parameter.grad = gradient
        else:
            self._unsharded.put(place, gradient)


class FlatPlaces(Places):
    """Under `no_sync`, FSDP1 keeps one gradient for all of a flat parameter."""

    def __init__(self, group: FlatGroup) -> None:
        self._group = group

    def _found(self) -> dict[str, torch.Tensor]:
        return self._group.unreduced_gradients()

    def _expected(self, place: str) -> _Expected | None:
        group = self._group
        shapes = {"flat": (group.unsharded_size,), "flat_reduced": tuple(group.shard.shape)}
        return _Expected(group.device, shape=shapes[place]) if place in shapes else None

    def _signature(self) -> object:
        return [stretch.shape for stretch in self._group.stretches]

    def _put(self, place: str, gradient: torch.Tensor) -> None:
        self._group.put_unreduced(place, gradient)


class _UsedPlaces(Places):
    """With `find_unused_parameters`, DDP reduces only what it saw a backward pass reach."""

    def __init__(self, parameter: torch.Tensor, wrapper: DistributedDataParallel) -> None:
        self._parameter, self._wrapper = parameter, wrapper

    def _found(self) -> dict[str, torch.Tensor]:
        is_pending = not self._wrapper.require_forward_param_sync
        is_used = is_pending and self._parameter.grad is not None
        return {"used": torch.ones((), dtype=torch.bool, device="cpu")} if is_used else {}

    def _expected(self, place: str) -> _Expected | None:
        return _Expected(torch.device("cpu")) if place == "used" else None

    def _put(self, place: str, gradient: torch.Tensor) -> None:
        # DDP marks a parameter as used in a backward hook, and nowhere else. So run that hook on
        # zeros. Outside a forward pass it starts no reduction.
        parameter, pending = self._parameter, self._parameter.grad
        parameter.grad = None
        parameter.backward(torch.zeros_like(parameter))  # type: ignore[no-untyped-call]
        parameter.grad = pending
        self._wrapper.require_forward_param_sync = False


def places_by_parameter(model: nn.Module) -> dict[int, Places]:
    """Give the places of each parameter that has any, by its id. FSDP1's are not among them."""
    places: dict[int, Places] = {}
    fsdp2_places = fsdp2.unsharded_gradients(model)
    for module in model.modules():
        fsdp2.reshard(module)
        if fsdp2.is_fully_sharded(module) and not fsdp2_places:
            raise UnsupportedError("Gradients needs the module that fully_shard was given")
        for parameter in filter(is_dtensor, module.parameters(recurse=False)):
            places[id(parameter)] = _MeshPlaces(parameter, fsdp2_places.get(id(parameter)))
        if isinstance(module, DistributedDataParallel) and module.find_unused_parameters:
            places |= {id(own): _UsedPlaces(own, module) for own in module.parameters()}
    return places


def clear_unreduced(model: nn.Module, spared: Container[int] = ()) -> None:
    """Drop the gradients that `zero_grad` cannot see, but for the parameters of these IDs."""
    for identity, unsharded in fsdp2.unsharded_gradients(model).items():
        if identity not in spared:
            unsharded.clear()
    for group in fsdp1.flat_groups(model):
        held = group.parameter, *(stretch.original for stretch in group.stretches)
        if not any(id(parameter) in spared for parameter in held):
            group.clear_gradients()
        group.reshard()

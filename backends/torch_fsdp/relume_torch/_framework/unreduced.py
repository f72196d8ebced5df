"""The places where a gradient waits for its reduction, each valid on its own rank only."""

from __future__ import annotations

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

    shape: tuple[int, ...] | None
    dtype: torch.dtype | None
    device: torch.device
    like: Any = None
    """A DTensor of the gradient's mesh and global shape, if the gradient is one."""


class Places:
    """The places of one parameter. An ordinary one has none."""

    def _found(self) -> dict[str, torch.Tensor]:
        return {}

    def _expected(self, place: str) -> _Expected | None:
        return None

    def _put(self, place: str, gradient: torch.Tensor) -> None:
        raise NotImplementedError

    def _signature(self) -> object:
        """Give what else must be the same for saved gradients to mean the same."""

    def describe(self) -> Fields | None:
        described = Fields()
        for place, gradient in self._found().items():
            described[place] = Fields(values=gradient, placements=None, layout=self._signature())
            if is_dtensor(gradient):
                from relume_torch._framework.mesh import spell_placements

                local = dtensor.local_part(gradient)
                described[place].update(values=local, placements=spell_placements(gradient))
        return described or None

    def offer(self, scope: Scope) -> Fields | None:
        if not isinstance(scope.saved, dict):
            return None
        return Fields((place, self._offer(place, saved)) for place, saved in scope.saved.items())

    def _offer(self, place: str, saved: Any) -> Fields:
        expected = self._expected(place)
        if (
            expected is None
            or not isinstance(leaf := saved["values"], Leaf)
            or (saved["placements"] is None) != (expected.like is None)
            or saved["layout"] != self._signature()
        ):
            raise ContractError(
                "it is an unreduced gradient that only the same kind of parallelism can hold; "
                "shard the model as before, or leave the gradients out of the target"
            )
        if expected.like is not None:
            from relume_torch._framework.mesh import parse_placements

            parse_placements(saved["placements"], expected.like)
        layout = Layout(expected.shape or leaf.shape, expected.device)
        values = PiecedArray(layout, expected.dtype or dtype_of(leaf))
        return Fields(values=values, placements=None, layout=None)

    def put(self, restored: Fields | None) -> None:
        for place, parts in (restored or {}).items():
            gradient, expected = parts["values"], self._expected(place)
            if expected and (like := expected.like) is not None:
                from relume_torch._framework.mesh import parse_placements

                placements = parse_placements(parts["placements"], like)
                gradient = dtensor.assemble(gradient, like.device_mesh, placements, like.shape)
            self._put(place, gradient)


class _MeshPlaces(Places):
    """A DTensor's own gradient may be partial, and FSDP2 hides two more."""

    def __init__(self, parameter: Any, hiding: UnshardedGradients | None) -> None:
        self._parameter, self._hiding = parameter, hiding

    def _found(self) -> dict[str, torch.Tensor]:
        from relume_torch._framework.mesh import is_unreduced

        if self._hiding and self._hiding.is_half_reduced:
            raise UnsupportedError(
                "HSDP holds gradients that are scattered but not all-reduced; save at the end of "
                "the window, or accumulate with set_requires_gradient_sync(False) instead of "
                "set_requires_all_reduce(False)"
            )
        found, own = self._hiding.gradients() if self._hiding else {}, self._parameter.grad
        return found | {"grad": own} if own is not None and is_unreduced(own) else found

    def _expected(self, place: str) -> _Expected | None:
        parameter, hiding = self._parameter, self._hiding
        if place == "grad":
            return _Expected(None, parameter.dtype, layout_of(parameter).device, parameter)
        if hiding is None or place not in ("unsharded", "accumulated"):
            return None
        like = hiding.template()
        return _Expected(
            hiding.shape if like is None else None, hiding.dtype(place), hiding.device, like
        )

    def _signature(self) -> object:
        return self._parameter.device_mesh.mesh.tolist() if self._is_parallel else None

    @property
    def _is_parallel(self) -> bool:
        return self._hiding is None or self._hiding.template() is not None

    def _put(self, place: str, gradient: torch.Tensor) -> None:
        if place == "grad" or self._hiding is None:
            self._parameter.grad = gradient
        else:
            self._hiding.put(place, gradient)


class FlatPlaces(Places):
    """Under `no_sync`, FSDP1 keeps one gradient for all of a flat parameter."""

    def __init__(self, group: FlatGroup) -> None:
        self._group = group

    def _found(self) -> dict[str, torch.Tensor]:
        return self._group.unreduced_gradients()

    def _expected(self, place: str) -> _Expected | None:
        group = self._group
        shapes = {"flat": (group.unsharded_size,), "flat_reduced": tuple(group.shard.shape)}
        return _Expected(shapes[place], None, group.device) if place in shapes else None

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
        return _Expected(None, None, torch.device("cpu")) if place == "used" else None

    def _put(self, place: str, gradient: torch.Tensor) -> None:
        # Only its hook can make the note, and outside a forward pass the hook does nothing else.
        parameter, pending = self._parameter, self._parameter.grad
        parameter.grad = None
        parameter.backward(torch.zeros_like(parameter))  # type: ignore[no-untyped-call]
        parameter.grad = pending
        self._wrapper.require_forward_param_sync = False


def places_by_parameter(model: nn.Module) -> dict[int, Places]:
    """Give the places of each parameter that has any, by its id. FSDP1's are not among them."""
    places: dict[int, Places] = {}
    hidings = fsdp2.unsharded_gradients(model)
    for module in model.modules():
        fsdp2.reshard(module)
        if fsdp2.is_fully_sharded(module) and not hidings:
            raise UnsupportedError("Gradients needs the module that fully_shard was given")
        for parameter in filter(is_dtensor, module.parameters(recurse=False)):
            places[id(parameter)] = _MeshPlaces(parameter, hidings.get(id(parameter)))
        if isinstance(module, DistributedDataParallel) and module.find_unused_parameters:
            places |= {id(own): _UsedPlaces(own, module) for own in module.parameters()}
    return places


def clear_unreduced(model: nn.Module) -> None:
    """Drop the gradients that `zero_grad` cannot see."""
    for hiding in fsdp2.unsharded_gradients(model).values():
        hiding.clear()
    for group in fsdp1.flat_groups(model):
        group.reset()

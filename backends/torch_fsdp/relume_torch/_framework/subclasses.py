"""Tensor subclasses that are made of other tensors, such as quantised weights and 8-bit moments.

One is saved as the parts that its `__tensor_flatten__` names, beside a header under the key
`tensor_subclass`. A `.pt` file has no context in that header, and all the attributes beside it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch.autograd.graph import increment_version

from relume import ContractError, Leaf, UnsupportedError
from relume.plugin import Array, Box, Branch, Fields, Scope
from relume_torch._framework import contexts
from relume_torch._framework.arrays import PiecedArray, ReadsAnother
from relume_torch._framework.destinations import Destination, device_of, real_device
from relume_torch._framework.dtypes import BY_NAME, dtype_of, name_of
from relume_torch._framework.layouts import Layout
from relume_torch._framework.tensors import ORDINARY, dense_array, is_dtensor, local_part, trains_as
from relume_torch._private import dtensor
from relume_torch._private.tensors import (
    bare_subclass,
    flatten,
    has_parts,
    master_name,
    swap_in,
    unflatten,
)

HEADER = "tensor_subclass"
_SCALARS = (type(None), bool, int, float)


def is_composite(tensor: object) -> bool:
    """Say whether this is a tensor that is saved as its parts, or a DTensor of one."""
    if type(tensor) in ORDINARY or not isinstance(tensor, torch.Tensor) or not has_parts(tensor):
        return False
    local = local_part(tensor)
    return has_parts(local) and not local.is_nested and not has_master(local)


def has_master(tensor: torch.Tensor) -> bool:
    return master_name(local_part(tensor)) is not None


def is_saved_subclass(saved: object) -> bool:
    return isinstance(saved, dict) and isinstance(saved.get(HEADER), dict)


def shares_parts(tensor: torch.Tensor, other: object) -> bool:
    """Say whether two composite tensors are made of the same memory, as after `detach`."""
    return isinstance(other, torch.Tensor) and _memory_of(tensor) == _memory_of(other)


def _memory_of(tensor: torch.Tensor) -> object:
    if is_composite(tensor):
        return [_memory_of(part) for part in flatten(local_part(tensor))[0].values()]
    return None if tensor.is_meta else dense_array(tensor).storage


def describe_subclass(tensor: torch.Tensor, *, is_buffer: bool = False) -> Branch:
    """Describe a composite tensor, which is filled in place."""
    live = _LiveSubclass(tensor, tensor, is_buffer=is_buffer)
    # How a shard's parts divide the whole is known only to its class.
    return Branch(live.content, live.rebuild, per_rank="never" if is_dtensor(tensor) else None)


def new_subclass(device: torch.device, like: torch.Tensor | None = None) -> Branch:
    """Give the target for a composite tensor that is yet to be made.

    A saved shard becomes a DTensor that is placed as `like` is.
    """
    new = _NewSubclass(real_device(device), like)
    return Branch(new.content, new.rebuild)


def _shard_of(tensor: Any) -> tuple[Any, ...] | None:
    """Say which shard of which whole a DTensor's local part is."""
    if tensor is None or not is_dtensor(tensor):
        return None
    mesh = tensor.device_mesh
    placements = tuple(map(repr, tensor.placements))
    return tuple(tensor.shape), placements, tuple(mesh.shape), tuple(mesh.get_coordinate() or ())


def _require_same_shard(header: dict[str, Any], tensor: torch.Tensor | None) -> None:
    saved, own = header.get("shard"), _shard_of(tensor)
    if saved != own:
        raise ContractError(
            f"it was saved as {_shard_text(saved)}, and the target is {_shard_text(own)}; a "
            "tensor subclass cannot be resharded, so use the same mesh"
        )


def _shard_text(shard: object) -> str:
    return "a whole tensor" if shard is None else f"the shard {shard!a}"


class _LiveSubclass:
    """Lists and fills one composite tensor, for one save or restore.

    `outermost` is what the model holds: the tensor itself, or one that it is a part of.
    """

    def __init__(self, tensor: torch.Tensor, outermost: torch.Tensor, *, is_buffer: bool) -> None:
        self._tensor, self._outermost, self._is_buffer = tensor, outermost, is_buffer
        self._local = local_part(tensor)
        self._parts, self._context = flatten(self._local)
        self._destinations = [
            Destination(part, device_of(tensor)) for part in self._parts.values() if part.is_meta
        ]
        self._saved_header: dict[str, Any] | None = None
        """Set once it has been read, so never if it is kept."""
        self._attributes: list[str] = []
        """What a `.pt` file has beside the parts."""

    def content(self, scope: Scope) -> Fields:
        saved = scope.saved

        def header(scope: Scope) -> dict[str, Any]:
            if scope.restoring:
                self._check(scope.saved, saved)
            return self._header()

        fields = Fields({HEADER: Branch(header, self._take_header, replaced=True)})
        for index, (name, part) in enumerate(self._parts.items()):
            fields[name] = self._describe(part, is_first=index == 0)
        if is_saved_subclass(saved) and "context" not in saved[HEADER]:
            self._attributes = [name for name in saved if name not in fields]
            for name in self._attributes:
                own = getattr(self._local, name, None)
                fields[name] = own if type(own) in _SCALARS else _unread()
        return fields

    def _header(self) -> dict[str, Any]:
        local = self._local
        return {
            "class": contexts.stored_name(type(local)),
            "size": tuple(local.shape),
            "stride": local.stride(),
            "dtype": name_of(local.dtype),
            "context": contexts.encode(self._context),
            "shard": _shard_of(self._tensor),
        }

    def _describe(self, part: torch.Tensor, *, is_first: bool) -> Array | Branch:
        if is_composite(part):
            inner = _LiveSubclass(part, self._outermost, is_buffer=self._is_buffer)
            return Branch(inner.content, inner.rebuild)
        array = dense_array(part)
        if is_first:
            # An optimizer finds the parameter's ID through this part.
            array = _StandIn(array, self._outermost)
        return trains_as(array, self._outermost, is_buffer=self._is_buffer)

    def _check(self, header: Any, saved: Any) -> None:
        if not isinstance(header, dict) or not isinstance(saved, dict):
            raise ContractError("the target is a tensor subclass, and none was saved there")
        _require_same_shard(header, self._tensor)
        # A class may move to another module between two releases of its library.
        was = str(header.get("class")).rpartition(":")[2], header.get("dtype"), header.get("size")
        now = type(self._local).__qualname__, name_of(self._local.dtype), tuple(self._local.shape)
        if was != now:
            raise ContractError(
                f"it was saved as {was!a}, and the target is {now}; build it as it was saved, or "
                "name it in keep="
            )
        names = {name for name, part in saved.items() if _is_tensor(part)}
        if lacking := names - self._parts.keys():
            raise ContractError(
                f"it was saved with the parts {sorted(lacking)!a}, which the target lacks; build "
                "it as it was saved"
            )
        self._context_from(header)
        for name in self._attributes:
            own, was_scalar = getattr(self._local, name, None), type(saved[name]) in _SCALARS
            if hasattr(self._local, name) and was_scalar != (type(own) in _SCALARS):
                raise ContractError(
                    f"its {name!a} was saved as {saved[name]!a}, and the target's is {own!a}; "
                    "build it as it was saved"
                )

    def _context_from(self, header: dict[str, Any] | None) -> Any:
        if not header or "context" not in header:
            return self._context
        if header["context"] == contexts.encode(self._context):
            return self._context
        return contexts.decode(header["context"], device_of(self._tensor), self._context)

    def _take_header(self, header: dict[str, Any]) -> None:
        self._saved_header = header

    def rebuild(self, restored: Fields) -> torch.Tensor:
        local, context = self._local, self._context_from(self._saved_header)
        if context is not self._context or local.is_meta:
            # The saved parts mean what the saved context says, so the tensor takes that too.
            made = unflatten(type(local), self._parts, context, local.shape, local.stride())
            if local.is_meta:
                self._leave_meta(made)
            vars(local).update(vars(made))
        for name in self._attributes:
            if hasattr(local, name) and type(getattr(local, name)) in _SCALARS:
                setattr(local, name, restored[name])
        return self._tensor

    def _leave_meta(self, made: torch.Tensor) -> None:
        tensor: Any = self._tensor
        if tensor is not self._local:
            made = dtensor.assemble(made, tensor.device_mesh, tensor.placements, tensor.shape)
        swap_in(tensor, made)


class _StandIn(ReadsAnother):
    """A part of a composite tensor that goes by that tensor's identity, and is otherwise itself."""

    framework = "torch"

    def __init__(self, part: Array, whole: torch.Tensor) -> None:
        super().__init__(part.shape, part.dtype, whole)
        self._read_from(part)
        self.boxes, self.distributed, self.storage = part.boxes, part.distributed, part.storage
        self.variant, self.notes = part.variant, part.notes
        self.abstract, self.staging = part.abstract, part.staging

    def buffer(self, box: Box) -> NDArray[Any]:
        return self._source.buffer(box)

    def put(self, box: Box, buffer: NDArray[Any]) -> None:
        self._source.put(box, buffer)

    def objection(self, leaf: Leaf) -> str | None:
        return self._source.objection(leaf)

    def finish(self) -> object:
        self._source.finish()
        increment_version(self.value)
        return self.value


class _NewSubclass:
    """Makes one composite tensor from what was saved. It owns nothing until `rebuild`."""

    def __init__(self, device: torch.device, like: Any) -> None:
        self._device, self._like = device, like

    def content(self, scope: Scope) -> Fields:
        saved = scope.saved
        if not is_saved_subclass(saved):
            raise ContractError("the target is a tensor subclass, and none was saved there")
        header = self._header = saved[HEADER]
        self._kind = contexts.loaded_class(header.get("class"))
        if not issubclass(self._kind, torch.Tensor) or not hasattr(
            self._kind, "__tensor_unflatten__"
        ):
            raise ContractError(f"{header['class']!a} is no tensor with __tensor_unflatten__")
        _require_same_shard(header, self._like)
        if "context" in header:
            self._context = contexts.decode(header["context"], self._device)
        return Fields({HEADER: _unread()}, **dict(self._targets(saved)))

    def _targets(self, saved: dict[str, Any]) -> Iterator[tuple[str, object]]:
        for name, part in saved.items():
            if isinstance(part, Leaf) and part.omitted:
                raise ContractError(
                    "it was omitted from the checkpoint, so the target must hold it"
                )
            if isinstance(part, Leaf):
                layout = Layout(part.shape, self._device).ordered_as(part)
                yield name, PiecedArray(layout, dtype_of(part))
            elif is_saved_subclass(part):
                yield name, new_subclass(self._device)
            elif name == HEADER:
                continue
            elif isinstance(part, dict) or str(part).startswith("torch."):
                raise UnsupportedError(
                    f"its attribute {name!a} is an object that only pickle can make; put a tensor "
                    "like the saved one in the target, or pass trust=True"
                )
            else:
                yield name, None

    def rebuild(self, restored: Fields) -> torch.Tensor:
        header, like = self._header, self._like
        parts = {name: part for name, part in restored.items() if name != HEADER}
        size, stride = torch.Size(header["size"]), tuple(header["stride"])
        if "context" in header:
            made = unflatten(self._kind, parts, self._context, size, stride)
        else:
            made = bare_subclass(self._kind, size, stride, BY_NAME[header["dtype"]], self._device)
            vars(made).update(parts)
        if header.get("shard") is None:
            return made
        return dtensor.assemble(made, like.device_mesh, like.placements, like.shape)


def _is_tensor(saved: object) -> bool:
    return isinstance(saved, Leaf) or is_saved_subclass(saved)


def _unread() -> Branch:
    """Give a target that accounts for a saved value, and does nothing with it."""
    return Branch(lambda scope: None, lambda value: None, replaced=True)

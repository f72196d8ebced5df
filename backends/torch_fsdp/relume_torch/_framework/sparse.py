"""Sparse tensors, as their dense parts. Uncoalesced ones stay so: coalescing would add them up."""

from typing import Any

import torch

from relume import ContractError, Leaf
from relume.plugin import Branch, Fields, Scope
from relume_torch._framework.arrays import PiecedArray
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.layouts import Layout
from relume_torch._private.tensors import uncoalesced_parts

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
SPARSE_LAYOUTS = {torch.sparse_coo, *_BY_ROW, torch.sparse_csc, torch.sparse_bsc}
_BY_NAME = {str(layout): layout for layout in SPARSE_LAYOUTS}


def is_saved_sparse(saved: object) -> bool:
    return isinstance(saved, dict) and "sparse_layout" in saved


def describe_sparse(tensor: torch.Tensor) -> Branch:
    def content(scope: Scope) -> Fields:
        if not scope.restoring:
            return _parts(tensor.detach())
        parts = _targets_for_parts(scope.saved, tensor.device)
        saved = scope.saved["sparse_layout"], scope.saved["size"], dtype_of(scope.saved["values"])
        own = str(tensor.layout), tuple(tensor.shape), tensor.dtype
        if saved != own:
            raise ContractError(f"it was saved as {saved}, and the target is {own}; use the same")
        return parts

    def rebuild(parts: Fields) -> torch.Tensor:
        new = _assemble(parts)
        with torch.no_grad():
            if new.layout is not torch.sparse_coo:
                tensor.resize_as_sparse_(new)
            return tensor.copy_(new)

    return Branch(content, rebuild)


def new_sparse(device: torch.device) -> Branch:
    return Branch(lambda scope: _targets_for_parts(scope.saved, device), _assemble)


def _parts(tensor: torch.Tensor) -> Fields:
    parts = Fields(sparse_layout=str(tensor.layout), size=tuple(tensor.shape))
    if tensor.layout is torch.sparse_coo:
        indices, values = uncoalesced_parts(tensor)
        parts.update(indices=indices, values=values, coalesced=tensor.is_coalesced())
    elif tensor.layout in _BY_ROW:
        parts.update(
            starts=tensor.crow_indices(), indices=tensor.col_indices(), values=tensor.values()
        )
    else:
        parts.update(
            starts=tensor.ccol_indices(), indices=tensor.row_indices(), values=tensor.values()
        )
    return parts


def _targets_for_parts(saved: Any, device: torch.device) -> Fields:
    if not is_saved_sparse(saved) or saved["sparse_layout"] not in _BY_NAME:
        raise ContractError("the target is sparse, and no sparse tensor was saved there")
    targets = Fields((name, None) for name in saved)
    for name, part in saved.items():
        if isinstance(part, Leaf):
            targets[name] = PiecedArray(Layout(part.shape, device), dtype_of(part))
    return targets


def _assemble(parts: Fields) -> torch.Tensor:
    layout, values = _BY_NAME[parts["sparse_layout"]], parts["values"]
    arguments = parts["indices"], values, parts["size"]
    # Unchecked indices from a file could reach outside the tensor's memory.
    options = {"device": values.device, "check_invariants": True}
    try:
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(*arguments, is_coalesced=parts["coalesced"], **options)
        return torch.sparse_compressed_tensor(parts["starts"], *arguments, layout=layout, **options)
    except RuntimeError as error:
        raise ContractError(f"a saved sparse tensor is not valid: {error}") from error

"""What a module holds and does not save: plain attributes, and buffers that are not persistent.

Most are constants that the constructor computes, and some are state. A save cannot tell which, so
it notes a digest of each. A restore names those that differ in the target once all is loaded.
Flags and numbers that no call of the module changes are left to `settings`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from relume.plugin import Scope
from relume_torch._framework.assignments import carried_over, left_by_forward
from relume_torch._framework.attributes import attributes_of, is_code
from relume_torch._framework.classes import is_installed, package_of
from relume_torch._framework.cuda import on_host
from relume_torch._framework.digests import (
    MAX_ALWAYS_READ,
    PLAIN,
    Digest,
    are_numbers,
    as_tensor,
    bytes_as_tensor,
    digest_of,
    items_of,
)
from relume_torch._framework.own_state import has_own_state
from relume_torch._framework.settings import ModelSettings, has_saved_shapes, names_a_size, rank
from relume_torch._framework.wrappers import unwrap
from relume_torch._private.fsdp1 import is_flattened
from relume_torch._private.modules import (
    customises_saving,
    gradient_hooks,
    holds_only,
    hooks_of,
    module_parts,
    own_attributes,
)
from relume_torch._private.tensors import hides_its_values

_USUAL = PLAIN | {nn.Parameter}
_NAMES_SHOWN = 5


class _Held(NamedTuple):
    """What is under one name, as it was found."""

    tensors: list[torch.Tensor]
    is_buffer: bool


class UnsavedState:
    """Owns the list of one model's modules, for one save or restore. It changes none of them.

    `flattened` names each module's attributes that are FSDP1's views of its parameters.
    """

    def __init__(self, flattened: Mapping[nn.Module, Collection[str]]) -> None:
        self._flattened = flattened
        self.prefixes: dict[nn.Module, str] = {}
        """The first prefix of each module. The model's walk fills this."""

    def notes(self, scope: Scope) -> dict[str, Any]:
        for module, prefix in self._unusual:
            for name, value in own_attributes(module):
                for part in items_of(value):
                    if _needs_an_item(part, module):
                        scope.expect(
                            part,
                            f"the {type(part).__name__} in its {prefix + name!a} is not saved with "
                            "a module; put it in the state too",
                        )
        digests = {
            name: list(digest)
            for name, held in _small_ones_on_host(dict(self._held())).items()
            if held.tensors and (digest := digest_of(held.tensors))
        }
        notes = self._settings().notes()
        return notes | {"unsaved": digests, "rank": rank()} if digests else notes

    def functions(self) -> dict[str, object]:
        """Give the code that the modules hold, with their hooks."""
        found: dict[str, object] = {}
        for module, prefix in self._unusual:
            attributes = own_attributes(module)
            found |= {prefix + name: value for name, value in attributes if is_code(value)}
            if hooks := hooks_of(module):
                found[f"{prefix}hooks"] = hooks
        return found | {f"{name}.hooks": hooks for name, hooks in gradient_hooks(self.prefixes)}

    def compare(self, scope: Scope, live: Mapping[str, object]) -> None:
        """Warn of those that differ from what they were. Only one rank's digests are saved."""
        notes = getattr(scope.saved, "notes", None) or {}
        self._settings().compare(scope, live)
        saved = notes.get("unsaved")
        if not isinstance(saved, dict) or notes.get("rank") != rank():
            return
        found = _small_ones_on_host(dict(self._held()))
        prefixes = {prefix.removesuffix(".") for prefix in self.prefixes.values()}
        lost = [
            name
            for name, digest in saved.items()
            if (name in found or name.rpartition(".")[0] in prefixes)
            and _is_lost(name, Digest(*digest), found.get(name, _Held([], is_buffer=False)))
        ]
        if lost and not has_saved_shapes(live, scope.saved):
            # The user has resized the model, and such a number with it.
            lost = [name for name in lost if not names_a_size(name)]
        if lost:
            more = f" and {len(lost) - _NAMES_SHOWN} more" if len(lost) > _NAMES_SHOWN else ""
            scope.warn(
                f"{lost[:_NAMES_SHOWN]!a}{more} had other values at the save, and are in no "
                "checkpoint, being plain attributes or buffers that are not persistent; if they "
                "are state, make them persistent buffers or return them from get_extra_state"
            )

    def _settings(self) -> ModelSettings:
        helpers = [
            (f"{prefix}{name}.", value, module)
            for module, prefix in self._unusual
            if not is_installed(type(module))
            for name, value in own_attributes(module)
            if _is_helper(value, module) and not _is_cache(name)
        ]
        return ModelSettings(self.prefixes, helpers)

    @cached_property
    def _unusual(self) -> list[tuple[nn.Module, str]]:
        """Most modules have only parameters and plain settings, and need no closer look."""
        unusual = []
        for module, prefix in self.prefixes.items():
            kind: type = type(module)
            if not holds_only(module, _USUAL) or carried_over(kind):
                unusual.append((module, prefix))
        return unusual

    def _held(self) -> Iterator[tuple[str, _Held]]:
        for module, prefix in self._unusual:
            parts = module_parts(module)
            for name, buffer in parts.buffers.items():
                if name in parts.non_persistent:
                    yield prefix + name, _Held(self._tensors_in(buffer), is_buffer=True)
            flattened = self._flattened.get(module, ())
            attributes = [pair for pair in own_attributes(module) if pair[0] not in flattened]
            yield from self._among(attributes, type(module), prefix)
            for name, value in attributes:
                if _is_helper(value, module) and not _is_cache(name):
                    own = attributes_of(value).items()
                    yield from self._among(own, type(value), f"{prefix}{name}.")
            for name, parameter in parts.parameters.items():
                if type(parameter) not in (nn.Parameter, type(None)) and _keeps_values(parameter):
                    for attribute, value in vars(parameter).items():
                        is_scale = type(value) is float
                        found = [_numbers_as_tensor(value)] if is_scale else self._tensors_in(value)
                        yield f"{prefix}{name}.{attribute}", _Held(found, is_buffer=False)

    def _among(
        self, attributes: Iterable[tuple[str, object]], kind: type, prefix: str
    ) -> Iterator[tuple[str, _Held]]:
        counters, no_state = carried_over(kind), left_by_forward(kind)
        for name, value in attributes:
            if name in counters and are_numbers(value) and not _is_cache(name):
                yield prefix + name, _Held([_numbers_as_tensor(value)], is_buffer=False)
            elif name not in no_state and (tensors := self._tensors_in(value)):
                yield prefix + name, _Held(tensors, is_buffer=False)

    def _tensors_in(self, value: object) -> list[torch.Tensor]:
        """Look into a container, which may hide modules too. Results of a forward pass are left."""
        found: list[torch.Tensor] = []
        for item in items_of(value):
            if isinstance(item, nn.Module) and unwrap(item) not in self.prefixes:
                found += [*item.parameters(), *item.buffers()]
            elif (tensor := as_tensor(item)) is not None:
                found.append(tensor)
        return [
            tensor
            for tensor in found
            if type(tensor) in (torch.Tensor, nn.Parameter)
            and tensor.grad_fn is None
            and id(tensor) not in self._saved_tensors
        ]

    @cached_property
    def _saved_tensors(self) -> set[int]:
        """The IDs of the model's parameters and persistent buffers, which others may refer to."""
        return {
            id(tensor)
            for parts in map(module_parts, self.prefixes)
            for name, tensor in (*parts.parameters.items(), *parts.buffers.items())
            if name not in parts.non_persistent
        }


def _small_ones_on_host(found: dict[str, _Held]) -> dict[str, _Held]:
    """Fetch them together, since each would otherwise have a wait of its own."""
    small = [
        tensor
        for held in found.values()
        for tensor in held.tensors
        if tensor.is_cuda and tensor.layout is torch.strided and not tensor.is_nested
        if tensor.numel() <= MAX_ALWAYS_READ and not tensor.is_quantized
    ]
    copies = dict(zip(map(id, small), on_host(small), strict=True))
    return {
        name: held._replace(tensors=[copies.get(id(tensor), tensor) for tensor in held.tensors])
        for name, held in found.items()
    }


def _numbers_as_tensor(value: object) -> torch.Tensor:
    return bytes_as_tensor(repr(sorted(value) if isinstance(value, set) else value).encode())


def _is_helper(value: object, module: nn.Module) -> bool:
    """Say whether an object is a plain one that was written with the module, as a part of it."""
    package = package_of(type(value))
    is_apart = is_installed(type(value)) or hasattr(type(value), "__len__")  # Such as a dataset.
    if package == "torch" or (package != package_of(type(module)) and is_apart):
        return False
    return not isinstance(value, nn.Module) and not has_own_state(value)


def _needs_an_item(value: object, module: nn.Module) -> bool:
    """Say whether an object saves itself, and its module has no way to save it."""
    if isinstance(value, Optimizer | LRScheduler):
        return True
    if isinstance(value, nn.Module) or not has_own_state(value):
        return False
    has_extra_state = type(module).get_extra_state is not nn.Module.get_extra_state
    return not (has_extra_state or customises_saving(module) or _has_saving_hook(module))


def _has_saving_hook(module: nn.Module) -> bool:
    """A trainer's base class has this hook, through which a subclass adds to a checkpoint."""
    return sum("on_save_checkpoint" in vars(kind) for kind in type(module).__mro__) > 1


def _is_cache(name: str) -> bool:
    return "cache" in name.rpartition(".")[2]


def _keeps_values(parameter: torch.Tensor) -> bool:
    """Say whether a subclass is saved as a plain tensor, and so without its attributes."""
    return not hides_its_values(parameter) and not is_flattened(parameter)


def _is_lost(name: str, saved: Digest, held: _Held) -> bool:
    own = digest_of(held.tensors)
    if own is None or own == saved:
        return False
    if own.shapes == saved.shapes:
        # In another dtype the model was cast, and the two cannot be compared.
        return own.dtypes == saved.dtypes
    # A table that was built for another length is no state, and neither is a cache yet to be built.
    is_table = held.is_buffer and any(tensor.numel() for tensor in held.tensors)
    return not is_table and not _is_cache(name)

"""What a module's loading code makes of a saved state that is unlike its own."""

from collections.abc import Mapping
from copy import copy
from typing import Any, TypeGuard

import torch
from torch import nn

from relume.plugin import Fields, Leaf
from relume_torch._framework.destinations import device_of
from relume_torch._framework.dtypes import dtype_of
from relume_torch._framework.trial import would_load
from relume_torch._framework.untaken import QUANT_STATE
from relume_torch._framework.versions import Versions
from relume_torch._framework.wrappers import named_modules, plain_name
from relume_torch._private.modules import customises_loading, metadata_of, module_parts


class Conversion:
    """Owns the findings on one module, which are empty until a restore calls `find`.

    `names` has the name in the checkpoint for each key of `state`, the module's `state_dict`.
    """

    def __init__(
        self, module: nn.Module, prefix: str, state: dict[str, Any], names: Mapping[str, str]
    ) -> None:
        self._module, self._prefix, self._state, self._names = module, prefix, state, names
        self._modules = dict(named_modules(module, prefix))
        self.prefixes: tuple[str, ...] = ()
        """Those of the modules that were saved at another version."""
        self.as_saved: dict[str, Leaf] = {}
        """The keys that the module takes in their saved shape, which is not its own."""
        self.dropped: list[str] = []
        """Its own keys that it works out from those of an older version."""

    def find(self, saved: Mapping[Any, object], versions: Versions, live: Fields) -> None:
        """Compare what was saved with the `state_dict`, whose versions become the saved ones."""
        self._tell_versions(versions)
        new, dropped = {}, []
        for key, name in self._names.items():
            own, leaf = self._state[key], saved.get(name)
            is_converted = name.startswith(self.prefixes)
            if is_converted and name not in saved:
                dropped.append(key)
            elif isinstance(own, torch.Tensor) and _has_other_shape(leaf, own):
                if f".{QUANT_STATE}." in key:
                    # These are packed settings, whose length varies with their digits.
                    self.as_saved[key] = leaf
                elif is_converted or getattr(live.get(name), "role", None) != "parameter":
                    new[key] = leaf
        for name in self._lacking(saved):
            if isinstance(leaf := saved.get(name), Leaf):
                new[name.removeprefix(self._prefix)] = leaf
        if (new or dropped) and self._would_load(new, dropped):
            self.as_saved |= new
            self.dropped = dropped

    def _lacking(self, saved: Mapping[Any, object]) -> list[str]:
        """Name what the module may load though it does not save it: former keys, unset buffers."""
        names = [
            prefix + name
            for prefix, part in self._modules.items()
            for name, buffer in module_parts(part).buffers.items()
            if buffer is None
        ]
        if self.prefixes:
            names += [name for name in saved if str(name).startswith(self.prefixes)]
        own = set(self._names.values())
        return [name for name in names if name not in own]

    def _tell_versions(self, versions: Versions) -> None:
        changed = set()
        for path, entry in metadata_of(self._state).items():
            prefix = self._prefix + (plain_name(self._module, f"{path}.") if path else "")
            if "version" in entry and versions.get(prefix, entry["version"]) != entry["version"]:
                entry["version"] = versions[prefix]
                changed.add(prefix)
        self.prefixes = tuple(
            prefix
            for prefix in changed
            if prefix in self._modules and customises_loading(self._modules[prefix])
        )

    def _would_load(self, new: dict[str, Leaf], dropped: list[str]) -> bool:
        state = copy(self._state)
        for key in dropped:
            del state[key]
        for key, leaf in new.items():
            state[key] = torch.ones(leaf.shape, dtype=dtype_of(leaf), device=self.device(key))
        resized = [key for key in new if not (self._prefix + key).startswith(self.prefixes)]
        converted = {*new, *dropped}.difference(resized)
        return would_load(self._module, state, converted=converted, resized=resized)

    def device(self, key: str) -> torch.device:
        """Place an entry where the module has it, or else where it has its first tensor."""
        candidates = self._state.get(key), *self._state.values(), torch.empty(0)
        return device_of(next(own for own in candidates if isinstance(own, torch.Tensor)))


def _has_other_shape(leaf: object, tensor: torch.Tensor) -> TypeGuard[Leaf]:
    if not isinstance(leaf, Leaf) or leaf.omitted or nn.parameter.is_lazy(tensor):
        return False
    return leaf.shape != tensor.shape

"""MLX's modules. Each is a dict of its arrays and of other modules, at any depth."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from relume.plugin import Branch, Fields, Scope
from relume_mlx._arrays import MlxArray, numpy_dtype


@dataclass(frozen=True, eq=False)
class Place:
    """Where a module holds an array. The place lasts, while each update brings another array."""

    holder: Any
    key: str | int


class ModuleArray(MlxArray):
    """A parameter or a buffer, which is filled by putting a new array in its place."""

    def __init__(self, module: nn.Module, name: str, place: Place, training: set[str]) -> None:
        native = place.holder[place.key]
        super().__init__(native.shape, numpy_dtype(native), native)
        self.value, self.replaces, self.storage = place, None, (id(place.holder), place.key)
        self._module, self._name = module, name
        self.trainable = name in training
        self.role = "buffer" if name.startswith("_") else "parameter"

    def set_trainable(self, trains: bool) -> None:
        module, name = self._module, self._name
        frozen = _names(module.parameters()) - _names(module.trainable_parameters())
        # A list or dict may be frozen as a whole, so thaw those too, and freeze by single names.
        module.unfreeze(keys=[*accumulate(name.split("."), "{}.{}".format)], recurse=False)
        module.freeze(keys=[*(frozen - {name} if trains else frozen | {name})], recurse=False)

    def finish(self) -> object:
        self.value.holder[self.value.key] = super().finish()
        return self.value


def describe_module(module: nn.Module) -> Branch:
    def content(scope: Scope) -> Fields:
        fields = _parts(module, module, "", _names(module.trainable_parameters()))
        settings = {
            name: repr(value)
            for name, value in vars(module).items()
            if isinstance(value, int | float | str) and not name.startswith("_")
        }
        fields.notes = {"settings": settings}
        return fields

    return Branch(content, lambda restored: _take(module, restored))


def _names(tree: Any) -> set[str]:
    return {name for name, _ in tree_flatten(tree)}


def _parts(module: nn.Module, holder: Any, prefix: str, training: set[str]) -> Fields:
    parts = Fields()
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, mx.array):
            parts[key] = ModuleArray(module, f"{prefix}{key}", Place(holder, key), training)
        elif _is_holder(value):
            parts[key] = _parts(module, value, f"{prefix}{key}.", training)
        elif isinstance(value, nn.Module) or not callable(value):
            parts[key] = value
    return parts


def _is_holder(value: object) -> bool:
    """Say whether this is a list or dict of layers or arrays, and not one of plain data."""
    if type(value) not in (dict, list):
        return False
    leaves = tree_flatten(value, is_leaf=nn.Module.is_module)
    return any(isinstance(leaf, mx.array) or callable(leaf) for _, leaf in leaves)


def _take(holder: Any, restored: Fields) -> Any:
    for key, value in restored.items():
        if isinstance(value, Fields):
            _take(holder[key], value)
        elif not isinstance(value, Place):
            holder[key] = value
    return holder

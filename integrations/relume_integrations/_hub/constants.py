"""Tensors that no file holds, since the class computes them: rotary frequencies, position IDs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from relume.plugin import Branch, Scope
from relume_integrations._hub import private
from relume_integrations._hub.twins import non_persistent_buffers, twin_of
from relume_torch.wrappers import unwrap

_ROUNDING = 1e-2
"""A model may have been through half precision."""


class Constants:
    """Those of one model. It checks the ones that have values, and fills in the ones on meta.

    `absent` are the weights that the file lacks, and that the class can do without.
    """

    def __init__(self, model: nn.Module, twin: nn.Module, absent: Collection[str]) -> None:
        self._model = model
        self._values = _computed(twin, {*non_persistent_buffers(twin), *absent})
        self._on_meta = [
            name
            for name in self._values
            if self._live(name).is_meta and not hasattr(self._live(name), "device_mesh")
        ]
        self._optional = {n for n in absent if n in self._on_meta or not self._live(n).is_meta}

    def around(self, branch: Branch) -> Branch:
        def content(scope: Scope) -> object:
            self._warn_of_other_values(scope)
            with self._without_meta_buffers():
                fields: Any = branch.content(scope)
            fields.optional |= self._optional
            return fields

        def rebuild(restored: Any) -> object:
            self._fill()
            return branch.rebuild(restored)

        return replace(branch, content=content, rebuild=rebuild)

    def _place(self, name: str) -> tuple[nn.Module, str]:
        *path, attribute = name.split(".")
        module = unwrap(self._model)
        for child in path:
            module = unwrap(module.get_submodule(child))
        return module, attribute

    def _live(self, name: str) -> Any:
        return getattr(*self._place(name))

    def _warn_of_other_values(self, scope: Scope) -> None:
        names = [
            name
            for name, value in self._values.items()
            if type(live := self._live(name)) is torch.Tensor
            and not live.is_meta
            and not torch.allclose(live.cpu().double(), value.double(), rtol=_ROUNDING, atol=1e-6)
        ]
        if names:
            scope.warn(
                f"no file holds the buffers {', '.join(sorted(names))}, and they are not as the "
                "class computes them; if to_empty() made them, leave the model on the meta device"
            )

    @contextmanager
    def _without_meta_buffers(self) -> Iterator[None]:
        """Otherwise the backend would warn that they stay on the meta device."""
        tensors = {name: self._live(name) for name in self._on_meta}
        buffers = {name: x for name, x in tensors.items() if not isinstance(x, nn.Parameter)}
        try:
            for name in buffers:
                setattr(*self._place(name), None)
            yield
        finally:
            for name, buffer in buffers.items():
                setattr(*self._place(name), buffer)

    def _fill(self) -> None:
        for name in self._on_meta:
            live, value = self._live(name), self._values[name].to(_device_of(self._model))
            if isinstance(live, nn.Parameter):
                filled = nn.Parameter(value, live.requires_grad)
                torch.utils.swap_tensors(live, filled)  # type: ignore[no-untyped-call]
            else:
                setattr(*self._place(name), value)


def _device_of(model: nn.Module) -> torch.device:
    """FSDP2 may keep its shards on the host, and still computes on its mesh."""
    for parameter in model.parameters():
        if mesh := getattr(parameter, "device_mesh", None):
            return torch.device(mesh.device_type)
        if not parameter.is_meta:
            return parameter.device
    return torch.get_default_device()


def _computed(twin: nn.Module, names: Collection[str]) -> dict[str, torch.Tensor]:
    """Give those that initialising sets to the same values, whatever they held before."""
    by_module: dict[str, list[str]] = {}
    for name in names:
        path, _, attribute = name.rpartition(".")
        by_module.setdefault(path, []).append(attribute)
    values = {}
    for path, attributes in by_module.items():
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
            one, other = (_initialised(twin, path, attributes, fill) for fill in (0, 1))
        for attribute, value in one.items():
            if torch.equal(value, other[attribute]):
                values[f"{path}.{attribute}".removeprefix(".")] = value
    return values


def _initialised(
    twin: nn.Module, path: str, attributes: list[str], fill: int
) -> dict[str, torch.Tensor]:
    module = twin_of(twin.get_submodule(path))
    for attribute in attributes:
        old = getattr(module, attribute)
        new = torch.full(old.shape, fill, dtype=old.dtype)
        setattr(module, attribute, nn.Parameter(new, False) if type(old) is nn.Parameter else new)
    try:
        private.initialise(_model_around(twin, path), module)
    except Exception:
        # Code that needs other weights' values cannot run here. The backend then names the buffers.
        return {}
    tensors = {attribute: getattr(module, attribute).detach() for attribute in attributes}
    return {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}


def _model_around(twin: nn.Module, path: str) -> nn.Module:
    """Give the innermost model, since each part of a composite one has its own initialisation."""
    while not isinstance(twin.get_submodule(path), PreTrainedModel):
        path = path.rpartition(".")[0]
    return twin.get_submodule(path)

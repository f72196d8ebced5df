"""The names under which `from_pretrained` looks for a model's weights.

The libraries' own naming code runs on stand-ins that have no data. A stand-in that comes out as it
went in is a leaf of the state under another name, and is stored once.
"""

import posixpath
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

from relume import Leaf
from relume.plugin import Record, capture, spell
from relume_integrations.transformers._private import (
    has_injected_adapter,
    in_hub_format,
    tied_on_loading,
)

_MODEL_FILE = "model.safetensors"
_MODEL_INDEX = "model.safetensors.index.json"
_ADAPTER_FILE = "adapter_model.safetensors"
_COPIES = "pretrained"

_Tensors = dict[str, torch.Tensor]


@dataclass
class Weights:
    """What a save needs, beside the training state, for its folder to load."""

    paths: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each file that a loader opens: the leaf that each name in it stands for."""
    copied: dict[str, _Tensors] = field(default_factory=dict)
    """By file, what is no leaf of the model, such as the prompt that an encoder gives."""
    omit: list[str] = field(default_factory=list)
    """The frozen base under an adapter."""

    @property
    def metadata(self) -> dict[str, Any]:
        return {"relume.weights": self.paths} if self.paths else {}

    @property
    def copies(self) -> dict[str, Any]:
        return {_COPIES: self.copied} if self.copied else {}


class WeightNames:
    """Remembers the last answer while it holds, since peft may ask the Hub about the base model."""

    def __init__(self) -> None:
        self._outline: object = None
        self._weights = Weights()

    def of(self, model: Any, bare: Any, *, apart_from: Container[str]) -> Weights:
        """`bare` is the model with no wrapper. `apart_from` are files that a subclass wrote."""
        record = capture({"model": model}).record
        outline = [(x.path, x.shape, x.trainable, x.tied_to) for x in record.leaves.values()]
        if outline != self._outline or self._weights.copied:
            self._outline, self._weights = outline, _name(record, bare, apart_from)
        return self._weights


def is_peft_model(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def adapter_folders(model: Any) -> dict[str, str]:
    """Give the sub-folder of each adapter that `save_pretrained` would write."""
    if is_peft_model(model):
        return {name: "" if name == "default" else name for name in model.peft_config}
    if has_injected_adapter(model):
        active = model.active_adapters()[0]
        return {name: "" if name == active else name for name in model.peft_config}
    return {}


def _name(record: Record, model: Any, apart_from: Container[str]) -> Weights:
    leaves = {str(leaf.keys[1]): leaf for leaf in record.leaves.values() if len(leaf.keys) == 2}
    stand_ins = {name: torch.empty(leaf.shape, device="meta") for name, leaf in leaves.items()}
    owners = {id(stand_ins[name]): record.owner(leaf) for name, leaf in leaves.items()}
    adapters, weights, used = adapter_folders(model), Weights(), set()
    files: dict[str, str | None] = {
        posixpath.join(inside, _ADAPTER_FILE): adapter for adapter, inside in adapters.items()
    }
    # A weight that is a tensor subclass has several leaves, and no plain file can stand for it.
    is_plain = all(len(x.keys) == 2 for x in record.leaves.values() if x.role == "parameter")
    if not adapters and is_plain and _MODEL_FILE not in apart_from:
        files[_MODEL_INDEX] = None
    for file, adapter in files.items():
        if file in apart_from:
            continue
        if adapter is None:
            named = _model_tensors(model, stand_ins, owners)
        else:
            named = _adapter_tensors(model, adapter, stand_ins)
        paths, unmatched = weights.paths.setdefault(file, {}), []
        for name, tensor in named.items():
            if (leaf := owners.get(id(tensor))) and leaf not in used:
                paths[name] = leaf.path
                used.add(leaf)
            else:
                paths[name] = spell([_COPIES, file, name])
                unmatched.append(name)
        if unmatched:
            real = model.state_dict()
            real = real if adapter is None else _adapter_tensors(model, adapter, real)
            weights.copied[file] = {name: real[name].detach().clone() for name in unmatched}
    if adapters:
        weights.omit = _base_of(record, used)
    return weights


def _model_tensors(model: Any, stand_ins: _Tensors, owners: dict[int, Leaf]) -> _Tensors:
    groups: dict[Leaf, list[str]] = {}
    for name, tensor in stand_ins.items():
        groups.setdefault(owners[id(tensor)], []).append(name)
    shared = [name for names in groups.values() if len(names) > 1 for name in names]
    needless = tied_on_loading(model, shared)
    live = {
        name: stand_ins[name]
        for names in groups.values()
        for name in [name for name in names if name not in needless] or names[:1]
    }
    if not isinstance(model, PreTrainedModel) or len(live) > len(groups):
        return live
    # Where the Hub has other shapes, the live names stay. transformers reads those too.
    renamed = in_hub_format(model, live)
    return renamed if all(id(tensor) in owners for tensor in renamed.values()) else live


def _adapter_tensors(model: Any, adapter: str, state_dict: _Tensors) -> _Tensors:
    from peft import get_peft_model_state_dict

    tensors = get_peft_model_state_dict(model, state_dict=dict(state_dict), adapter_name=adapter)
    prefix = "" if is_peft_model(model) else "base_model.model."
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _base_of(record: Record, used: set[Leaf]) -> list[str]:
    """Give patterns for the frozen weights that no adapter's file holds."""
    frozen = [x for x in record.leaves.values() if x.trainable is False and x.role == "parameter"]
    base = [leaf.path for leaf in frozen if record.owner(leaf) not in used]
    return ["model"] if base and len(base) == len(frozen) else base

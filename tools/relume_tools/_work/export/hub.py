"""Gives a transformers model's weights the names and shapes that they have on the Hub."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pkgutil import resolve_name
from threading import Lock
from typing import Any

from numpy.typing import NDArray

from relume import Checkpoint, Leaf, Source
from relume.plugin import Box
from relume_tools._state.arrays import Computed
from relume_tools._state.sizes import storage_of

_TABLES = "relume_integrations._hub.saving:hub_weights"
"""It imports torch, so it is named and not imported."""


def as_on_the_hub(
    checkpoint: Checkpoint, weights: Mapping[str, Leaf], config: Mapping[str, Any], saved_class: str
) -> dict[str, Leaf]:
    """A class of the user's own keeps its names, as it does in `save_pretrained`."""
    name = _class_name(saved_class, config)
    if name is None or "auto_map" in config or "quantization_config" in config:
        return dict(weights)
    if not (find_spec("transformers") and find_spec("torch")):
        warnings.warn(
            "the weights keep the live model's names, which only the transformers that trained it "
            "is sure to read; install that and torch to get the Hub's",
            stacklevel=2,
        )
        return dict(weights)
    firsts: dict[object, Leaf] = {}
    tied = {key: firsts.setdefault(storage_of(leaf), leaf) for key, leaf in weights.items()}
    if (made := resolve_name(_TABLES)(name, config, tied)) is None:
        return dict(weights)
    lock = Lock()

    def reader(source: Source) -> Callable[[Box], NDArray[Any]]:
        def read(box: Box) -> Any:
            with lock:
                return checkpoint.read(source[box.slices()])

        return read

    leaves = {}
    for key, (source, like) in made.items():
        array = Computed(like, like.dtype, reader(source))
        leaves[key] = replace(like, array=array, tied_to=None, checksum=None, notes=None)
    return leaves


def _class_name(saved_class: str, config: Mapping[str, Any]) -> str | None:
    module, _, name = saved_class.partition(":")
    if module.startswith("transformers.") or name.startswith("FSDP"):
        return name.removeprefix("FSDP")
    # A plain `state_dict` names no class, and DDP or `torch.compile` only its own.
    named = config.get("architectures")
    if (not module or module.startswith("torch.")) and isinstance(named, list) and named:
        return str(named[0])
    return None

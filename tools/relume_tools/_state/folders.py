"""Which files of a folder make up a checkpoint, and which only lie beside it."""

import re

import msgspec

import relume
from relume import Checkpoint
from relume.plugin import FormatSpec, LifeCycle, Location

_DEBRIS = re.compile(r"relume-[0-9a-f]{16}[-.].*|\.relume-.*\.tmp")
"""The names of what a save writes before its commit."""
_HUB_SUFFIXES = {"safetensors": ".safetensors", "torch": ".bin"}
"""The formats that read a Hugging Face folder, where a trainer keeps other files too."""
_HUB_STEMS = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def formats() -> dict[str, FormatSpec]:
    return {spec.name: spec for backend in relume.backends().values() for spec in backend.formats}


def life_cycle(format: str) -> LifeCycle | None:
    implementation = formats()[format].load()
    return implementation if isinstance(implementation, LifeCycle) else None


def is_debris(name: str) -> bool:
    """Say whether a file that no checkpoint owns was left by a save, or is one in flight."""
    return bool(_DEBRIS.fullmatch(name))


def own_files(checkpoint: Checkpoint) -> list[str] | None:
    """Name the files that a folder's checkpoint is read from, or give None if it cannot be told."""
    folder = Location(checkpoint.path)
    if cycle := life_cycle(checkpoint.format):
        return cycle.own_files(folder)
    if (suffix := _HUB_SUFFIXES.get(checkpoint.format)) is None:
        return None
    for name in folder.names:
        if name.endswith(f"{suffix}.index.json"):
            index = msgspec.json.decode((folder / name).read(), type=_ShardIndex)
            return [*sorted(set(index.weight_map.values())), name]
    return [stem + suffix for stem in _HUB_STEMS if stem + suffix in folder.names]

"""Which files of a folder make up a checkpoint, and which only lie beside it."""

import os

import msgspec

import relume
from relume import Checkpoint
from relume.plugin import FormatSpec, LifeCycle, Location

_STATE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".safetensors", ".npz")
_HUB_SUFFIXES = {"safetensors": ".safetensors", "torch": ".bin"}
"""The formats that read a Hugging Face folder, where a trainer keeps other files too."""
_HUB_STEMS = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")


class _ShardIndex(msgspec.Struct):
    """The part of a Hugging Face index that names the file of each array."""

    weight_map: dict[str, str]


def formats() -> dict[str, FormatSpec]:
    return {spec.name: spec for backend in relume.backends().values() for spec in backend.formats}


def life_cycle(format: str) -> LifeCycle | None:
    implementation = formats()[format].load()
    return implementation if isinstance(implementation, LifeCycle) else None


def holds_checkpoint(folder: Location) -> bool:
    return any(spec.recognise(folder) > 0 for spec in formats().values())


def is_named_as_state(name: str) -> bool:
    """A torn file may be past recognising, so its suffix says what it was meant to be."""
    return name.endswith(_STATE_SUFFIXES)


def is_named_by_a_save(name: str) -> bool:
    """Say whether a name is unique to one save, so that it can be no one else's file."""
    return any(
        spec.is_name_of_a_save(name) for spec in formats().values() if spec.is_name_of_a_save
    )


def is_transient(name: str) -> bool:
    """Say whether a file that no checkpoint owns is from a write that is under way, or was cut."""
    return is_named_by_a_save(name) or name.startswith(".relume-")


def place_of(checkpoint: Checkpoint, opened: str) -> Location:
    """Give where a checkpoint is. Its own `path` lacks any host that the opened URL names."""
    given = Location(opened)
    return given if str(given) == checkpoint.path else given / os.path.basename(checkpoint.path)


def own_files(format: str, folder: Location) -> list[str] | None:
    """Name the files that a folder's checkpoint is read from, or give None if it cannot be told."""
    if cycle := life_cycle(format):
        return cycle.own_files(folder)
    if (suffix := _HUB_SUFFIXES.get(format)) is None:
        return None
    for name in folder.names:
        if name.endswith(f"{suffix}.index.json"):
            index = msgspec.json.decode((folder / name).read(), type=_ShardIndex)
            return [*sorted(set(index.weight_map.values())), name]
    return [stem + suffix for stem in _HUB_STEMS if stem + suffix in folder.names]

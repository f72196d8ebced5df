"""Writes the folder for `from_pretrained`, from a checkpoint that gives its weights their names."""

import json
from pathlib import Path
from typing import Any

import msgspec

import relume
from relume import Leaf
from relume.plugin import Location
from relume_tools._state.files import Written, write
from relume_tools._state.folders import formats
from relume_tools._state.sizes import Progress
from relume_tools._state.wording import listed
from relume_tools._work.export.shards import INDEX, write_shards
from relume_tools._work.export.weights import Weights

_KEY = "relume.weights"
_CONFIG = "config.json"


def names_weights(checkpoint: relume.Checkpoint) -> bool:
    return isinstance(checkpoint.metadata, dict) and bool(checkpoint.metadata.get(_KEY))


def write_pretrained(
    checkpoint: relume.Checkpoint,
    path: str,
    *,
    dtype: Any,
    limit: int,
    overwrite: bool,
    progress: Progress,
) -> Written:
    """The weights go last, so that an export which was cut short does not load."""
    folder, sets = Location(path), _weights_by_file(checkpoint)
    files = {name: checkpoint.files[name] for name in checkpoint.files if name not in sets}
    if dtype is not None and _CONFIG in files:
        files[_CONFIG] = _config_for(dtype, files[_CONFIG])
    _check_vacant(folder, [*files, *sets], overwrite)
    for name, content in files.items():
        with (folder / name).staged(overwrite=overwrite) as scratch:
            Path(scratch).write_bytes(content)
    parts = []
    for name, leaves in sets.items():
        tree = Weights(leaves, name).in_dtype(dtype)
        if name == INDEX:
            part = write_shards(path, tree, limit=limit, overwrite=overwrite, progress=progress)
        else:
            place = str(folder / name)
            part = write(place, tree, format="safetensors", overwrite=overwrite, progress=progress)
        parts.append(part)
    return Written(
        path,
        arrays=sum(part.arrays for part in parts),
        nbytes=sum(part.nbytes for part in parts),
        shards=sum(part.shards or 1 for part in parts),
    )


def _weights_by_file(checkpoint: relume.Checkpoint) -> dict[str, dict[str, Leaf]]:
    remedy = "choose the weights with --item"
    try:
        sets = msgspec.convert(checkpoint.metadata[_KEY], dict[str, dict[str, str]])
    except msgspec.ValidationError as error:
        raise relume.ContractError(f"{checkpoint.path}: {_KEY}: {error}; {remedy}") from error
    formats()["relume"].load().check_file_names(list(sets))
    leaves = checkpoint.record.leaves
    for paths in sets.values():
        if lacking := [p for p in paths.values() if p not in leaves or leaves[p].omitted]:
            raise relume.ContractError(f"{checkpoint.path} lacks {listed(lacking)}; {remedy}")
    return {file: {name: leaves[p] for name, p in paths.items()} for file, paths in sets.items()}


def _check_vacant(folder: Location, names: list[str], overwrite: bool) -> None:
    if folder.size() is not None or formats()["relume"].recognise(folder):
        raise relume.ExistsError(f"{folder} is a file or a checkpoint; export to a new folder")
    if not overwrite and (taken := [name for name in names if (folder / name).exists()]):
        raise relume.ExistsError(f"{folder / taken[0]} already exists; pass --overwrite")


def _config_for(dtype: Any, config: bytes) -> bytes:
    """transformers loads the weights in the dtype that the config names."""
    return json.dumps(json.loads(config) | {"dtype": str(dtype)}, indent=2).encode()

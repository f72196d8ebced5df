"""Writes the folder for `from_pretrained`: of transformers, of PEFT or of diffusers."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

import relume
from relume import Leaf
from relume.plugin import Location
from relume_tools._state.arrays import is_floating
from relume_tools._state.files import Written, write
from relume_tools._state.folders import formats
from relume_tools._state.sizes import Progress
from relume_tools._state.trees import saved_class
from relume_tools._state.wording import listed
from relume_tools._work.export.adapters import adapter_files, adapter_names
from relume_tools._work.export.attachments import ADAPTER_CONFIG, CONFIG, Attachments
from relume_tools._work.export.hub import as_on_the_hub
from relume_tools._work.export.shards import INDEX, INDEX_SUFFIX, dotted, write_shards
from relume_tools._work.export.weights import Weights

_KEY = "relume.weights"
_DIFFUSERS_INDEX = f"diffusion_pytorch_model{INDEX_SUFFIX}"


@dataclass(frozen=True)
class Pretrained:
    """What a folder is to hold."""

    what: str
    """For the user."""
    weights: Mapping[str, Mapping[str, Leaf]]
    """By file. An index stands for its shards, or for one file if that is enough."""
    attachments: Attachments


def names_weights(checkpoint: relume.Checkpoint) -> bool:
    return isinstance(checkpoint.metadata, dict) and bool(checkpoint.metadata.get(_KEY))


def as_named(checkpoint: relume.Checkpoint, attachments: Attachments) -> Pretrained:
    """Take the weights that a checkpoint names for its own folder, as the Trainer's do."""
    weights = _weights_by_file(checkpoint)
    if INDEX in weights and attachments.library == "transformers":
        kind = saved_class(checkpoint.record.tree.get("model"))
        weights[INDEX] = as_on_the_hub(
            checkpoint, weights[INDEX], attachments.settings(CONFIG), kind
        )
    return Pretrained("the weights and the files that from_pretrained loads", weights, attachments)


def as_chosen(
    checkpoint: relume.Checkpoint, chosen: Weights, attachments: Attachments
) -> Pretrained | None:
    """Give None if the files are not those of a library that could load these weights."""
    try:
        return _for_library(checkpoint, chosen, attachments)
    except (relume.ContractError, relume.UnsupportedError) as error:
        if attachments.is_asked_for or chosen.omitted:
            raise
        warnings.warn(f"the output is only the weights, as they are: {error}", stacklevel=2)
        return None


def _for_library(
    checkpoint: relume.Checkpoint, chosen: Weights, attachments: Attachments
) -> Pretrained | None:
    weights, library = dotted(chosen.tree), attachments.library
    has_adapters = bool(adapter_names(weights))
    if ADAPTER_CONFIG in attachments.files and (has_adapters or not library):
        return Pretrained("a PEFT adapter", adapter_files(weights, attachments), attachments)
    if library is None:
        return None
    if has_adapters:
        raise relume.ContractError(
            f"{chosen.source} has PEFT's adapters; give the folder of their {ADAPTER_CONFIG} with "
            "--files, or export what `relume lora fuse` makes of them"
        )
    chosen.require_values()
    # transformers would take a folder with an adapter's config for that adapter.
    files = {name: data for name, data in attachments.files.items() if name != ADAPTER_CONFIG}
    attachments = replace(attachments, files=files)
    if library == "diffusers":
        return Pretrained("a model of diffusers", {_DIFFUSERS_INDEX: weights}, attachments)
    config = attachments.settings(CONFIG)
    weights = as_on_the_hub(checkpoint, weights, config, saved_class(chosen.tree))
    return Pretrained("a model of transformers", {INDEX: weights}, attachments)


def write_pretrained(
    pretrained: Pretrained,
    path: str,
    *,
    dtype: Any,
    limit: int,
    overwrite: bool,
    progress: Progress,
) -> Written:
    """The weights go last, so that an export which was cut short does not load."""
    folder, sets = Location(path), pretrained.weights
    files = {name: data for name, data in pretrained.attachments.files.items() if name not in sets}
    if pretrained.attachments.library == "transformers" and INDEX in sets:
        files[CONFIG] = _config_for(dtype, sets[INDEX], files[CONFIG])
    if not (overwrite or pretrained.attachments.is_asked_for):
        files = {name: data for name, data in files.items() if name not in folder.names}
    files = {name: data for name, data in files.items() if not _holds(folder / name, data)}
    _check_vacant(folder, [*files, *sets], overwrite)
    for name, content in files.items():
        with (folder / name).staged(overwrite=overwrite) as scratch:
            Path(scratch).write_bytes(content)
    parts = []
    for name, leaves in sets.items():
        tree = Weights(leaves, name).in_dtype(dtype)
        if name.endswith(INDEX_SUFFIX):
            part = write_shards(
                path, tree, index=name, limit=limit, overwrite=overwrite, progress=progress
            )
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


def _holds(file: Location, content: bytes) -> bool:
    return file.size() == len(content) and file.read() == content


def _check_vacant(folder: Location, names: list[str], overwrite: bool) -> None:
    if folder.size() is not None or formats()["relume"].recognise(folder):
        raise relume.ExistsError(f"{folder} is a file or a checkpoint; export to a new folder")
    if not overwrite and (taken := [name for name in names if (folder / name).exists()]):
        raise relume.ExistsError(f"{folder / taken[0]} already exists; pass --overwrite")


def _config_for(dtype: Any, weights: Mapping[str, Leaf], text: bytes) -> bytes:
    """transformers loads the weights in the dtype that the config names."""
    config = json.loads(text)
    keys = [key for key in ("dtype", "torch_dtype") if config.get(key)]
    if dtype is None:
        present = {str(leaf.dtype) for leaf in weights.values() if is_floating(leaf.dtype)}
        if len(present) != 1 or all(config[key] in present for key in keys):
            return text
        (dtype,) = present
    return json.dumps(config | dict.fromkeys(keys or ["dtype"], str(dtype)), indent=2).encode()

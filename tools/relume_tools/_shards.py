"""Writes weights as a Hugging Face folder: safetensors shards, and an index of them."""

import json
import re
from pathlib import Path
from typing import Any

import relume
from relume import Leaf
from relume.plugin import Location
from relume_tools import _terminal as terminal
from relume_tools._files import announce, batches, metered
from relume_tools._trees import label, leaves

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def _flat(tree: Any) -> dict[str, Leaf]:
    flat: dict[str, Leaf] = {}
    for keys, leaf in leaves(tree).items():
        if (name := ".".join(map(str, keys))) in flat:
            raise relume.ContractError(f"{label(keys)} and another weight would both be {name!r}")
        flat[name] = leaf
    return flat


def _check_vacant(folder: Location, files: list[str], overwrite: bool) -> None:
    if folder.size() is not None:
        raise relume.ExistsError(f"{folder} is a file, and the shards need a folder")
    present = {name for name in folder.names if _SHARD.fullmatch(name) or name == _INDEX}
    if present and (not present <= set(files) or "manifest.json" in folder.names):
        raise relume.ExistsError(
            f"{folder} already holds weights, and shards cannot be replaced atomically; "
            "export to a new folder"
        )
    if present and not overwrite:
        raise relume.ExistsError(f"{folder / min(present)} already exists; pass --overwrite")
    if not present and folder.names:
        try:
            relume.open(str(folder)).close()
        except relume.NotFoundError:
            return
        raise relume.ExistsError(f"{folder} holds a checkpoint; export to a new folder")


def write_shards(path: str, tree: Any, *, limit: int, overwrite: bool) -> None:
    """The index goes last, so a folder that has one is whole. Other files in it are left alone."""
    flat, folder = _flat(tree), Location(path)
    shards = list(batches(flat, limit))
    files = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    files = files if len(files) > 1 else [_SINGLE]
    _check_vacant(folder, files, overwrite)
    total, written = sum(leaf.nbytes for leaf in flat.values()), []
    try:
        with terminal.progress("Writing", total) as advance:
            for file, shard in zip(files, shards, strict=True):
                state = metered(shard, advance)
                relume.save(str(folder / file), state, overwrite=overwrite, group=False)
                written.append(folder / file)
        if len(files) > 1:
            places = {name: f for f, shard in zip(files, shards, strict=True) for name in shard}
            index = {"metadata": {"total_size": total}, "weight_map": places}
            with (folder / _INDEX).staged(overwrite=False) as scratch:
                Path(scratch).write_text(json.dumps(index, indent=2), encoding="utf-8")
    except BaseException:
        for location in written if len(files) > 1 else ():
            location.remove()
        raise
    announce(path, flat, total, f" in {terminal.plural(len(files), 'file')}")

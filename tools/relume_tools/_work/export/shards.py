"""Writes weights as a Hugging Face folder: safetensors shards, and an index of them."""

import json
import re
from pathlib import Path
from typing import Any

import relume
from relume import Leaf
from relume.plugin import Location
from relume_tools._state.files import Written
from relume_tools._state.folders import formats
from relume_tools._state.names import label
from relume_tools._state.sizes import Progress, batches, metered
from relume_tools._state.trees import leaves

INDEX_SUFFIX = ".safetensors.index.json"
INDEX = f"model{INDEX_SUFFIX}"
_WEIGHTS = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def dotted(tree: Any) -> dict[str, Leaf]:
    flat: dict[str, Leaf] = {}
    for keys, leaf in leaves(tree).items():
        name = ".".join(map(str, keys))
        if name in flat:
            raise relume.ContractError(f"{label(keys)} and another weight would both be {name!r}")
        flat[name] = leaf
    return flat


def _is_relume_checkpoint(folder: Location) -> bool:
    """Ask the default format. Opening the folder would fail if its shards are damaged."""
    return formats()["relume"].recognise(folder) > 0


def _check_vacant(folder: Location, files: list[str], overwrite: bool) -> None:
    """Refuse a folder where writing these files would harm weights, or mix them with others."""
    if folder.size() is not None:
        raise relume.ExistsError(f"{folder} is a file, and the shards need a folder")
    present = {name for name in folder.names if _WEIGHTS.fullmatch(name)}
    if present and (not present <= set(files) or _is_relume_checkpoint(folder)):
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


def _by_file(shards: list[dict[str, Leaf]], stem: str) -> dict[str, dict[str, Leaf]]:
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {
        f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def _write_index(file: Location, shards: dict[str, dict[str, Leaf]], total: int) -> None:
    weight_map = {name: place for place, shard in shards.items() for name in shard}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    with file.staged(overwrite=False) as scratch:
        Path(scratch).write_text(json.dumps(index, indent=2), encoding="utf-8")


def write_shards(
    path: str, tree: Any, *, index: str = INDEX, limit: int, overwrite: bool, progress: Progress
) -> Written:
    """The index goes last, so a folder that has one is whole. Other files in it are left alone."""
    flat, folder = dotted(tree), Location(path)
    shards = _by_file(list(batches(flat, limit)), index.removesuffix(INDEX_SUFFIX))
    _check_vacant(folder, list(shards), overwrite)
    total = sum(leaf.nbytes for leaf in flat.values())
    needs_index = len(shards) > 1
    written = []
    try:
        with progress("Writing", total) as advance:
            for file, shard in shards.items():
                state = metered(shard, advance)
                relume.save(str(folder / file), state, overwrite=overwrite, group=False)
                written.append(folder / file)
        if needs_index:
            _write_index(folder / index, shards, total)
    except BaseException:
        # Shards are of no use without their index. A single file is whole, or not there.
        if needs_index:
            for location in written:
                location.remove()
        raise
    return Written(path, arrays=len(flat), nbytes=total, shards=len(shards))

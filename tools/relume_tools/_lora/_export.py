"""Writes one step of a LoRA run three ways: its base, its adapters, and the two fused."""

import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import relume
from relume.plugin import Location, capture
from relume_tools._files import PathLike, keep_apart
from relume_tools._items import without_training
from relume_tools._lora._flax import Order
from relume_tools._lora._fuse import fuse
from relume_tools._lora._pairs import check_bases
from relume_tools._lora._source import open_source
from relume_tools._lora._split import split_lora
from relume_tools._trees import leaves, without_ranks


def export_lora(
    tree: Any,
    folder: PathLike,
    step: int,
    *,
    format: str | None = None,
    original: bool = True,
    lora: bool = True,
    fused: bool = True,
    config: Any = None,
    name: str | None = None,
    fan_in_fan_out: bool | None = None,
    order: Order = None,
    trust: bool = False,
) -> list[str]:
    """Write `original_params_STEP`, `lora_params_STEP` and `fused_lora_params_STEP` in a folder.

    A complete one that is there already is skipped, and the last two are written only if there
    are adapters. The result is the paths that were written. The other options are `fuse_lora`'s.
    """
    with ExitStack() as stack:
        source = open_source(tree, stack, trust=trust)
        weights = source.tree
        if source.path is None:
            weights, _ = without_training(without_ranks(capture(weights).record.tree))
        fusing = (source.config if config is None else config, name, fan_in_fan_out, order)
        written = []
        for path, part in outputs(
            weights, source.path, folder, step, (original, lora, fused), fusing
        ):
            if part is not None:
                relume.save(path, part, format=format, group=False)
                written.append(path)
        return written


def outputs(
    tree: Any,
    source: str | None,
    folder: PathLike,
    step: int,
    wanted: tuple[bool, bool, bool],
    fusing: tuple[Any, str | None, bool | None, Order],
) -> Iterator[tuple[str, Any]]:
    """Give each path with the tree to save there, or None to skip it. All is checked first."""
    base, adapters = split_lora(tree)
    if wanted[0]:
        check_bases(tree)
    names = ["original_params", *["lora_params", "fused_lora_params"] * bool(leaves(adapters))]
    plan = []
    for name, part, is_wanted in zip(names, (base, adapters, None), wanted, strict=False):
        if is_wanted:
            location = Location(folder) / f"{name}_{step}"
            if _is_complete(location):
                plan.append((location, None))
                continue
            keep_apart(str(location), *filter(None, [source]))
            plan.append((location, fuse(tree, None, *fusing) if part is None else part))
    for location, part in plan:
        if part is not None and location.exists():
            _set_aside(location)
        yield str(location), part


def _is_complete(location: Location) -> bool:
    try:
        with relume.open(str(location)) as checkpoint:
            checkpoint.verify()
    except (relume.NotFoundError, relume.CorruptError):
        return False
    return True


def _set_aside(location: Location) -> None:
    """What cannot be read may still matter to someone, so it is renamed and never removed."""
    aside = f"{location.path}.incomplete-{secrets.token_hex(4)}"
    if location.fs:
        location.fs.mv(location.path, aside, recursive=True)
    else:
        os.rename(location.path, aside)
    warnings.warn(f"{location} was incomplete, and is now {aside}", stacklevel=4)

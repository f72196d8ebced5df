"""Writes one step of a LoRA run three ways: its base, its adapters, and the two fused."""

import os
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import relume
from relume.plugin import Location, capture
from relume_tools._state.files import PathLike, keep_apart
from relume_tools._state.items import without_training
from relume_tools._state.trees import leaves, without_ranks
from relume_tools._work.lora.bases import check_bases
from relume_tools._work.lora.flax import Order
from relume_tools._work.lora.fuse import fuse
from relume_tools._work.lora.source import Source, open_source
from relume_tools._work.lora.split import split_lora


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
    """Write a LoRA model's base weights, its adapters and the two fused, as three checkpoints.

    They are `original_params_STEP`, `lora_params_STEP` and `fused_lora_params_STEP`. A complete one
    that is there already is skipped, and the last two are written only if there are adapters. The
    options that are not listed here are those of `fuse_lora`.

    Args:
        tree: The weights with their adapters, as for `fuse_lora`.
        folder: Where the checkpoints go.
        step: The number at the end of their names.
        format: The name of the format to write.
        original: Whether to write the base weights.
        lora: Whether to write the adapters.
        fused: Whether to write the fused weights.

    Returns:
        The paths that were written.
    """
    with ExitStack() as stack:
        source = open_source(tree, stack, trust=trust)
        if source.path is None:
            weights, _ = without_training(without_ranks(capture(source.tree).record.tree))
            source = replace(source, tree=weights)
        fuser = partial(fuse, config=config, name=name, fan_in_fan_out=fan_in_fan_out, order=order)
        written = []
        for path, part in outputs(
            source, folder, step, original=original, lora=lora, fused=fused, fuser=fuser
        ):
            if part is not None:
                relume.save(path, part, format=format, group=False)
                written.append(path)
        return written


def outputs(
    source: Source,
    folder: PathLike,
    step: int,
    *,
    original: bool,
    lora: bool,
    fused: bool,
    fuser: Callable[[Source], Any],
) -> Iterator[tuple[str, Any]]:
    """Give each path with the tree to save there, or None to skip it. All is checked first.

    An incomplete checkpoint is moved out of the way just before its path is given.
    """
    base, adapters = split_lora(source.tree)
    has_adapters = bool(leaves(adapters))
    # Each tree is made only if it is to be written, so a finished export needs no config.
    makers: dict[str, Callable[[], Any]] = {}
    if original:
        check_bases(source.tree)
        makers["original_params"] = lambda: base
    if lora and has_adapters:
        makers["lora_params"] = lambda: adapters
    if fused and has_adapters:
        makers["fused_lora_params"] = lambda: fuser(source)
    plan: list[tuple[Location, Any]] = []
    for name, make in makers.items():
        location = Location(folder) / f"{name}_{step}"
        if _is_complete(location):
            plan.append((location, None))
            continue
        if source.path:
            keep_apart(str(location), source.path)
        plan.append((location, make()))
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

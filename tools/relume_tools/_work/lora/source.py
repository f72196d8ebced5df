"""What the LoRA functions take: a tree, a checkpoint, a run folder or a PEFT adapter folder."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import relume
from relume import Checkpoint, Leaf
from relume.plugin import Keys, Location, capture
from relume_tools._state.arrays import read
from relume_tools._state.files import warn_of_files_left
from relume_tools._state.folders import place_of
from relume_tools._state.items import items, without_training
from relume_tools._state.prefixes import subtree
from relume_tools._state.runs import current, steps_in
from relume_tools._state.trees import children, without_ranks
from relume_tools._work.lora.peft_config import CONFIG_FILE

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Source:
    """The weights of one input, and what is known of the checkpoint that they are in, if any."""

    tree: Any
    path: str | None = None
    config: str | None = None
    """The path of a PEFT config that lies with it."""
    left_out: list[Keys] = field(default_factory=list)
    """The items of training state that are not in `tree`."""
    step: int | None = None


def open_source(source: Any, stack: ExitStack, *, trust: bool, item: str | None = None) -> Source:
    """Take a tree as it is, and a checkpoint lazily and without its training state.

    The checkpoint stays open, and its leaves can be read, until `stack` closes.
    """
    if not isinstance(source, str | os.PathLike):
        return Source(source if children(source) else capture(source).record.tree)
    given = Location(source)
    folder = given.parent if given.name in _ADAPTER_FILES else given
    adapters = [given / name for name in _ADAPTER_FILES if name in given.names]
    # Adapters that were exported into a run's folder may be older than its newest step.
    file = adapters[0] if adapters and not current(steps_in(os.fspath(source))) else given
    checkpoint = stack.enter_context(relume.open(str(file), trust=trust))
    warn_of_files_left(checkpoint)
    if CONFIG_FILE in checkpoint.files:
        folder = place_of(checkpoint, os.fspath(source))
    config = str(folder / CONFIG_FILE) if CONFIG_FILE in folder.names else None
    tree = checkpoint.record.tree
    # An optimizer's moments have the adapters' names, and are no adapters.
    tree, left_out = without_training(tree) if item is None else (subtree(tree, item), [])
    return Source(
        without_ranks(tree),
        path=checkpoint.path,
        config=config,
        left_out=left_out,
        step=_step(checkpoint),
    )


def _step(checkpoint: Checkpoint) -> int | None:
    """Give the step that the folder's name says, or else the item `step`."""
    if numbered := re.fullmatch(r"step-(\d+)", Location(checkpoint.path).name):
        return int(numbered[1])
    for keys, value in items(checkpoint.record.tree):
        if keys[-1] == "step":
            step = read(value).item() if isinstance(value, Leaf) and not value.shape else value
            return int(step) if isinstance(step, Integral) else None
    return None

"""What the LoRA functions take: a tree, a checkpoint, a run folder or a PEFT adapter folder."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from relume import Checkpoint, Leaf
from relume.plugin import Keys, Location, capture
from relume_tools._arrays import read
from relume_tools._files import open_newest
from relume_tools._items import items, without_training
from relume_tools._lora._peft import CONFIG_FILE
from relume_tools._trees import children, subtree, without_ranks

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass
class Source:
    tree: Any
    path: str | None = None
    config: str | None = None
    """The path of a PEFT config that lies with it."""
    left_out: list[Keys] = field(default_factory=list)
    step: int | None = None


def open_source(source: Any, stack: ExitStack, *, trust: bool, item: str | None = None) -> Source:
    """Take a tree as it is, and a checkpoint lazily and without its training state."""
    if not isinstance(source, str | os.PathLike):
        return Source(source if children(source) else capture(source).record.tree)
    given = Location(source)
    folder = given.parent if given.name in _ADAPTER_FILES else given
    file = next((given / name for name in _ADAPTER_FILES if name in given.names), given)
    checkpoint = stack.enter_context(open_newest(str(file), trust=trust))
    config = str(folder / CONFIG_FILE) if CONFIG_FILE in folder.names else None
    tree = checkpoint.record.tree
    # An optimizer's moments have the adapters' names, and are no adapters.
    tree, left_out = without_training(tree) if item is None else (subtree(tree, item), [])
    return Source(without_ranks(tree), checkpoint.path, config, left_out, _step(checkpoint))


def _step(checkpoint: Checkpoint) -> int | None:
    if numbered := re.fullmatch(r"step-(\d+)", Location(checkpoint.path).name):
        return int(numbered[1])
    for keys, value in items(checkpoint.record.tree):
        if keys[-1] == "step":
            step = read(value).item() if isinstance(value, Leaf) and not value.shape else value
            return int(step) if isinstance(step, Integral) else None
    return None

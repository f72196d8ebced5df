"""The `relume` command, and LoRA on trees of weights: split, merge, fuse and export."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from relume_tools._work.lora import export_lora, fuse_lora, merge_lora, split_lora

__all__ = ["export_lora", "fuse_lora", "merge_lora", "split_lora"]


def __getattr__(name: str) -> object:
    # The command starts sooner if it imports only what it runs.
    if name in __all__:
        return getattr(import_module("relume_tools._work.lora"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

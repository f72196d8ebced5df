"""The `relume` command, the rehearsal of a run, and LoRA on trees of weights."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from relume_tools._work.lora import export_lora, fuse_lora, merge_lora, split_lora
    from relume_tools._work.rehearse.functions import rehearse

__all__ = ["export_lora", "fuse_lora", "merge_lora", "rehearse", "split_lora"]


def __getattr__(name: str) -> object:
    # The command starts sooner if it imports only what it runs.
    if name in __all__:
        module = "rehearse.functions" if name == "rehearse" else "lora"
        return getattr(import_module(f"relume_tools._work.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

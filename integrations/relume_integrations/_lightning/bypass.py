"""Notices a strategy that writes a checkpoint without the plugin that it was given.

Lightning tells a plugin nothing of its strategy, so this wraps `Trainer.save_checkpoint`.
"""

import warnings
from functools import cache, wraps
from typing import Any

from lightning.pytorch import Trainer

from relume import InexactWarning


@cache
def watch_saves(plugin_class: Any) -> None:
    """From now on, warn of a save that did not raise the `_saves` of a trainer's plugin."""
    save = Trainer.save_checkpoint

    @wraps(save)
    def save_checkpoint(trainer: Any, *arguments: Any, **options: Any) -> None:
        plugin: Any = trainer.strategy.checkpoint_io
        # A subclass may save in a way of its own.
        is_ours = getattr(type(plugin), "save_checkpoint", None) is plugin_class.save_checkpoint
        before = plugin._saves if is_ours and trainer.is_global_zero else None
        save(trainer, *arguments, **options)
        if before is not None and before == plugin._saves:
            warnings.warn(
                f"{type(trainer.strategy).__name__} wrote this checkpoint by itself, without "
                "RelumeCheckpointIO; use relume_integrations.lightning.RunCallback",
                InexactWarning,
                stacklevel=2,
            )

    Trainer.save_checkpoint = save_checkpoint

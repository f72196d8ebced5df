"""Hugging Face's `Trainer`, with checkpoints that survive a kill and resume exactly."""

from typing import TypeVar, cast

from transformers import Trainer

from relume_integrations.transformers._private import require_hooks
from relume_integrations.transformers._trainer import Resumable

__all__ = ["resumable"]

_Class = TypeVar("_Class", bound=type)


def resumable(trainer: _Class) -> _Class:
    """Give a subclass of a `Trainer` class that saves and resumes through `relume.Run`.

    Its arguments keep their meaning. It saves in the background, saves and stops on SIGTERM, and
    with `resume_from_checkpoint=True` goes on from the newest sound checkpoint, if there is one.

    Raises:
        UnsupportedError: This version of transformers lacks a hook that is needed.
    """
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        raise TypeError(
            f"resumable takes the class Trainer or a subclass, not {trainer!r}; "
            "write resumable(Trainer)(model=..., args=...)"
        )
    require_hooks()
    if issubclass(trainer, Resumable):
        return cast(_Class, trainer)
    # Ours comes just before `Trainer`, so a subclass's overrides still run, and `super()` is ours.
    bases = (Resumable,) if trainer is Trainer else (trainer, Resumable)
    return cast(_Class, type(trainer.__name__, bases, {"__doc__": trainer.__doc__}))

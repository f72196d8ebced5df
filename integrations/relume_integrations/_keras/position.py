"""Where a `fit` is in its data. Keras keeps no position, so the way there is *replayed*."""

import warnings
from typing import Any

import keras

from relume import InexactWarning
from relume.plugin import parts_of
from relume_integrations._draws import Draws, differing, generators_among, set_draws, take_draws
from relume_integrations._keras.private import Feed


def own_generators(feed: Feed | None) -> dict[str, Any]:
    """Give those that the data holds. Passing over an epoch does not move them as loading does."""
    if feed is None or not feed.is_python_object or feed.runs_across_epochs:
        return {}
    return generators_among(parts_of(feed.data, "x"))


def remembers_epochs(feed: Feed) -> bool:
    """Say whether an epoch's batches may depend on what was done with the data before it."""
    if feed.runs_across_epochs:
        return True
    base, kind = keras.utils.PyDataset, type(feed.data)
    hooks = ("on_epoch_begin", "on_epoch_end")
    return issubclass(kind, base) and any(getattr(kind, n) is not getattr(base, n) for n in hooks)


def replay_epochs(feed: Feed, epochs: int, *, first: Draws, last: Draws) -> None:
    """Bring the data to the start of an epoch, given the generators before and after the way."""
    if feed.is_arrays and not feed.runs_across_epochs:
        feed.count_epochs(epochs)
        return
    set_draws(first)
    for _ in range(epochs):
        feed.pass_over_epoch(load=feed.runs_across_epochs)
    now = take_draws()
    strayed = differing(first, now) & differing(now, last)
    if strayed and remembers_epochs(feed) and not feed.is_arrays:
        warn(
            "the data draws from a global generator that is not where it was, so its order may "
            "differ; seed the script, and give the data a generator of its own"
        )
    set_draws(last)


def warn(message: str) -> None:
    warnings.warn(f"RunCallback: {message}", InexactWarning, stacklevel=3)

"""Puts the loader's use of the global generators back as it was, for a resume within an epoch.

The Trainer skips the batches that were used, fetches the next, and only then restores the
generators. That is right only if loading draws nothing from them. But a sampler may shuffle with
them, a collator may mask with them, and Accelerate's loader works one batch ahead.
"""

import random
from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np
import torch
from accelerate import skip_first_batches
from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length

from relume.plugin import Team

_Generators = dict[str, Any]
_END = object()


class Batches:
    """Watches the fetching of one epoch's batches at a time."""

    def __init__(self) -> None:
        self._source: Iterator[Any] | None = None
        self._watched: Iterator[Any] = iter(())
        self._before_epoch: _Generators | None = None
        self._before_fetch: _Generators | None = None
        self._draws = False
        """Whether loading has been seen to draw, apart from the seed at the start of an epoch."""

    def state(self) -> dict[str, Any]:
        return {"epoch": self._before_epoch, "fetch": self._before_fetch, "draws": self._draws}

    def load(self, state: dict[str, Any] | None) -> None:
        if state:
            self._before_epoch, self._before_fetch = state["epoch"], state["fetch"]
            self._draws = state["draws"]

    def watched(self, source: Iterator[Any]) -> Iterator[Any]:
        if source is not self._source:
            self._before_epoch = _generators()
            self._source, self._watched = source, self._watch(source, has_begun=False)
        return self._watched

    def resume_within_epoch(self, source: Iterator[Any], trainer: Any, team: Team) -> bool:
        """Prepare the first fetch. Say whether the generators must be restored before it."""
        loader = trainer.callback_handler.train_dataloader
        accumulation = trainer.args.gradient_accumulation_steps
        steps = ceil(len(loader) / accumulation) if has_length(loader) else trainer.state.max_steps
        epoch, used = divmod(trainer.state.global_step, steps)
        used *= accumulation
        in_workers = _draws_in_workers(loader)
        # After one fetch, it is not known yet whether loading draws.
        replays = any(team.exchange("replaying", self._draws or in_workers or used == 1, bool))
        if not (self._before_epoch and self._before_fetch and used):
            return False
        _set_generators(self._before_epoch)
        if not replays:
            self._source, self._watched = source, self._watch(source, has_begun=False)
            return False
        # A worker's generators depend on every batch that it has loaded in this epoch.
        skipped = 0 if in_workers else max(0, used - 2)
        loader = skip_first_batches(loader, skipped) if skipped else loader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        batches = iter(loader)
        for _ in range(used - skipped - 1):
            next(batches, None)
        # The last fetch before the save has also loaded the batch that comes next.
        _set_generators(self._before_fetch)
        next(batches, None)
        self._source, self._watched = source, self._watch(batches, has_begun=True)
        return True

    def _watch(self, batches: Iterator[Any], *, has_begun: bool) -> Iterator[Any]:
        while True:
            before = _generators()
            if (batch := next(batches, _END)) is _END:
                return
            self._before_fetch = before
            self._draws = self._draws or (has_begun and _generators() != before)
            has_begun = True
            yield batch


def _draws_in_workers(loader: Any) -> bool:
    """Load one example here, since what a worker draws cannot be seen."""
    if not getattr(loader, "num_workers", 0) or isinstance(loader.dataset, IterableDataset):
        return False
    if loader.batch_sampler is None:
        return False
    before = _generators()
    loader.collate_fn([loader.dataset[0]])
    return _generators() != before


def _generators() -> _Generators:
    version, words, gauss = random.getstate()
    kind, keys, *rest = np.random.get_state(legacy=True)
    return {
        "python": [version, np.array(words, "<u4").tobytes(), gauss],
        "numpy": [kind, np.asarray(keys, "<u4").tobytes(), *rest],
        "torch": torch.get_rng_state().numpy().tobytes(),
    }


def _set_generators(states: _Generators) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
    kind, keys, position, has_gauss, cached = states["numpy"]
    np.random.set_state((kind, np.frombuffer(keys, "<u4"), position, has_gauss, cached))
    torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))

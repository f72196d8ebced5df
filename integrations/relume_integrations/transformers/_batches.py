"""Where the Trainer is in its data, and the way back there.

The Trainer works its position out from the step, skips the batches that were used, fetches the
next, and only then restores the generators. That is right only if all epochs have one length, and
loading draws nothing. But a stream has no length, a sampler may shuffle with the global generators,
a collator may mask with them, and Accelerate's loader works one batch ahead.
"""

import warnings
import zlib
from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any

import torch
from accelerate import skip_first_batches
from transformers import Trainer
from transformers.trainer_utils import has_length

from relume import InexactWarning
from relume_integrations._draws import Draws, set_draws, take_draws
from relume_integrations._loading import Loading, draws_in_workers
from relume_integrations.transformers._private import (
    keep_evaluation_loader,
    kept_evaluation_loaders,
)

_END = object()
_FETCHES = 2
"""The last fetch before a save loaded the batch to come, and the one before it the last batch."""


class Batches:
    """Owns the position in the training loader, and the generators' states on the way to it."""

    def __init__(self, trainer: Any, saved: dict[str, Any] | None) -> None:
        self._trainer, self._loader = trainer, trainer.callback_handler.train_dataloader
        self._loading = Loading([self._loader])
        self._saved = saved
        """What `state` gave, until the loader is there again. None leaves that to the Trainer."""
        self._epoch, self._used = self._choose_start()
        self._has_run_out = self._has_ended = False
        self._before_epoch: dict[str, Draws] = {}
        self._before_pass: dict[str, Draws] = {}
        """From before and after the callbacks for the start of this epoch."""
        self._before_fetches: dict[int, dict[str, Draws]] = {}
        self._last_batch: list[Any] = []
        self._watched: Iterator[Any] | None = None

    @property
    def is_within_epoch(self) -> bool:
        return self._used > 0

    @property
    def will_replay(self) -> bool:
        return bool(self._saved) and self.is_within_epoch

    def state(self) -> dict[str, Any] | None:
        if self._watched is None:
            # A subclass fetches its batches by itself.
            return None
        is_used_up = has_length(self._loader) and self._used >= len(self._loader)
        evaluated = list(kept_evaluation_loaders(self._trainer))
        state = {"loading": self._all_loading().describe(), "evaluated": evaluated}
        if self._has_ended or is_used_up:
            return state | {"epoch": self._epoch + 1, "used": 0}
        return state | {
            "epoch": self._epoch,
            "used": self._used,
            "before epoch": self._before_epoch,
            "before fetches": self._before_fetches,
            "last batch": _checksum(self._last_batch),
        }

    def prepare_loaders(self) -> None:
        """Do what loaders do only once, and the saved run has behind it. It draws."""
        if not self._saved:
            return
        if self._epoch > 0 and _is_persistent(self._loader):
            if draws_in_workers(_inner(self._loader)):
                _warn("loading draws in persistent workers; turn dataloader_persistent_workers off")
            _start_persistent_workers(self._loader)
        for name in self._saved["evaluated"]:
            _start_persistent_workers(keep_evaluation_loader(self._trainer, name))
        if not self.is_within_epoch and self._all_loading().lacks(self._saved["loading"]["draws"]):
            # A collator with a seed makes its generator at the first batch.
            next(iter(_inner(self._loader)), None)

    def before_epoch_callbacks(self) -> None:
        if self._before_epoch:
            self._epoch, self._used, self._saved = self._epoch + 1, 0, None
        elif self._saved and self.is_within_epoch:
            self._set_draws(self._saved["before epoch"])
        elif self._saved:
            self._restore_loading(self._saved)
        self._loading.look()
        self._before_epoch, self._before_fetches, self._watched = self._draws(), {}, None
        self._has_run_out = self._has_ended = False

    def after_epoch_callbacks(self) -> None:
        self._before_pass = self._draws()

    def end_epoch(self) -> None:
        self._has_ended = self._has_run_out or self._trainer.control.should_epoch_stop

    def instead_of(self, source: Iterator[Any]) -> Iterator[Any]:
        """Give what to take batches from, in place of the Trainer's iterator over this epoch."""
        if self._watched is None:
            # For a stream, the Trainer counts epochs from the resume.
            if not has_length(self._loader):
                _set_epoch(self._loader, self._epoch)
            saved, self._saved = self._saved, None
            if saved and self.is_within_epoch:
                source = self._replay(saved)
            elif saved and not has_length(self._loader):
                source = self._begin_pass(self._loader)
            self._watched = self._watch(source)
        return self._watched

    def _choose_start(self) -> tuple[int, int]:
        """Give the epoch and its used batches. Drop what was saved if the Trainer cannot follow."""
        trainer, saved = self._trainer, self._saved
        accumulation, steps = trainer.args.gradient_accumulation_steps, trainer.state.max_steps
        if has_length(self._loader):
            steps = max(1, ceil(len(self._loader) / accumulation))
        epoch, done = divmod(trainer.state.global_step, steps)
        theirs = epoch, 0 if trainer.args.ignore_data_skip else done * accumulation
        if saved is None or trainer.args.ignore_data_skip or _skips_by_itself(trainer):
            self._saved = None
            return theirs
        ours = saved["epoch"], saved["used"]
        if ours == theirs or not has_length(self._loader):
            return ours
        _warn(
            f"it was saved at batch {ours[1]} of epoch {ours[0]}, and the Trainer goes on from "
            f"batch {theirs[1]} of epoch {theirs[0]}; use the same data, and cut no epoch short",
        )
        self._saved = None
        return theirs

    def _replay(self, saved: dict[str, Any]) -> Iterator[Any]:
        self._before_fetches = saved["before fetches"]
        # A worker's generators depend on every batch that it has loaded in this epoch.
        is_whole = draws_in_workers(_inner(self._loader))
        skipped = 0 if is_whole else max(0, self._used - _FETCHES - 1)
        loader = skip_first_batches(self._loader, skipped) if skipped else self._loader
        if skipped:
            # There are two loaders now, and only the pass of epoch 0 may draw a seed.
            _start_persistent_workers(loader if self._epoch > 0 else self._loader)
        batches, batch = self._begin_pass(loader), None
        for index in range(skipped, self._used):
            if index in self._before_fetches:
                self._set_draws(self._before_fetches[index])
            batch = next(batches, None)
        self._last_batch = list(_copies(batch))
        if _checksum(self._last_batch) != saved["last batch"]:
            _warn(
                "the loader does not give the batches that it gave before the save; seed what "
                "splits or shuffles the data, and give a stream a generator of its own"
            )
        self._restore_loading(saved)
        return batches

    def _begin_pass(self, loader: Any) -> Iterator[Any]:
        self._set_draws(self._before_pass)
        _set_epoch(loader, self._epoch)
        batches: Iterator[Any] = iter(loader)
        return batches

    def _watch(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            before = self._draws()
            if (batch := next(batches, _END)) is _END:
                self._has_run_out = True
                return
            if not self._before_fetches:
                self._loading.look()
            self._before_fetches.pop(self._used - _FETCHES, None)
            self._before_fetches[self._used] = before
            self._used += 1
            # Training may change a batch in place. A checksum now would wait for the device.
            self._last_batch = list(_copies(batch))
            yield batch

    def _restore_loading(self, saved: dict[str, Any]) -> None:
        for problem in self._all_loading().restore(saved["loading"]):
            _warn(problem)
        self._loading.look()

    def _all_loading(self) -> Loading:
        return Loading([self._loader, *kept_evaluation_loaders(self._trainer).values()])

    def _draws(self) -> dict[str, Draws]:
        return {"global": take_draws(), "own": self._loading.draws()}

    def _set_draws(self, draws: dict[str, Draws]) -> None:
        set_draws(draws["global"])
        self._loading.set_draws(draws["own"])


def _inner(loader: Any) -> Any:
    """Give torch's loader in Accelerate's."""
    return getattr(loader, "base_dataloader", loader)


def _set_epoch(loader: Any, epoch: int) -> None:
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)


def _skips_by_itself(trainer: Any) -> bool:
    hook = "get_resumed_dataloader"
    return getattr(type(trainer), hook, None) is not getattr(Trainer, hook, None)


def _is_persistent(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))


def _start_persistent_workers(loader: Any) -> None:
    """They take their seed from the global generator, in the first pass only."""
    if _is_persistent(loader):
        iter(_inner(loader))


def _copies(batch: Any) -> Iterator[Any]:
    """Give the tensors, numbers and texts of a batch."""
    if isinstance(batch, torch.Tensor):
        if batch.layout is torch.strided and not batch.is_nested:
            yield batch.detach().clone(memory_format=torch.contiguous_format)
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _copies(part)
    elif isinstance(batch, str | int | float):
        yield batch


def _checksum(parts: list[Any]) -> int:
    """The order of the parts is left out, since a dict's may follow a set's."""
    return sum(zlib.crc32(_bytes_of(part)) for part in parts)


def _bytes_of(part: Any) -> bytes:
    if isinstance(part, torch.Tensor):
        return part.cpu().view(-1).view(torch.uint8).numpy().tobytes()
    return ascii(part).encode()


def _warn(text: str) -> None:
    warnings.warn(f"this resume is not exact: {text}", InexactWarning, stacklevel=2)

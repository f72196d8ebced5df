"""Has Keras's `fit` save into a `relume.Run`, and resume from it."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import keras
import numpy as np

import relume
from relume_integrations._draws import Draws, set_draws, take_draws
from relume_integrations._keras import private
from relume_integrations._keras.position import (
    own_generators,
    remembers_epochs,
    replay_epochs,
    warn,
)
from relume_integrations._keras.progress import Progress, may_steer_training

__all__ = ["RunCallback"]

_OWN_ITEMS = {"model", "optimizer", "rng", "callbacks"}
_STOPPER = keras.callbacks.EarlyStopping
_PLACE = "relume.keras"
"""The key of a `_Place` in a step's metadata. The release stored none."""
_EPOCH_SO_FAR = "relume.epoch"
"""The item that a save inside an epoch adds."""
_DATA_DRAWS = "relume.data"
"""The item for the data's own generators, if it has any, as of the start of the epoch."""


@dataclass
class _Place:
    """How far a `fit` has come."""

    epochs: int = 0
    batch: int = 0
    """The batches done of the epoch after those."""
    total: int = 0
    """The batches done in all."""
    by_batches: bool = False
    """Whether steps are numbered by `total`, and not by epochs."""
    stopped_early: bool = False
    first_epoch: int = 0
    """The `initial_epoch` of the run's first `fit`."""


class RunCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Resumes `fit` from a run's newest checkpoint, and saves as it goes.

    If the run has `every` or `every_seconds`, a step is a batch, and those that are due are saved
    too. Otherwise a step is an epoch. After SIGTERM or SIGUSR1, `fit` finishes the batch, saves and
    returns. List this callback last, so that it sees what the others did.

    Args:
        run: Where the checkpoints go, and which are kept.
        every: Save after each so many epochs, with their logs as metrics, and after the last.
        state: More items to save beside `model`, `optimizer` and `rng`. It is restored in place.
        callbacks: Others whose state is saved, such as `ReduceLROnPlateau` and `EarlyStopping`.
        omit: As in `relume.save`.
    """

    def __init__(
        self,
        run: relume.Run,
        *,
        every: int = 1,
        state: dict[str, Any] | None = None,
        callbacks: Iterable[Any] = (),
        omit: Iterable[str] = (),
    ) -> None:
        super().__init__()
        if every < 1:
            raise ValueError(f"every is a number of epochs, 1 or more, not {every}")
        self._state = {} if state is None else state
        if taken := _OWN_ITEMS & self._state.keys():
            raise ValueError(f"the callback saves {min(taken)!r} itself; use another name in state")
        self._run, self._every, self._callbacks = run, every, list(callbacks)
        self._omit = [omit] if isinstance(omit, str) else list(omit)

    def on_train_begin(self, logs: object = None) -> None:
        """Resume from the run's newest checkpoint, if it has one."""
        if not self.model.built:
            # It would only show after the first crash, when there are no variables to fill.
            raise relume.ContractError(
                "the model is not built; give it an Input, or call it on a batch before fit"
            )
        fit = private.running_fit()
        self._feed = self._find_feed(fit)
        callbacks = private.callbacks_of(fit)
        self._others = [each for each in callbacks if each is not self]
        self._warn_of_order(callbacks)
        self._listed = [Progress(callback) for callback in self._callbacks]
        unlisted = [each for each in self._others if each not in self._callbacks]
        self._unlisted = [Progress(each) for each in unlisted if may_steer_training(each)]
        self._place = _Place(first_epoch=self._feed.first_epoch if self._feed else 0)
        self._is_due = self._is_cut_short = False
        self._open_batch: int | None = None
        """The batch that has begun, until its end is reported."""
        self._so_far: dict[str, Any] = {}
        """What was saved of the epoch that is being taken up, until its next batch trains."""
        self._unfinished_step: int | None = None
        """The number of an epoch that was saved before its end."""
        # This starts to listen for signals, if the run was not entered with `with`.
        self._run.stop_requested()
        self._resume()
        self._place.by_batches |= self._run.is_scheduled

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        """Note where the epoch starts, or take up one that was saved before its end."""
        private.start_fit_at(self.model, None)
        self._place.epochs = epoch
        self._data_draws = take_draws(own_generators(self._feed))
        if self._so_far:
            self._epoch_draws: Draws = self._so_far["draws"]
            self._set_metrics(self._so_far["metrics"])
            set_draws(self._epoch_draws)
        else:
            self._place.batch, self._epoch_draws = 0, take_draws()

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        """Note that a batch is under way."""
        self._open_batch = batch

    def on_train_batch_end(self, batch: int, logs: Mapping[str, Any] | None = None) -> None:
        """Save if the step is due, and end `fit` if a stop was requested."""
        self._open_batch = None
        if self._so_far:
            return
        place, length = self._place, self.params.get("steps")
        done = batch + 1 if length is None else min(batch + 1, length)
        steps = range(place.total + 1, place.total + done - place.batch + 1)
        place.batch, place.total = done, steps.stop - 1
        model = private.unsynced_model(self)
        if model.stop_training:
            # Another callback has ended the fit, perhaps because the weights are no good.
            self._is_cut_short = done != length
            return
        if self._feed is None:
            return
        self._is_due = self._is_due or any(self._run.due(step) for step in steps)
        # After the last batch, the save waits for the validation and the end of the epoch.
        if self._is_due and done != length:
            self._save({})
            model.stop_training = self._is_cut_short = self._run.stop_requested()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        """Save if the epoch is due or the last, with its logs as metrics."""
        if self._is_cut_short or self._has_own_loop_left_early():
            return
        model, place = self.model, self._place
        place.epochs, place.batch = epoch + 1, 0
        place.stopped_early = any(map(_has_stopped, self._others))
        is_last = model.stop_training or place.epochs == self.params.get("epochs")
        if self._is_due or is_last or place.epochs % self._every == 0 or self._must_stop():
            self._save({name: value for name, value in (logs or {}).items() if _is_number(value)})
            model.stop_training = self._run.stop_requested() or model.stop_training

    def on_train_end(self, logs: object = None) -> None:
        """Wait for the last save, and raise its failure."""
        private.start_fit_at(self.model, None)
        self._run.wait()

    def _has_own_loop_left_early(self) -> bool:
        """A loop of the user's own may report only where batches begin."""
        if self._feed or self._open_batch is None or not self.model.stop_training:
            return False
        length = self.params.get("steps")
        return length is None or self._open_batch + self.model.steps_per_execution < length

    def _must_stop(self) -> bool:
        # Where batches are followed, a stop makes the next one due.
        return self._feed is None and self._run.stop_requested()

    def _find_feed(self, fit: dict[str, Any]) -> private.Feed | None:
        try:
            return private.Feed(fit)
        except relume.UnsupportedError:
            if self._run.is_scheduled:
                raise
            # A loop of the user's own may drive the callback, by whole epochs.
            return None

    def _save(self, metrics: Mapping[str, Any]) -> None:
        place, items = self._place, self._items()
        self._warn_of_unlisted()
        step = place.total if place.by_batches else place.epochs + bool(place.batch)
        if place.batch:
            values = [keras.ops.convert_to_numpy(each) for each in self.model.metrics_variables]
            items[_EPOCH_SO_FAR] = {"draws": self._epoch_draws, "metrics": values}
        if draws := self._data_draws if place.batch else take_draws(own_generators(self._feed)):
            items[_DATA_DRAWS] = draws
        self._run.save(
            step,
            items,
            metrics=metrics,
            metadata={_PLACE: asdict(place)},
            omit=self._omit,
            overwrite=step == self._unfinished_step,
        )
        self._is_due, self._unfinished_step = False, step if place.batch else None

    def _warn_of_order(self, callbacks: list[Any]) -> None:
        later = callbacks[callbacks.index(self) + 1 :] if self in callbacks else []
        if names := [type(each).__name__ for each in later if each in self._callbacks]:
            warn(f"it comes before {', '.join(names)}, whose state is then lost; list it last")

    def _warn_of_unlisted(self) -> None:
        for progress in list(self._unlisted):
            if changed := progress.changed():
                self._unlisted.remove(progress)
                name = type(progress.callback).__name__
                warn(f"the state {changed} of a {name} is not saved; list it in callbacks=")

    def _resume(self) -> None:
        first = take_draws()
        for_later = dict.fromkeys([_EPOCH_SO_FAR, _DATA_DRAWS])
        step, restored = self._run.resume(self._items() | for_later, keep=list(for_later))
        self._state.update({name: restored[name] for name in self._state})
        if step == 0:
            return
        self._path = self._run.path(step)
        with relume.open(self._path) as saved:
            whole_epochs = {"epochs": step, "total": step * (self.params.get("steps") or 1)}
            self._place = place = replace(self._place, **saved.metadata.get(_PLACE, whole_epochs))
            data_draws = saved.read(_DATA_DRAWS) if _DATA_DRAWS in saved.record.tree else {}
        if self._has_ended() or place.epochs >= self.params.get("epochs", np.inf):
            private.start_fit_at(self.model, max(place.epochs, self.params.get("epochs", 0)))
            return
        private.start_fit_at(self.model, place.epochs)
        if place.batch:
            self._unfinished_step = step
            self._so_far = relume.restore(self._path, {_EPOCH_SO_FAR: None})[_EPOCH_SO_FAR]
        elif self._feed is None:
            return
        # With no iterator to be found, this refuses a step from inside an epoch.
        feed = self._feed or private.Feed({})
        self._replay(feed, first)
        set_draws(data_draws, own_generators(feed))
        if place.batch:
            feed.enter_next_epoch_at(place.batch, self.model, self._go_on)

    def _replay(self, feed: private.Feed, first: Draws) -> None:
        place = self._place
        epochs = max(0, place.epochs - place.first_epoch)
        if remembers_epochs(feed) and not (
            place.batch or place.by_batches or self._run.is_scheduled
        ):
            # Such a program may set the position of its data by itself.
            feed.count_epochs(epochs)
            warn(
                "the data starts afresh, though its batches depend on earlier epochs; to have "
                "those replayed, give the Run every= or every_seconds="
            )
            return
        replay_epochs(feed, epochs, first=first, last=self._so_far.get("draws") or take_draws())
        if not place.batch:
            self._restore_again(["rng", *self._state])

    def _go_on(self) -> None:
        """Undo what the data and the other callbacks did, as they began this epoch once more."""
        self._restore_again(self._items())
        self._so_far = {}

    def _restore_again(self, names: Iterable[str]) -> None:
        items = self._items()
        restored = relume.restore(self._path, {name: items[name] for name in names})
        self._state.update({name: restored[name] for name in self._state})

    def _has_ended(self) -> bool:
        """More patience, or a fit without the callback, goes on."""
        stoppers = [each for each in self._others if isinstance(each, _STOPPER)]
        return any(
            _has_stopped(each) if each in self._callbacks else self._place.stopped_early
            for each in stoppers
        )

    def _set_metrics(self, values: list[Any]) -> None:
        variables = self.model.metrics_variables
        if [tuple(each.shape) for each in variables] != [each.shape for each in values]:
            warn("the model has other metrics now, so this epoch's logs cover only its rest")
            return
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def _items(self) -> dict[str, Any]:
        items = {"model": self.model, "optimizer": self.model.optimizer, "rng": relume.RNG()}
        if self._listed:
            items["callbacks"] = [progress.describe() for progress in self._listed]
        return items | self._state


def _has_stopped(callback: Any) -> bool:
    is_stopper = isinstance(callback, _STOPPER)
    return bool(is_stopper and callback.stopped_epoch and callback.wait >= callback.patience)


def _is_number(value: Any) -> bool:
    return not isinstance(value, str | dict | None) and np.ndim(value) == 0

"""Has Keras's `fit` save into a `relume.Run`, and resume from it."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

import relume

__all__ = ["RunCallback"]

_OWN_ITEMS = {"model", "optimizer", "rng", "callbacks"}
_PROGRESS = ("wait", "best", "best_epoch", "best_weights", "stopped_epoch", "cooldown_counter")


class RunCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Resumes `fit` from a run's newest checkpoint, and saves at the end of epochs.

    A checkpoint's step is the number of epochs done, and its metrics are that epoch's logs. After
    SIGTERM or SIGUSR1, `fit` finishes the epoch, saves and returns. List this callback last, so
    that it sees what the others did.

    Args:
        run: Where the checkpoints go, and which are kept.
        every: Save after each so many epochs. The last epoch is always saved.
        state: More items to save beside `model`, `optimizer` and `rng`. It is restored in place.
        callbacks: Others whose progress is saved, such as `ReduceLROnPlateau` and `EarlyStopping`.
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
        self._run, self._every = run, every
        self._omit = [omit] if isinstance(omit, str) else list(omit)
        self._callbacks = [_Progress(callback) for callback in callbacks]
        self._batch = 0

    def on_train_begin(self, logs: object = None) -> None:
        if not self.model.built:
            # It would only show after the first crash, when there are no variables to fill.
            raise relume.ContractError(
                "the model is not built; give it an Input, or call it on a batch before fit"
            )
        # This starts to listen for signals, if the run was not entered with `with`.
        self._run.stop_requested()
        epochs_done, restored = self._run.resume(self._items())
        self._state.update({name: restored[name] for name in self._state})
        _start_fit_at(self.model, epochs_done)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        _start_fit_at(self.model, None)

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self._batch = batch

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        model, done = self.model, epoch + 1
        if model.stop_training and not self._reached_last_batch():
            # A resume starts at the next epoch, so it would skip the rest of this one.
            return
        if self._run.stop_requested():
            model.stop_training = True
        if model.stop_training or done % self._every == 0 or done == self.params.get("epochs"):
            metrics = {name: value for name, value in (logs or {}).items() if _is_number(value)}
            self._run.save(done, self._items(), metrics=metrics, omit=self._omit)

    def on_train_end(self, logs: object = None) -> None:
        _start_fit_at(self.model, None)
        self._run.wait()

    def _reached_last_batch(self) -> bool:
        steps = self.params.get("steps")
        return steps is not None and self._batch + self.model.steps_per_execution >= steps

    def _items(self) -> dict[str, Any]:
        items = {"model": self.model, "optimizer": self.model.optimizer, "rng": relume.RNG()}
        if self._callbacks:
            items["callbacks"] = self._callbacks
        return items | self._state


class _Progress:
    """A view of the counters of one of Keras's callbacks, as an item of a state."""

    def __init__(self, callback: object) -> None:
        self._callback = callback

    def state_dict(self) -> dict[str, Any]:
        held = vars(self._callback)
        return {name: held[name] for name in _PROGRESS if name in held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._callback).update({name: state[name] for name in _PROGRESS if name in state})


def _start_fit_at(model: Any, epoch: int | None) -> None:
    """Override the `initial_epoch` of a `fit` that has begun, as Keras's own backups do.

    This is the one private attribute of Keras that the callback uses. None ends the override.
    """
    model._initial_epoch = epoch


def _is_number(value: Any) -> bool:
    return not isinstance(value, str | dict | None) and np.ndim(value) == 0

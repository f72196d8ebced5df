"""Lightning's loops, which have no public interface.

Its own restart logic guesses from counters where a checkpoint was taken, and repeats or skips
hooks. It is never entered here: a save is between two batches or two epochs, and so is a resume.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import lightning

from relume import UnsupportedError
from relume_integrations._overrides import Overrides

Method = Callable[..., Any]

HOOKS = {
    "loading_callbacks": "_checkpoint_connector._restore_modules_and_callbacks",
    "fit": "fit_loop.run",
    "making_loaders": "fit_loop.setup_data",
    "loaders_made": "fit_loop._load_combined_loader_states",
    "before_epoch": "fit_loop.on_advance_start",
    "opening_data": "fit_loop.epoch_loop.on_run_start",
    "batch": "fit_loop.epoch_loop.advance",
    "after_batch": "fit_loop.epoch_loop.on_advance_end",
    "after_epoch": "fit_loop.on_advance_end",
    "logging": "fit_loop.epoch_loop._results.update_metrics",
    "taking_signals": "_signal_connector.register_signal_handlers",
}
"""The methods that the callback stands in for, by their paths from the trainer."""
ATTRIBUTES = (
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._resuming_from_checkpoint",
    "fit_loop._should_reload_train_dl",
    "fit_loop.on_iteration_done",
    "fit_loop.on_run_end",
    "fit_loop.on_run_start",
    "fit_loop.epoch_progress",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop.batch_progress",
    "fit_loop.epoch_loop.val_loop._combined_loader",
    "_logger_connector._callback_metrics",
)
_SUMS = ("value", "cumulated_batch_size")


class Loops:
    """One trainer's fit loop and what is under it. It owns the overrides of their methods."""

    def __init__(self, trainer: Any) -> None:
        for path in (*HOOKS.values(), *ATTRIBUTES):
            try:
                _follow(trainer, path)
            except AttributeError:
                raise UnsupportedError(
                    f"Lightning {lightning.__version__} has no Trainer.{path}, which RunCallback "
                    "needs; install relume[lightning], or use RelumeCheckpointIO"
                ) from None
        self.trainer = trainer
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._overrides = Overrides()

    def around(self, hook: str, around: Method) -> None:
        owner, _, method = HOOKS[hook].rpartition(".")
        self._overrides.around(_follow(self.trainer, owner), method, around)

    def release(self) -> None:
        self._overrides.remove()

    @property
    def has_ended(self) -> bool:
        return bool(self._fit.done)

    @contextmanager
    def as_training(self) -> Iterator[None]:
        """Run the hooks for the start and the end of training, which an ended fit skips."""
        self._fit.on_run_start()
        yield
        self._fit.on_run_end()

    @property
    def is_at_last_batch(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def is_epoch_ending(self) -> bool:
        """Whether no batch follows, since the data has run out or the fit is to stop."""
        return bool(self._epoch.done)

    @property
    def batches_done(self) -> int:
        return int(self._epoch.batch_progress.current.ready)

    def counters(self) -> dict[str, Any]:
        counters = {name: progress.state_dict() for name, progress in _progress(self._fit)}
        return counters | {"logged_steps": self._epoch._batches_that_stepped}

    def set_counters(self, counters: dict[str, Any]) -> None:
        for name, progress in _progress(self._fit):
            progress.load_state_dict(counters[name])
        self._epoch._batches_that_stepped = counters["logged_steps"]
        # This ends a restart that `ckpt_path` has begun.
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    @property
    def metrics(self) -> dict[str, Any]:
        """The last value of each logged metric, which schedulers and callbacks monitor."""
        metrics: dict[str, Any] = self.trainer._logger_connector._callback_metrics
        return metrics

    def epoch_sums(self) -> dict[str, dict[str, Any]]:
        """Give what `self.log(on_epoch=True)` has gathered in this epoch's training."""
        return {
            key: {name: getattr(result, name) for name in _SUMS if hasattr(result, name)}
            for key, result in self._epoch._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }

    def set_epoch_sum(self, key: str, sums: dict[str, Any]) -> None:
        result = self._epoch._results[key]
        for name, value in sums.items():
            setattr(result, name, value.to(result.value.device))

    @property
    def loaders(self) -> list[Any]:
        combined = self._fit._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def will_make_loaders(self) -> bool:
        return self._fit._combined_loader is None or bool(self._fit._should_reload_train_dl)

    def make_loaders(self, epoch: int) -> None:
        """Call `train_dataloader` as if in that epoch."""
        if self._fit._data_fetcher is not None:
            self._fit._data_fetcher.teardown()
        self._fit._combined_loader = None
        current = self._fit.epoch_progress.current
        now, current.completed = current.completed, epoch
        try:
            self._fit.setup_data()
        finally:
            current.completed = now

    def end_workers(self) -> None:
        self._fit._combined_loader.reset()

    @property
    def has_validated(self) -> bool:
        return self._epoch.val_loop._combined_loader is not None

    def make_validation_loaders(self) -> list[Any]:
        self.trainer.validating = True
        self._epoch.val_loop.setup_data()
        self.trainer.training = True
        combined = self._epoch.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def fetched(self) -> int:
        """The batches taken from the loaders in this epoch. A stream is one ahead of training."""
        return int(self._fit._data_fetcher.fetched)

    @property
    def current_pass(self) -> object:
        """An object that is another one for each pass over the loaders."""
        return self._fit._combined_loader._iterator

    @property
    def reads_ahead(self) -> bool:
        return bool(getattr(self._fit._data_fetcher, "batches", None))

    @contextmanager
    def data_left_closed(self) -> Iterator[None]:
        """Keep the start of an epoch from beginning a pass over the loaders."""
        self._fit._resuming_from_checkpoint = True
        try:
            yield
        finally:
            self._fit._resuming_from_checkpoint = False

    def open_data(self) -> None:
        iter(self._fit._data_fetcher)

    def fetch(self) -> bool:
        """Take a batch and drop it. Say whether there was one."""
        fetcher = self._fit._data_fetcher
        # For a `training_step` that takes `dataloader_iter`, this gives an iterator.
        given = next(fetcher, None)
        return (next(given, None) if isinstance(given, Iterator) else given) is not None

    def set_fetched(self, fetched: int) -> None:
        fetcher = self._fit._data_fetcher
        fetcher.fetched = fetched
        fetcher.done = fetcher.length is not None and fetched >= fetcher.length

    def between_loaders_and_loop(self) -> dict[str, Any]:
        """Give what the loaders' own states lack: batches read ahead, and who has run out."""
        fetcher = self._fit._data_fetcher
        mixer = vars(self._fit._combined_loader._iterator)
        counts = {name: mixer[name] for name in ("_idx", "_consumed") if name in mixer}
        return {"ahead": list(getattr(fetcher, "batches", ())), "mixer": counts}

    def open_data_at(self, between: dict[str, Any]) -> None:
        """Begin a pass over loaders that know their position, without reading ahead again."""
        fetcher = self._fit._data_fetcher
        depth, fetcher.prefetch_batches = getattr(fetcher, "prefetch_batches", 0), 0
        iter(fetcher)
        fetcher.prefetch_batches, fetcher.batches = depth, list(between["ahead"])
        vars(self._fit._combined_loader._iterator).update(between["mixer"])


def has_stopped(stopper: Any) -> bool:
    """Say whether an `EarlyStopping` has ended the fit. Before 2.6 it keeps no reason."""
    if hasattr(stopper, "stopping_reason"):
        return bool(stopper.stopping_reason.value)
    return bool(stopper.stopped_epoch or stopper.wait_count >= max(1, stopper.patience))


def hyperparameters_name(module: Any) -> str | None:
    """Give the argument of `__init__` that takes all the hyperparameters, if there is one."""
    return getattr(module, "_hparams_name", None)


def _follow(trainer: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), trainer)


def _progress(loop: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, part in vars(loop).items():
        if name.endswith("_progress"):
            yield prefix + name, part
        elif hasattr(part, "on_iteration_done"):
            yield from _progress(part, f"{prefix}{name}.")

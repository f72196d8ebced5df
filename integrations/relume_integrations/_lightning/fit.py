"""One call of `Trainer.fit` under a run: what its state is, and when that is saved."""

import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, StochasticWeightAveraging
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.optim.swa_utils import SWALR

import relume
from relume.plugin import Stage
from relume_integrations._attributes import Attributes
from relume_integrations._lightning import hooks
from relume_integrations._lightning.modules import HYPERPARAMETERS, describe_hyperparameters
from relume_integrations._lightning.position import Position, warn
from relume_integrations._lightning.private import Loops, Method, has_stopped
from relume_torch import Gradients

OWN_ITEMS = frozenset(
    "model optimizers schedulers gradients precision callbacks additions datamodule loaders "
    f"progress position rng {HYPERPARAMETERS}".split()
)


class Fit:
    """Owns the hooks in one trainer's loops, from `setup` until `release`.

    A resume has two parts. All is restored before the loop begins. Lightning then runs the hooks
    for the start of training, and of the epoch, which the saved run had behind it. So just before
    the first batch the data is taken up, and what those hooks may have changed is restored again.
    """

    def __init__(
        self,
        trainer: Any,
        run: relume.Run,
        *,
        callback: object,
        every_epochs: int | None,
        state: dict[str, Any],
        omit: list[str],
        resume_options: Mapping[str, Any],
    ) -> None:
        self._trainer, self._run, self._callback = trainer, run, callback
        self._every_epochs, self._state = every_epochs, state
        self._omit, self._resume_options = omit, dict(resume_options)
        if self._callbacks(BaseFinetuning):
            self._resume_options.setdefault("check_trainable", "saved")
        self._loops = loops = Loops(trainer)
        self._position = Position(loops)
        self._attributes = Attributes(trainer)
        self._is_active = False
        """False while the loop runs for something else than training, such as a tuner's trials."""
        self._saved_step = self._asked_step = 0
        self._is_due = False
        self._progress: dict[str, Any] = {}
        """What a resume has read, until its second part is done."""
        self._position_notes: dict[str, Any] = {}
        self._waiting_sums: dict[str, Any] = {}
        """The saved sums of metrics that have not been logged since the resume."""
        self._earlier_metrics: dict[str, Any] = {}
        # Lightning's handler would leave the loop before the save, and runs a collective itself.
        loops.around("taking_signals", lambda register: None)
        loops.around("loading_callbacks", self._loading_callbacks)
        loops.around("fit", self._fit)
        loops.around("before_epoch", self._before_epoch)
        loops.around("opening_data", self._opening_data)
        loops.around("batch", self._batch)
        loops.around("logging", self._logging)
        loops.around("after_batch", self._after_batch)
        loops.around("after_epoch", self._after_epoch)

    def release(self) -> None:
        self._loops.release()

    def _loading_callbacks(self, load: Method, *arguments: Any, **options: Any) -> None:
        load(*arguments, **options)
        if self._callbacks(hooks.REBUILDERS):
            target = {"callbacks": hooks.describe_callbacks(self._trainer, only=hooks.REBUILDERS)}
            names = self._resume_options.keys() & {"step", "on_resize", "trust"}
            options = {name: self._resume_options[name] for name in names}
            self._run.resume(target, unexpected="ignore", **options)

    def _fit(self, fit: Method) -> None:
        self._is_active = any(each is self._callback for each in self._trainer.callbacks)
        if self._is_active:
            self._resume()
        if self._progress and self._loops.has_ended:
            # The last save came before `on_train_end`, which may put averaged weights in place.
            with self._loops.as_training():
                self._attributes.begin(self._trainer.callbacks, self._trainer.lightning_module)
                self._finish_resume(with_data=False)
        else:
            fit()
        self._run.wait()

    def _before_epoch(self, start: Method) -> None:
        self._attributes.begin(self._trainer.callbacks, self._trainer.lightning_module)
        if self._progress and not self._progress["in_epoch"]:
            self._finish_resume()
        averagers = self._callbacks(StochasticWeightAveraging)
        if self._is_active and any(self._trainer.current_epoch > one.swa_end for one in averagers):
            # This added epoch only gathers the batch norms' statistics, and cannot be taken up.
            self._save(in_epoch=False)
            self._is_active = False
        start()

    def _opening_data(self, start: Method, *arguments: Any) -> None:
        if not self._progress:
            self._position.open_epoch(partial(start, *arguments))
            return
        with self._loops.data_left_closed():
            start(*arguments)
        self._finish_resume()

    def _batch(self, train: Method, *arguments: Any) -> None:
        self._earlier_metrics = dict(self._loops.metrics)
        train(*arguments)

    def _logging(self, update: Method, key: str, *arguments: Any) -> None:
        if key in self._waiting_sums:
            self._loops.set_epoch_sum(key, self._waiting_sums.pop(key))
        update(key, *arguments)

    def _after_batch(self, validate: Method, *arguments: Any) -> None:
        validate(*arguments)
        if not self._is_active:
            return
        # A step is asked about once, so never inside a window of accumulation. With several
        # optimizers a batch takes several steps.
        steps = range(self._asked_step + 1, self._trainer.global_step + 1)
        self._asked_step = self._trainer.global_step
        self._is_due |= any(self._run.due(step) for step in steps)
        # After the last batch, the save waits for the hooks and schedulers of the epoch's end.
        if (
            steps
            and not self._loops.is_at_last_batch
            and (self._is_due or self._loops.is_epoch_ending)
        ):
            self._save(in_epoch=True)

    def _after_epoch(self, end: Method) -> None:
        if self._waiting_sums:
            warn(f"this epoch lacks {[*self._waiting_sums]}, logged before it resumed")
            self._waiting_sums = {}
        end()
        trainer = self._trainer
        if not self._is_active:
            return
        is_chosen = self._every_epochs and trainer.current_epoch % self._every_epochs == 0
        is_last = trainer.should_stop or trainer.current_epoch == trainer.max_epochs
        is_last = is_last or trainer.global_step >= trainer.max_steps >= 0
        if self._is_due or is_chosen or is_last:
            self._save(in_epoch=False)

    def _save(self, *, in_epoch: bool) -> None:
        step, self._is_due = self._trainer.global_step, False
        if step > self._saved_step:
            # A validation loss from an earlier step says nothing of these weights.
            metrics = {
                name: value
                for name, value in self._trainer.callback_metrics.items()
                if value is not self._earlier_metrics.get(name) and _is_number(value)
            }
            progress = self._describe_progress(in_epoch=in_epoch)
            position = self._position.describe(in_epoch=in_epoch)
            state = self._items(progress, position) | {
                "loaders": self._position.stateful_loaders(),
                HYPERPARAMETERS: self._hyperparameters,
            }
            self._run.save(step, state, metrics=metrics, omit=self._omit)
            self._saved_step = step
        if self._run.stop_requested():
            self._run.wait()
            raise SIGTERMException

    def _resume(self) -> None:
        def make_loaders(state: object, saved: object) -> object:
            if saved is None:
                return {}
            # The model has loaded, and the restore has yet to compare its plain attributes.
            if self._callbacks(BaseFinetuning):
                hooks.unfreeze_norms(self._trainer.lightning_module)
            return self._position.make_loaders(self._position_notes)

        target = self._items() | {"loaders": relume.Build(make_loaders), HYPERPARAMETERS: None}
        options = dict(self._resume_options)
        keep = options.pop("keep", [])
        keep = [keep] if isinstance(keep, str) else keep
        step, restored = self._run.resume(target, keep=[*keep, HYPERPARAMETERS], **options)
        self._state.update({name: restored[name] for name in self._state})
        self._saved_step, self._asked_step = step, self._trainer.global_step

    def _finish_resume(self, *, with_data: bool = True) -> None:
        progress, target = self._progress, self._items()
        self._loops.set_counters(progress["counters"])
        if with_data:
            self._position.go_on(self._position_notes)
        options = {name: value for name, value in self._resume_options.items() if name != "step"}
        if not hooks.has_start_hooks(self._trainer, in_epoch=progress["in_epoch"]):
            target = {name: target[name] for name in ("progress", "rng", *self._state)}
        with warnings.catch_warnings():
            # The first part has given these.
            warnings.simplefilter("ignore", relume.InexactWarning)
            restored = relume.restore(self._run.path(self._saved_step), target, **options)
        self._state.update({name: restored[name] for name in self._state})
        self._progress = {}
        if lost := self._attributes.lost(progress["attributes"]):
            warn(f"{lost}; return them from the callback's state_dict")

    def _items(self, progress: object = None, position: object = None) -> dict[str, Any]:
        trainer = self._trainer
        model, precision, data = (
            trainer.strategy.model,
            trainer.precision_plugin,
            trainer.datamodule,
        )
        # What decides how the loaders are made is restored with the model, and so before that.
        early = partial(hooks.describe_state, stage=Stage.MODEL)
        items = {
            "model": model,
            "optimizers": list(trainer.optimizers),
            "schedulers": self._schedulers(),
            "precision": hooks.describe_state(precision.state_dict, _if_any(precision)),
            "callbacks": hooks.describe_callbacks(trainer),
            "additions": hooks.describe_additions(trainer),
            "datamodule": early(data.state_dict if data else dict, _if_any(data)),
            "progress": early(lambda: progress, self._take_progress),
            "position": early(lambda: position, self._take_position),
            "rng": relume.RNG(),
        }
        if not trainer.lightning_module.automatic_optimization:
            items["gradients"] = Gradients(model)
        return items | self._state

    def _schedulers(self) -> list[Any]:
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        if self._callbacks(StochasticWeightAveraging):
            # That callback saves its own, and makes it again as an epoch starts.
            return [each for each in schedulers if not isinstance(each, SWALR)]
        return schedulers

    def _describe_progress(self, *, in_epoch: bool) -> dict[str, Any]:
        stoppers = self._callbacks(EarlyStopping)
        return {
            "in_epoch": in_epoch,
            "counters": self._loops.counters(),
            "metrics": dict(self._loops.metrics),
            "sums": self._loops.epoch_sums() | self._waiting_sums if in_epoch else {},
            "attributes": self._attributes.changed(),
            "stopped_early": any(map(has_stopped, stoppers)),
        }

    def _take_progress(self, progress: dict[str, Any]) -> None:
        self._progress, self._waiting_sums = progress, dict(progress["sums"])
        self._loops.set_counters(progress["counters"])
        self._loops.metrics.update(progress["metrics"])
        if progress["stopped_early"] and self._callbacks(EarlyStopping):
            self._trainer.should_stop = True

    def _take_position(self, notes: dict[str, Any]) -> None:
        self._position_notes = notes

    def _callbacks(self, kind: Any) -> list[Any]:
        return [callback for callback in self._trainer.callbacks if isinstance(callback, kind)]

    @cached_property
    def _hyperparameters(self) -> dict[str, Any]:
        return describe_hyperparameters(self._trainer.lightning_module)


def _if_any(owner: Any) -> Method:
    """Lightning gives no object an empty state."""
    return lambda state: owner.load_state_dict(state) if state and owner else None


def _is_number(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0

"""The callbacks that lead a job through the Trainer's loop, and decide when it saves and stops."""

from typing import Any

from transformers import TrainerCallback

from relume_integrations.transformers._job import Job


class Opening(TrainerCallback):  # type: ignore[misc]
    """The first of the callbacks, so it comes before the others have drawn anything."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._job.before_epoch_callbacks()


class Flow(TrainerCallback):  # type: ignore[misc]
    """The last of the callbacks, so it sees what the others have decided."""

    def __init__(self, job: Job, handler: Any) -> None:
        self._job, self._handler = job, handler
        self._is_save_put_off = False
        self._stops_within_epoch = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # The Trainer has put the callbacks whose state it restored at the end.
        self._handler.callbacks = sorted(self._handler.callbacks, key=lambda each: each is self)
        self._job.begin()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._job.after_epoch_callbacks()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        ends_epoch = float(state.epoch).is_integer()
        if self._job.stop_requested() and state.global_step < state.max_steps:
            self._job.is_preempted = control.should_save = control.should_training_stop = True
            self._stops_within_epoch = not ends_epoch
        # A resumed run starts with the next epoch, so the save must follow all that ends this one.
        if ends_epoch and control.should_save:
            self._is_save_put_off, control.should_save = True, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._stops_within_epoch or self._job.has_nothing_to_do:
            # An unbroken run ends no epoch here. An evaluation would move generators and plateaus.
            control.should_log = control.should_evaluate = control.should_save = False
            return
        self._job.end_epoch()
        if self._is_save_put_off:
            self._is_save_put_off, control.should_save = False, True

    def on_log(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # The summary comes before the Trainer's last pruning, and before `on_train_end`.
        if "train_runtime" in others["logs"]:
            self._job.end()

"""The public methods of `Trainer` that are extended."""

from collections.abc import Iterator
from typing import Any

from relume import UnsupportedError
from relume_integrations.transformers._flow import Flow, Opening
from relume_integrations.transformers._job import Job
from relume_integrations.transformers._private import Hooks


class Resumable(Hooks):
    """Runs each call of `train` as one `Job`."""

    _relume: Job | None = None

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_deepspeed_enabled:
            raise UnsupportedError(
                "a resumable Trainer cannot use DeepSpeed: its engine keeps the weights and the "
                "optimizer's state in flat partitions of its own, which relume cannot save; use "
                "FSDP, or the stock Trainer"
            )
        if trial is not None and self.hp_search_backend is not None:
            # A search names the folders of its trials, and its backend moves and resumes them.
            return super().train(resume_from_checkpoint, trial, *args, **kwargs)
        with Job(self) as job:
            source = job.choose(resume_from_checkpoint)
            self._relume = job
            handler = self.callback_handler
            opening, flow = Opening(job), Flow(job, handler)
            handler.callbacks = [opening, *handler.callbacks, flow]
            try:
                return super().train(source, trial, *args, **kwargs)
            finally:
                self.remove_callback(opening)
                self.remove_callback(flow)
                self._relume = None

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self._relume and self._relume.has_nothing_to_do:
            # The Trainer asks whether it has done enough only after a step.
            self.control.should_training_stop = True
            return [], None
        batches = self._relume.batches(epoch_iterator) if self._relume else epoch_iterator
        return super().get_batch_samples(batches, *args, **kwargs)

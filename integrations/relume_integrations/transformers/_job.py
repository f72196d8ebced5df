"""What one call of `Trainer.train` saves and restores."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from torch.nn.parallel import DistributedDataParallel

import relume
from relume_integrations._attributes import Attributes, Digests
from relume_integrations.transformers import _callbacks, _private, _stock
from relume_integrations.transformers._batches import Batches
from relume_integrations.transformers._output import Output, is_own
from relume_integrations.transformers._settings import write_settings
from relume_integrations.transformers._weights import WeightNames

_log = logging.getLogger("relume")


class Job:
    """Owns the output folder while the Trainer trains, and knows what is still to be restored."""

    def __init__(self, trainer: _private.Hooks) -> None:
        self._trainer, self._args = trainer, trainer.args
        self._output = Output(
            os.fspath(self._args.output_dir),
            timeout=self._args.ddp_timeout,
            # If only the best and the newest stay, they must not share a file, and so its damage.
            reuse=not (self._args.metric_for_best_model and self._args.save_total_limit in (1, 2)),
        )
        self._names, self._attributes = WeightNames(), Attributes(trainer)
        self._source: str | None = None
        self._saved_items: list[str] = []
        """Those of the checkpoint to resume from. A stock one has none."""
        self._saved_batches: dict[str, Any] | None = None
        self._saved_attributes: Digests | None = None
        self._has_loaded = self._has_generators = False
        self._saved_step: int | None = None
        self._hidden_best: str | None = None
        self._eval_on_start = self._args.eval_on_start
        self.is_saving = self.is_preempted = self.has_nothing_to_do = False

    def __enter__(self) -> Self:
        self._output.__enter__()
        return self

    def __exit__(self, kind: object, raised: BaseException | None, trace: object) -> None:
        self._args.eval_on_start = self._eval_on_start
        if self._hidden_best:
            self._trainer.state.best_model_checkpoint = self._hidden_best
        self._output.__exit__(kind, raised, trace)

    def choose(self, wanted: bool | str | os.PathLike[str] | None) -> str | None:
        """Give the folder that `resume_from_checkpoint` stands for."""
        self._source = self._output.choose(wanted)
        if self._source and is_own(self._source):
            with relume.open(self._source) as checkpoint:
                self._saved_items = list(checkpoint.record.tree)
                if _stock.TRAINER_STATE not in checkpoint.files:
                    raise relume.ContractError(
                        f"{self._source} has no {_stock.TRAINER_STATE}, so no Trainer saved it; "
                        "load its weights with relume.restore, and train without resuming"
                    )
                checkpoint.files[_stock.TRAINER_STATE]
            lacking = "" if "optimizer" in self._saved_items else "the optimizer's state"
        else:
            lacking = _stock.lacking(self._source, self._args.world_size) if self._source else ""
        if lacking:
            _warn(f"{self._source} lacks {lacking}, so the run does not go on exactly")
        return self._source

    @property
    def resumes_own(self) -> bool:
        return bool(self._saved_items)

    def load_model(self, folder: str) -> bool:
        if not is_own(folder):
            return self._load_converted(folder)
        # Otherwise the weights come with the optimizer, once the model is wrapped and placed.
        if folder != self._source or _private.acts_after_loading_model(self._trainer):
            self._restore(folder, {"model": self._model})
        return True

    def load_training(self) -> bool:
        if self._source and self.resumes_own:
            state = self._training_state() | dict.fromkeys(["batches", "batching", "attributes"])
            restored = self._restore(self._source, self._saved_of(state))
            self._saved_attributes = restored.get("attributes")
            if (saved := restored.get("batching", self._batching)) == self._batching:
                self._saved_batches = restored.get("batches")
            else:
                _warn(
                    f"{self._source} was saved with {saved}, and this run has {self._batching}, "
                    "so it will train on other batches"
                )
            self._has_loaded, self._has_generators = True, False
        return self.resumes_own

    def load_generators(self) -> bool:
        if self._source and "rng" in self._saved_items and not self._has_generators:
            self._restore(self._source, {"rng": relume.RNG()})
        self._has_generators = True
        return self.resumes_own

    def load_best_model(self) -> bool:
        if self.is_preempted:
            return True
        self._output.wait()
        best = self._trainer.state.best_model_checkpoint
        if not is_own(best):
            return self._load_converted(best)
        self._restore(best, {"model": self._model})
        return True

    def begin(self) -> None:
        # A subclass may have replaced the hook, and never called ours.
        if not self._has_loaded:
            self.load_training()
        self._attributes.begin(self._callbacks, self._trainer.model)
        state = self._trainer.state
        self._output.begin(state.global_step, self._source)
        if self._source:
            has_ended = any(map(_callbacks.has_stopped_early, self._callbacks))
            self.has_nothing_to_do = has_ended or state.global_step >= state.max_steps
            self._warn_of_callbacks()
            # An unbroken run does not evaluate here, and early stopping would count it.
            self._args.eval_on_start = False
        saved = None if self.has_nothing_to_do else self._saved_batches
        self._batches = Batches(self._trainer, saved)

    def before_epoch_callbacks(self) -> None:
        self._args.eval_on_start = self._eval_on_start
        if self._is_resuming:
            self._batches.prepare_loaders()
            # The Trainer would do so only after the callbacks, which may draw.
            if not self._batches.is_within_epoch:
                self.load_generators()
        self._batches.before_epoch_callbacks()
        if not self._batches.is_within_epoch:
            self._warn_of_attributes()

    def after_epoch_callbacks(self) -> None:
        self._batches.after_epoch_callbacks()
        is_repeated = self._is_resuming or (self.resumes_own and self.has_nothing_to_do)
        if self._source and is_repeated and any(map(_callbacks.acts_on_epoch, self._callbacks)):
            # The saved run had these callbacks behind it, so what they change is changed already.
            self._restore(self._source, self._saved_of(self._training_state()))

    def end_epoch(self) -> None:
        self._batches.end_epoch()

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Give what to take batches from, in place of the Trainer's iterator over an epoch."""
        will_replay = self._batches.will_replay
        batches = self._batches.instead_of(iterator)
        if will_replay:
            self.load_generators()
        self._warn_of_attributes()
        return batches

    def stop_requested(self) -> bool:
        return self._output.run.stop_requested()

    def write_settings(self, folder: str) -> None:
        if self._trainer.is_world_process_zero():
            write_settings(self._trainer, self._bare_model, folder)

    def save(self) -> None:
        trainer, output = self._trainer, self._output
        step = trainer.state.global_step
        output.prepare()
        self._update_trainer_state()
        files = self._files()
        weights = self._names.of(self._model, self._bare_model, apart_from=files)
        state = {"model": self._model}
        if not self._args.save_only_model:
            state |= self._training_state() | {"rng": relume.RNG()}
            state |= {"batches": self._batches.state(), "batching": self._batching}
            state |= {"attributes": self._attributes.changed()}
        output.run.save(
            step,
            state | weights.copies,
            metrics=self._metrics(),
            metadata=weights.metadata,
            files=files,
            omit=weights.omit,
            overwrite=step == self._saved_step,
        )
        self._saved_step = step
        output.rotate_later(self._args.save_total_limit, trainer.state.best_model_checkpoint)
        if self._is_folder_expected():
            output.wait()
        if self._args.push_to_hub:
            _private.push_to_hub(trainer, output.path(step))

    def end(self) -> None:
        state = self._trainer.state
        # With `save_strategy="best"`, an evaluation overrules the request to save.
        if self.is_preempted and self._saved_step != state.global_step:
            self.save()
        self._output.wait()
        if self.is_preempted:
            _log.warning("training stops on a signal, and step %d is saved", state.global_step)
            # With a limit of 1, the Trainer would now delete every checkpoint but the best.
            self._hidden_best, state.best_model_checkpoint = state.best_model_checkpoint, None

    @property
    def _is_resuming(self) -> bool:
        """The generators are the last thing to be restored."""
        return self.resumes_own and not self._has_generators

    @property
    def _callbacks(self) -> list[Any]:
        return list(self._trainer.callback_handler.callbacks)

    @property
    def _model(self) -> Any:
        """Under DDP's wrapper the weights are known to be replicas, and need no comparing."""
        wrapped = self._trainer.model_wrapped
        return wrapped if isinstance(wrapped, DistributedDataParallel) else self._trainer.model

    @property
    def _bare_model(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    @property
    def _batching(self) -> dict[str, int]:
        return {
            "ranks": self._args.world_size,
            "batch size": self._args.train_batch_size,
            "accumulation": self._args.gradient_accumulation_steps,
            "seed": self._args.seed if self._args.data_seed is None else self._args.data_seed,
        }

    def _training_state(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            "model": self._model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        return {item: value for item, value in state.items() if value is not None}

    def _saved_of(self, state: dict[str, Any]) -> dict[str, Any]:
        return {item: value for item, value in state.items() if item in self._saved_items}

    def _warn_of_callbacks(self) -> None:
        if self._args.restore_callback_states_from_checkpoint:
            return
        saved = self._trainer.state.stateful_callbacks
        if names := _callbacks.differing_from(saved, self._callbacks):
            _warn(
                f"{self._source} holds a state of {', '.join(names)} that is not restored; set "
                "restore_callback_states_from_checkpoint=True"
            )

    def _warn_of_attributes(self) -> None:
        """Call this when the callbacks are where the saved run was. Only the first call counts."""
        saved, self._saved_attributes = self._saved_attributes, None
        if saved and (lost := self._attributes.lost(saved)):
            _warn(
                f"{lost}; make the callback an ExportableState, and set "
                "restore_callback_states_from_checkpoint=True"
            )

    def _restore(self, folder: str, target: dict[str, Any]) -> Any:
        # Callbacks may freeze layers as they go. The optimizer still has to fit, name by name.
        timeout = self._args.ddp_timeout
        return relume.restore(
            folder, target, check_trainable=False, on_resize="keep", timeout=timeout
        )

    def _load_converted(self, folder: str) -> bool:
        return not self._trainer.is_fsdp_enabled and _stock.load_converted(self._bare_model, folder)

    def _update_trainer_state(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        trainer.store_flos()
        best = state.best_global_step
        if best and (best == state.global_step or best in self._output.run.steps()):
            state.best_model_checkpoint = self._output.path(best)
        state.stateful_callbacks |= _callbacks.states_of([*self._callbacks, trainer.control])

    def _files(self) -> dict[str, bytes]:
        """Give all that the Trainer and its subclasses write, apart from what is in the state."""
        with tempfile.TemporaryDirectory(prefix="relume-") as scratch:
            self.is_saving = True
            try:
                _private.run_savers(self._trainer, scratch)
            finally:
                self.is_saving = False
            if self._trainer.is_world_process_zero():
                self._trainer.state.save_to_json(os.path.join(scratch, _stock.TRAINER_STATE))
            files = [path for path in sorted(Path(scratch).rglob("*")) if path.is_file()]
            return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}

    def _metrics(self) -> dict[str, float]:
        state, metric = self._trainer.state, self._args.metric_for_best_model
        names = {"loss", "eval_loss", f"eval_{(metric or 'loss').removeprefix('eval_')}"}
        logs = [log for log in state.log_history if log.get("step") == state.global_step]
        return {name: log[name] for log in logs for name in sorted(names) if name in log}

    def _is_folder_expected(self) -> bool:
        """Say whether something is about to look for the checkpoint, so that it has to be there."""
        trainer = self._trainer
        return (
            trainer.control.should_training_stop
            or self._args.push_to_hub
            or _private.acts_after_saving(trainer)
            or any(map(_callbacks.acts_on_save, self._callbacks))
        )


def _warn(text: str) -> None:
    warnings.warn(text, relume.InexactWarning, stacklevel=2)

"""The Trainer's arguments, callbacks and subclasses keep their meaning."""

import inspect
import json
import os
import shutil
import threading
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

import relume
from relume_integrations.transformers import _private, resumable
from torch_support import bits
from trainer_support import (
    At,
    Crash,
    checkpoints_in,
    crash_at,
    gpt2,
    lora,
    make_trainer,
    outcome,
    signal_at,
    train,
)

BEST = {
    "eval_strategy": "steps",
    "eval_steps": 3,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
}


class Scored(Trainer):
    """Its best step is the sixth."""

    def evaluate(self, *parts, **options):
        metrics = {"eval_score": -abs(self.state.global_step - 6)}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics


class Listing(TrainerCallback):
    """Notes the folders at each save, and adds a file to the new one."""

    def __init__(self):
        self.seen = []

    def on_save(self, args, state, control, **others):
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        assert json.loads((folder / "trainer_state.json").read_text())["log_history"]
        (folder / "note.txt").write_text("mine")
        self.seen.append(checkpoints_in(args.output_dir))


@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 2, "save_steps": 0.25},
        {"save_strategy": "epoch"},
        BEST | {"save_total_limit": 1},
        BEST | {"save_total_limit": 2, "model": lora},
        BEST | {"save_strategy": "best", "save_only_model": True},
    ],
    ids=["limit", "epochs", "best of one", "best adapter of two", "only the best"],
)
def test_the_same_folders_are_kept_and_the_same_model_is_left(tmp_path, options):
    results = []
    for name, kind in {"stock": Scored, "ours": resumable(Scored)}.items():
        trainer = train(tmp_path / name, kind, callbacks=[listing := Listing()], **options)
        best = os.path.basename(trainer.state.best_model_checkpoint or "")
        results.append((listing.seen, checkpoints_in(tmp_path / name), best, bits(trainer.model)))
    assert results[0] == results[1]


def test_the_limit_and_the_best_model_span_a_take_over(tmp_path):
    stock = train(tmp_path / "stock", Scored, save_total_limit=2, **BEST)
    with pytest.raises(Crash):
        train(tmp_path / "run", Scored, callbacks=[crash_at(7)], save_total_limit=2, **BEST)
    ours = train(tmp_path / "run", resumable(Scored), resume=True, save_total_limit=2, **BEST)
    assert checkpoints_in(tmp_path / "run") == [6, 12]
    assert bits(ours.model) == bits(stock.model)


@pytest.mark.parametrize(("limit", "is_reused"), [(1, False), (2, False), (3, True)])
def test_the_best_and_the_newest_share_no_file_if_no_other_is_kept(tmp_path, limit, is_reused):
    def frozen():
        model = gpt2()
        model.transformer.h.requires_grad_(False)
        model.register_buffer("table", torch.arange(2.0**19))
        return model

    options = BEST | {"save_total_limit": limit, "model": frozen, "eval_steps": 2, "save_steps": 2}
    train(tmp_path, resumable(Scored), callbacks=[signal_at(10)], **options)
    best, newest = (
        {file.stat().st_ino for file in (tmp_path / f"checkpoint-{step}").iterdir()}
        for step in (6, 10)
    )
    assert bool(best & newest) == is_reused


@pytest.mark.parametrize("strategy", ["steps", "best"])
def test_a_signal_leaves_its_step_although_another_is_the_best(tmp_path, strategy):
    options = BEST | {"save_total_limit": 1, "save_strategy": strategy}
    stock = train(tmp_path / "stock", Scored, **options)
    stopped = train(tmp_path / "run", resumable(Scored), callbacks=[signal_at(9)], **options)
    assert checkpoints_in(tmp_path / "run") == [6, 9]
    assert stopped.state.best_model_checkpoint.endswith("checkpoint-6")
    resumed = train(tmp_path / "run", resumable(Scored), resume=True, **options)
    assert outcome(resumed) == outcome(stock)


def test_a_callbacks_state_comes_back_and_an_early_stop_stays(tmp_path):
    options = BEST | {"max_steps": 30, "restore_callback_states_from_checkpoint": True}
    kind = resumable(Scored)
    train(tmp_path, kind, callbacks=[EarlyStoppingCallback(2), signal_at(10)], **options)
    resumed = train(tmp_path, kind, resume=True, callbacks=[EarlyStoppingCallback(2)], **options)
    assert resumed.state.global_step == 12
    again = train(tmp_path, kind, resume=True, callbacks=[EarlyStoppingCallback(2)], **options)
    assert outcome(again) == outcome(resumed)
    with pytest.warns(relume.InexactWarning, match="EarlyStoppingCallback.*restore_callback"):
        train(tmp_path, kind, resume=True, callbacks=[EarlyStoppingCallback(2)], **BEST)


class Shrinking(TrainerCallback):
    def __init__(self):
        self.rate = 1.0

    def on_step_end(self, args, state, control, model, **others):
        self.rate *= 0.99
        self.model = model
        model.lm_head.weight.data.mul_(self.rate)


class SavedShrinking(Shrinking, ExportableState):
    def state(self):
        return {"args": {}, "attributes": {"rate": self.rate}}


@pytest.mark.parametrize("step", [2, 5], ids=["in an epoch", "between epochs"])
def test_a_callbacks_plain_state_is_named_until_it_is_exported(tmp_path, step):
    def resumed(kind):
        options = {"restore_callback_states_from_checkpoint": True, "disable_tqdm": False}
        options |= {"folder": tmp_path / kind.__name__, "max_steps": 6, "save_strategy": "no"}
        train(callbacks=[kind(), signal_at(step)], **options)
        return outcome(train(resume=True, callbacks=[kind()], **options))

    with pytest.warns(relume.InexactWarning, match=r"\['Shrinking.rate'\].*ExportableState"):
        resumed(Shrinking)
    stock = train(tmp_path, Trainer, callbacks=[Shrinking()], max_steps=6, save_strategy="no")
    with warnings.catch_warnings(action="error", category=relume.InexactWarning):
        assert resumed(SavedShrinking) == outcome(stock)


def test_training_goes_on_while_a_step_is_written(tmp_path, monkeypatch):
    has_trained_on, sync, waits = threading.Event(), os.fsync, []

    def held_sync(descriptor):
        waits.append(has_trained_on.wait(60))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", held_sync)
    train(tmp_path / "run", callbacks=[At(5, has_trained_on.set)], max_steps=6)
    assert waits and all(waits)
    at_three = train(tmp_path / "stopped", callbacks=[signal_at(3)], max_steps=6)
    saved = relume.restore(tmp_path / "run" / "checkpoint-3", {"model": gpt2()})
    assert bits(saved["model"]) == bits(at_three.model)


def test_a_failed_save_ends_the_training_and_prunes_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    train(tmp_path, callbacks=[signal_at(3)])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        train(tmp_path, resume=True, save_total_limit=1)
    assert relume.Run(tmp_path).steps() == [3]


def test_what_a_subclass_saves_and_loads_is_part_of_the_checkpoint(tmp_path):
    class Counting(Trainer):
        count = None

        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            Path(output_dir, "count.txt").write_text(str(self.state.global_step))

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.count = checkpoint and Path(checkpoint, "count.txt").read_text()

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            shutil.copytree(
                tmp_path / f"run/checkpoint-{self.state.global_step}", tmp_path / "copy"
            )

    train(tmp_path / "run", resumable(Counting), max_steps=4, save_steps=2**10)
    assert relume.open(tmp_path / "copy").files["count.txt"] == b"4"
    assert train(tmp_path / "run", resumable(Counting), resume=True, max_steps=4).count == "4"


def test_save_model_writes_an_ordinary_folder_even_during_training(tmp_path):
    trainer = make_trainer(tmp_path / "run", max_steps=4)
    trainer.add_callback(At(4, lambda: trainer.save_model(tmp_path / "final")))
    trainer.train()
    assert relume.open(tmp_path / "final").format == "safetensors"


def test_deepspeed_is_refused_before_the_first_step(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(relume.UnsupportedError, match=r"DeepSpeed.*partitions.*use FSDP"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_only_a_trainer_class_is_taken(tmp_path):
    kind = resumable(Scored)
    assert issubclass(kind, Scored) and kind.__name__ == "Scored" and resumable(kind) is kind
    with pytest.raises(TypeError, match="takes the class"):
        resumable(make_trainer(tmp_path))


@pytest.mark.parametrize("name", _private.HOOKS)
def test_each_private_hook_is_still_called_and_its_loss_is_named(monkeypatch, name):
    assert f"self.{name}(" in inspect.getsource(inspect.getmodule(Trainer))
    monkeypatch.delattr(Trainer, name)
    with pytest.raises(relume.UnsupportedError, match=f"{transformers.__version__}.*{name}"):
        resumable(Trainer)


def test_the_private_attributes_of_models_are_still_there():
    assert _private.tied_on_loading(gpt2(), ["lm_head.weight", "other"]) == {"lm_head.weight"}
    assert gpt2()._auto_class is None

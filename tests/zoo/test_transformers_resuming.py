"""A resumable Trainer that is interrupted ends as the stock Trainer's unbroken run does."""

import random
import re
import shutil

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback

import relume
from relume_integrations.transformers import resumable
from torch_support import bits
from trainer_support import (
    Crash,
    checkpoints_in,
    crash_at,
    examples,
    gpt2,
    lora,
    outcome,
    signal_at,
    tokenizer,
    train,
)

pytestmark = [
    pytest.mark.filterwarnings("error::relume.InexactWarning"),
    pytest.mark.usefixtures("without_waiting_for_the_disk"),
]


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and another order in each pass."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(examples(), 20))


class OwnLoader(Trainer):
    """Unlike Accelerate's, its loader draws as soon as a pass is opened."""

    def get_train_dataloader(self):
        data, collate = self.train_dataset, self.data_collator
        return torch.utils.data.DataLoader(data, 4, True, num_workers=1, collate_fn=collate)


class Shrinking(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **others):
        model.lm_head.weight.data.mul_(1 - torch.rand(()) / 10)


def masking(**options):
    return transformers.DataCollatorForLanguageModeling(tokenizer(), **options)


def noising():
    noise = random.Random(0)
    return lambda rows: transformers.default_data_collator(noise.sample(rows, 3))


MASKING = {"collator": masking}
PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
BY_LENGTH = (
    {"group_by_length": True}
    if transformers.__version__.startswith("4.")
    else {"train_sampling_strategy": "group_by_length"}
)
PLATEAU = {
    "eval_strategy": "epoch",
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
    "metric_for_best_model": "loss",
}
CASES = {
    "full": {},
    "lora": {"model": lora},
    "accumulation": {"gradient_accumulation_steps": 2},
    "evaluation and a plateau at each epoch": PLATEAU,
    "a collator that masks": MASKING,
    "masking with accumulation": MASKING | {"gradient_accumulation_steps": 2},
    "masking in a worker": MASKING | {"dataloader_num_workers": 1},
    "a generator in a closure": {"collator": noising},
    "evaluation at the start": {"eval_on_start": True},
    "a collator with a seed": {"collator": lambda: masking(seed=3)},
    "a sampler on the global generator": BY_LENGTH,
    "persistent workers": PERSISTENT | BY_LENGTH | {"eval_strategy": "steps", "eval_steps": 3},
    "a subclass's loader": {"kind": OwnLoader},
    "a callback that begins each epoch": {"callbacks": [Shrinking()]},
    "a stream of several passes": MASKING | {"data": Stream, "eval_strategy": "epoch"},
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, outcome(train(folder, Trainer))


def crashed(folder, step, *parts, **options):
    with pytest.raises(Crash):
        train(folder, *parts, callbacks=[crash_at(step)], **options)


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_a_run_that_is_stopped_again_and_again_ends_with_the_same_bits(tmp_path, options):
    stock = train(tmp_path / "stock", **{"kind": Trainer} | options, save_strategy="no")
    ours = options | {"kind": resumable(options.get("kind", Trainer)), "save_strategy": "no"}
    for step in (1, 4, 5, 8):
        callbacks = [*options.get("callbacks", ()), signal_at(step)]
        stopped = train(tmp_path / "run", resume=True, **ours | {"callbacks": callbacks})
        assert stopped.state.global_step == checkpoints_in(tmp_path / "run")[-1] == step
    resumed = train(tmp_path / "run", resume=True, **ours)
    assert outcome(resumed) == outcome(stock)

    def losses(trainer):
        return [(log.get("loss"), log.get("eval_loss")) for log in trainer.state.log_history]

    assert losses(resumed) == losses(stock)


def test_a_save_at_the_last_step_of_an_epoch_follows_its_evaluation(tmp_path):
    stock = train(tmp_path / "stock", Trainer, save_strategy="no", **PLATEAU)
    crashed(tmp_path / "run", 7, save_steps=5, **PLATEAU)
    assert outcome(train(tmp_path / "run", resume=True, save_steps=5, **PLATEAU)) == outcome(stock)


def test_a_stream_goes_on_from_the_end_of_a_pass(tmp_path):
    options = PLATEAU | {"data": Stream, "save_strategy": "epoch"}
    stock = train(tmp_path / "stock", Trainer, **options)
    crashed(tmp_path / "run", 7, **options)
    assert outcome(train(tmp_path / "run", resume=True, **options)) == outcome(stock)


class ShortFirstEpoch(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_epoch_stop = state.global_step == 2


INEXACT = {
    "seed what splits": ({}, {"data": lambda: examples()[::-1]}),
    "cut no epoch short": ({"callbacks": [ShortFirstEpoch()]}, {}),
    "persistent workers": (PERSISTENT | MASKING, PERSISTENT | MASKING),
    "'batch size': 2.*other batches": ({}, {"per_device_train_batch_size": 2}),
    "'seed': 1.*other batches": ({}, {"data_seed": 1}),
}


@pytest.mark.parametrize("warning", INEXACT)
def test_a_resume_on_other_batches_goes_on_with_a_warning(tmp_path, warning):
    before, after = INEXACT[warning]
    train(tmp_path, max_steps=6, save_steps=6, **before)
    with pytest.warns(relume.InexactWarning) as caught:
        assert train(tmp_path, resume=True, max_steps=7, **after).state.global_step == 7
    assert any(re.search(warning, str(each.message)) for each in caught)


def test_a_finished_run_trains_no_further_unless_it_is_extended(tmp_path, unbroken):
    train(tmp_path)
    assert outcome(train(tmp_path, resume=True)) == unbroken[1]
    assert train(tmp_path, resume=True, max_steps=14).state.global_step == 14


def test_a_damaged_step_is_passed_over_and_replaced(tmp_path, unbroken):
    crashed(tmp_path, 7)
    cut(next((tmp_path / "checkpoint-6").glob("*.safetensors")))
    with pytest.warns(UserWarning, match="skips the damaged step 6"):
        assert outcome(train(tmp_path, resume=True)) == unbroken[1]
    relume.open(tmp_path / "checkpoint-6").verify()
    assert relume.Run(tmp_path).steps() == [3, 6, 9, 12]


@pytest.mark.parametrize("kind", [(), (Trainer,)], ids=["own", "stock"])
def test_a_folder_with_only_damaged_steps_is_not_taken_for_empty(tmp_path, kind):
    crashed(tmp_path, 4, *kind)
    cut(next((tmp_path / "checkpoint-3").glob("*.safetensors")))
    with pytest.warns(UserWarning), pytest.raises(relume.CorruptError, match="no checkpoint in"):
        train(tmp_path, resume=True)
    assert checkpoints_in(tmp_path) == [3]


def only_config(folder):
    for file in folder.iterdir():
        if file.name != "config.json":
            file.unlink()


TEARS = {
    "whole": lambda folder: None,
    "no state": lambda folder: (folder / "trainer_state.json").unlink(),
    "half a state": lambda folder: cut(folder / "trainer_state.json"),
    "half an optimizer": lambda folder: cut(folder / "optimizer.pt"),
    "no optimizer": lambda folder: (folder / "optimizer.pt").unlink(),
    "half the weights": lambda folder: cut(folder / "model.safetensors"),
    "only a config": only_config,
}


@pytest.mark.filterwarnings("ignore:resume skips", "ignore:.*moves to")
@pytest.mark.parametrize("tear", TEARS.values(), ids=TEARS)
def test_the_stock_trainers_folders_are_taken_over(tmp_path, unbroken, tear):
    for name in ("checkpoint-3", "checkpoint-6"):
        shutil.copytree(unbroken[0] / name, tmp_path / name)
    tear(tmp_path / "checkpoint-6")
    crashed(tmp_path, 10, resume=True)
    assert outcome(train(tmp_path, resume=True)) == unbroken[1]
    assert relume.Run(tmp_path).steps() == [3, 6, 9, 12]
    assert (tmp_path / "checkpoint-3" / "optimizer.pt").exists()


def test_a_stock_first_save_that_was_killed_leaves_a_fresh_start(tmp_path, unbroken):
    shutil.copytree(unbroken[0] / "checkpoint-3", tmp_path / "checkpoint-3")
    (tmp_path / "checkpoint-3" / "trainer_state.json").unlink()
    assert outcome(train(tmp_path, resume=True)) == unbroken[1]
    assert (tmp_path / "old-checkpoint-3.aside-1" / "optimizer.pt").exists()


def test_a_named_checkpoint_is_resumed_and_the_later_ones_give_way(tmp_path, unbroken):
    train(tmp_path)
    crashed(tmp_path, 5, resume=tmp_path / "checkpoint-3")
    assert relume.Run(tmp_path).steps() == [3, 6, 9, 12]
    crashed(tmp_path, 7, resume=str(tmp_path / "checkpoint-3"))
    assert relume.Run(tmp_path).steps() == [3, 6]
    elsewhere = train(tmp_path / "other", resume=str(tmp_path / "checkpoint-6"))
    assert outcome(elsewhere) == unbroken[1]
    with pytest.raises(relume.NotFoundError, match="name one of its checkpoints"):
        train(tmp_path / "other", resume=tmp_path)


@pytest.mark.filterwarnings("ignore:.*moves to")
@pytest.mark.parametrize("kind", [(), (Trainer,)], ids=["own", "stock"])
def test_a_fresh_start_is_not_mixed_with_the_run_before_it(tmp_path, unbroken, kind):
    train(tmp_path, *kind, model=lambda: gpt2(seed=1))
    crashed(tmp_path, 4)
    assert outcome(train(tmp_path, resume=True)) == unbroken[1]


def test_an_adapter_refuses_another_base(tmp_path):
    crashed(tmp_path, 4, model=lora)
    with pytest.raises(relume.ContractError, match="omitted"):
        train(tmp_path, resume=True, model=lambda: lora(gpt2(seed=1)))


def test_a_checkpoint_with_only_the_model_resumes_with_a_warning(tmp_path):
    saved = train(tmp_path, save_only_model=True, max_steps=3)
    assert list(relume.load(tmp_path)) == ["model"]
    with pytest.warns(relume.InexactWarning, match="lacks the optimizer"):
        resumed = train(tmp_path, resume=True, max_steps=3)
    assert bits(resumed.model) == bits(saved.model)

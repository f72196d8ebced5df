"""Lightning's `RunCallback`, against the stock trainer's unbroken run."""

import io
import pickle
import random
import time
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
    Timer,
    TQDMProgressBar,
)
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, IterableDataset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

import relume
from lightning_support import DATA, Count, Model, crashed_at, fit, preempt, quiet_trainer, shuffled
from relume_integrations.lightning import RelumeCheckpointIO, RunCallback, load_module
from torch_support import bits

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:::lightning",
        "ignore:'set_vital' is deprecated",
        "ignore:.*fork",
        "error::relume.InexactWarning",
    ),
    pytest.mark.usefixtures("without_waiting_for_the_disk"),
]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index] + torch.rand(4)


class Jittered(Noisy):
    def __init__(self):
        self.jitter = random.Random(0)

    def __getitem__(self, index):
        return DATA[index] + self.jitter.random()


class Normed(Model):
    def __init__(self):
        super().__init__()
        self.net.insert(1, torch.nn.BatchNorm1d(6))

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.05)


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[:2], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[:2], optimizer)


class Reloading(Model):
    def train_dataloader(self):
        return DataLoader(DATA + torch.rand(()) + self.trainer.current_epoch, 2, shuffle=True)


class Manual(Model):
    """Steps one optimizer after each batch, and the other after every third."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers()[: 2 if index % 3 == 2 else 1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[layer].parameters()) for layer in (0, 2)]


CASES = {
    "shuffled": {},
    "own generator": {
        "data": lambda: shuffled(generator=torch.Generator().manual_seed(torch.initial_seed()))
    },
    "stateful": {"data": lambda: StatefulDataLoader(DATA, 2, shuffle=True)},
    "stream": {"data": lambda: DataLoader(Stream(), 2)},
    "stateful stream": {"data": lambda: StatefulDataLoader(Stream(), 2)},
    "workers that augment": {"data": lambda: DataLoader(Noisy(), 2, True, num_workers=1)},
    "persistent workers": {"data": partial(shuffled, num_workers=1, persistent_workers=True)},
    "two loaders": {"data": lambda: [shuffled(), DataLoader(DATA[:4], 2, shuffle=True)]},
    "reloaded": {"model": Reloading, "data": lambda: None, "reload_dataloaders_every_n_epochs": 2},
    "accumulation": {"accumulate_grad_batches": 2, "val_check_interval": 3, "max_steps": 8},
    "manual": {"model": Manual},
    "a dataset's generator": {"data": lambda: DataLoader(Jittered(), 2, shuffle=True)},
    "averaged": {"more": lambda: [EMAWeightAveraging(decay=0.5)]},
}


@pytest.mark.parametrize("name", CASES)
def test_crashes_in_mid_epoch_and_between_epochs(path, name):
    batches, end = crashed_at(path, [2, 5, 8, 9], **CASES[name])
    unbroken = fit(None, **CASES[name])
    assert end == unbroken[1]
    assert batches == unbroken[0] - 9


@pytest.mark.parametrize(("at", "step"), [(2, 2), (4, 3)])
def test_preemption_saves_after_the_window_and_ends_the_program(path, at, step):
    with relume.Run(path) as run, pytest.raises(SIGTERMException):
        fit(run, at=at, action=preempt, accumulate_grad_batches=2, ours={"every_epochs": None})
    assert run.steps() == [step]
    end = crashed_at(path, [], every=None, accumulate_grad_batches=2)[1]
    assert end == fit(None, accumulate_grad_batches=2)[1]


LIGHTNINGS_OWN = {
    "thawing": Thawing,
    "stochastic averaging": lambda: StochasticWeightAveraging(0.01, 2),
    "growing windows": lambda: GradientAccumulationScheduler({1: 2}),
}


@pytest.mark.parametrize("callback", LIGHTNINGS_OWN.values(), ids=LIGHTNINGS_OWN)
def test_callbacks_that_change_the_optimizer(path, callback):
    def weights_and_slots(result):
        module, optimizers, *_ = result[1][1]
        return module, optimizers[1][0]["state"]

    options = {"model": Normed, "more": lambda: [callback()]}
    unbroken = weights_and_slots(fit(None, **options))
    assert weights_and_slots(crashed_at(path, [2, 7, 10, 13], **options)) == unbroken
    assert weights_and_slots(crashed_at(path, [], **options)) == unbroken


INEXACT = {
    "seed the split": lambda: DataLoader(random_split(DATA.repeat(2, 1), [10, 10])[0], 2),
    "persistent_workers off": lambda: DataLoader(
        Noisy(), 2, num_workers=1, persistent_workers=True
    ),
    "does not come back": lambda: StatefulDataLoader(Noisy(), 2, num_workers=1),
}


@pytest.mark.parametrize("advice", INEXACT)
def test_a_resume_on_other_batches_is_warned_of(path, advice):
    with pytest.warns(relume.InexactWarning, match=advice):
        crashed_at(path, [7], every=7, max_epochs=2, data=INEXACT[advice])


class Shrinking(lightning.Callback):
    """Only `rate` and `mean` are state."""

    rate = 1.0

    def on_train_start(self, trainer, module):
        self.mean, self.setting = torch.zeros(()), object()

    def on_train_batch_end(self, trainer, module, *others):
        self.rate *= 0.99
        self.mean += module.net[2].bias.detach().sum()
        module.net[0].weight.data.mul_(self.rate).sub_(self.mean / 100)
        self.module, self.last_time = module, time.time()


class SavedShrinking(Shrinking):
    def on_train_start(self, trainer, module):
        self.mean = getattr(self, "mean", torch.zeros(()))

    def state_dict(self):
        return {"rate": self.rate, "mean": self.mean}

    def load_state_dict(self, state):
        vars(self).update(state)


class Bar(TQDMProgressBar):
    def init_train_tqdm(self):
        return Tqdm(file=io.StringIO())


@pytest.mark.parametrize("at", [3, 5])
def test_a_callbacks_plain_state_is_named_until_it_has_a_state_dict(path, at):
    def stock():
        keeper = ModelCheckpoint(path / "own", monitor="val_loss")
        return [Bar(), Timer(), EarlyStopping("val_loss", patience=9), keeper]

    options = {"max_epochs": 2, "enable_progress_bar": True, "enable_checkpointing": True}
    lost = r"\['Shrinking.mean', 'Shrinking.rate'\] changed.*state_dict"
    with pytest.warns(relume.InexactWarning, match=lost):
        crashed_at(path / "lost", [at], more=lambda: [Shrinking()], max_epochs=2)
    end = crashed_at(path / "saved", [at], more=lambda: [SavedShrinking(), *stock()], **options)[1]
    assert end == fit(None, more=lambda: [Shrinking()], max_epochs=2)[1]


def test_steps_and_their_metrics(path):
    with relume.Run(path, every=4) as run:
        fit(run, ours={"every_epochs": 2})
    logged = {step.step: "val_loss" in step.metrics for step in run.history()}
    assert logged == {4: False, 8: False, 10: True, 12: False, 15: True}


@pytest.mark.parametrize(
    "options",
    [CASES["averaged"], {"max_steps": 10}, {"more": lambda: [EarlyStopping("val_loss", 9.0, 1)]}],
)
def test_a_fit_that_has_ended_stays_ended(path, options):
    first = crashed_at(path, [], every=None, **options)
    assert crashed_at(path, [], **options) == (0, first[1])


def test_more_steps_go_on_inside_the_epoch(path):
    crashed_at(path, [], every=None, max_steps=7)
    assert crashed_at(path, []) == (8, fit(None)[1])


def test_other_data_is_refused_in_mid_epoch_and_taken_after_a_rewind(path):
    with relume.Run(path) as run:
        fit(run, max_steps=7, ours={"state": {"note": 1}})
        larger, state = partial(DataLoader, DATA, 5), {"note": 0}
        with pytest.raises(relume.ContractError, match="rewind to the end of an epoch"):
            fit(run, data=larger, ours={"state": state})
        run.rewind(5)
        assert (fit(run, data=larger, ours={"state": state})[0], state) == (4, {"note": 1})


def test_data_that_cannot_be_replayed_is_warned_of(path):
    with pytest.warns(relume.InexactWarning, match="is an iterator"):
        crashed_at(path, [], data=lambda: iter(DATA.split(2)), max_epochs=1)


def test_a_job_moves_over_from_a_ckpt_file(path, tmp_path):
    (first := quiet_trainer(max_epochs=1)).fit(Model(), shuffled())
    first.save_checkpoint(old := tmp_path / "old.ckpt")
    for epochs in (2, 3):
        with relume.Run(path) as run:
            count = Count()
            trainer = quiet_trainer(max_epochs=epochs, callbacks=[RunCallback(run), count])
            trainer.fit(Model(), shuffled(), ckpt_path=old)
        assert count.batches == 5
    assert run.steps() == [10, 15]


class WithObjects(Model):
    def __init__(self, width, activation):
        super().__init__(width)
        self.save_hyperparameters()


def test_a_module_loads_in_one_call(path):
    with relume.Run(path) as run:
        trainer = quiet_trainer(max_epochs=1, callbacks=[RunCallback(run)])
        trainer.fit(trained := WithObjects(3, torch.tanh), shuffled())
    with pytest.raises(relume.ContractError, match=r"\['activation'\].*by name"):
        load_module(WithObjects, path)
    loaded = load_module(WithObjects, path, activation=torch.tanh)
    assert (bits(loaded), loaded.weight_of_loss) == (bits(trained), 0.9)
    assert bits(load_module(Model, run.path(5))) == bits(trained)


def test_a_lightning_that_lacks_a_private_hook_is_refused(path):
    trainer = quiet_trainer(max_epochs=1, callbacks=[RunCallback(relume.Run(path))])
    del trainer.fit_loop._resuming_from_checkpoint
    with pytest.raises(relume.UnsupportedError, match=r"has no Trainer.fit_loop._resuming"):
        trainer.fit(Model(), shuffled())


def test_spawning_is_refused(path):
    with pytest.raises(relume.UnsupportedError, match="not 'ddp_spawn'"):
        pickle.dumps(RunCallback(relume.Run(path)))


def test_the_plugin_warns_only_if_it_is_bypassed(path):
    class Bypassing(SingleDeviceStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            torch.save(checkpoint, filepath)

    def save(name, strategy):
        trainer = quiet_trainer(max_steps=1, strategy=strategy, plugins=[RelumeCheckpointIO()])
        trainer.fit(Model(), shuffled())
        trainer.save_checkpoint(path.with_name(name))

    save("used", "auto")
    with pytest.warns(relume.InexactWarning, match="Bypassing wrote this checkpoint by itself"):
        save("bypassed", Bypassing())

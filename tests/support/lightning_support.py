"""A Lightning fit in which every kind of state matters."""

import os
import signal
from queue import SimpleQueue

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from torch import nn
from torch.utils.data import DataLoader

import relume
from relume_integrations.lightning import RunCallback
from torch_support import bits

DATA = torch.linspace(-1, 1, 40).view(10, 4).sin()


class Crash(Exception):
    pass


def crash():
    raise Crash


def preempt():
    os.kill(os.getpid(), signal.SIGTERM)


class Model(lightning.LightningModule):
    def __init__(self, width=6):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.Dropout(), nn.Linear(width, 1))
        self.weight_of_loss = 1.0

    def on_train_epoch_start(self):
        self.weight_of_loss *= 0.9

    def on_save_checkpoint(self, checkpoint):
        checkpoint["weight_of_loss"] = self.weight_of_loss

    def on_load_checkpoint(self, checkpoint):
        self.weight_of_loss = checkpoint["weight_of_loss"]

    def loss(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        return self.weight_of_loss * (self.net(batch) - batch.sum(1, True)).square().mean()

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.97), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss"},
        ]


class Journal(lightning.Callback):
    """Has a state, which shows what was validated and logged. It acts before a chosen batch."""

    def __init__(self, at=None, action=None):
        self.at, self.action, self.entries = at, action, []

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.fit_loop.total_batch_idx == self.at:
            self.action()

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.entries.append((trainer.global_step, trainer.callback_metrics["val_loss"].item()))

    def on_train_epoch_end(self, trainer, module):
        self.entries.append((trainer.current_epoch, trainer.callback_metrics["loss"].item()))

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


class Count(lightning.Callback):
    """Counts the batches that this process has trained on, where no resume would miss them."""

    def __init__(self):
        self.trained = SimpleQueue()

    @property
    def batches(self):
        return self.trained.qsize()

    def on_train_batch_end(self, *arguments):
        self.trained.put(None)


def shuffled(**options):
    return DataLoader(DATA, 2, shuffle=True, **options)


def quiet_trainer(**options):
    is_launched = torch.distributed.is_initialized()
    environment = TorchElasticEnvironment() if is_launched else LightningEnvironment()
    options["plugins"] = [environment, *options.get("plugins", ())]
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False) | options)


def fit(run, *, at=None, action=crash, model=Model, data=shuffled, more=list, ours=None, **options):
    """Fit afresh, under a run or with the stock trainer. Give the batches trained and the end."""
    # A resumed run has nothing in common with the first but the checkpoint.
    torch.manual_seed(sum(run.steps()) if run else 0)
    module, journal, count = model(), Journal(at, action), Count()
    callbacks = [RunCallback(run, **ours or {})] if run else []
    trainer = quiet_trainer(
        callbacks=[*callbacks, journal, count, *more()], **{"max_epochs": 3} | options
    )
    trainer.fit(module, data(), DataLoader(DATA, 5))
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return count.batches, bits([module, trainer.optimizers, schedulers, journal.entries])


def crashed_at(folder, points, *, every=1, **options):
    """Fit with a crash before each of these batches, and then to the end."""
    for at in (*points, None):
        with relume.Run(folder, every=every, keep_last=1, background=False) as run:
            try:
                result = fit(run, at=at, **options)
            except Crash:
                continue
        assert at is None, f"the fit never came to batch {at}"
    return result

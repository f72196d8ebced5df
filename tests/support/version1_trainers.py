"""Fits that the trainers' integrations saved in the middle of their second epoch.

Each has two epochs of four batches, and is saved at step 6. The models are defined here, with
fixed first weights, so that little depends on the version of a library. Running this file writes
any run that is not in tests/version1_extended yet; those that are must never change.
"""

import shutil
import tempfile
from contextlib import chdir

import keras
import lightning
import numpy as np
import torch
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

import relume
import relume_integrations.keras
import relume_integrations.lightning
from relume_integrations.transformers import resumable
from version1_objects import EXTENDED

SAVED_STEP = 6
ROWS = np.arange(24, dtype=np.float32).reshape(8, 3) / 8


def noisy_loss(weight, rows):
    return (nn.functional.dropout(rows) @ weight - 1).square().mean()


class HubConfig(transformers.PretrainedConfig):
    model_type = "version1"


class HubModel(transformers.PreTrainedModel):
    config_class = HubConfig

    def __init__(self, config):
        super().__init__(config)
        self.weight = nn.Parameter(torch.zeros(config.width))
        self.post_init()

    def forward(self, rows):
        return {"loss": noisy_loss(self.weight, rows)}


class Steps(transformers.TrainerCallback):
    def __init__(self, note):
        self.note = note

    def on_step_end(self, args, state, control, **others):
        self.note(state.global_step)


def fit_transformers(folder):
    """Like the two below, give the steps that this call trained, and the values at its end."""
    steps = []
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=8,
        save_steps=SAVED_STEP,
        logging_steps=2,
        per_device_train_batch_size=2,
        learning_rate=0.125,
        optim="adamw_torch",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = resumable(transformers.Trainer)(
        model=HubModel(HubConfig(width=3)),
        args=arguments,
        train_dataset=[{"rows": row} for row in ROWS.tolist()],
        callbacks=[Steps(steps.append)],
    )
    trainer.train(resume_from_checkpoint=True)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return steps, [*trainer.model.weight.tolist(), *losses]


class Module(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.weight = nn.Parameter(torch.zeros(width))

    def training_step(self, rows):
        loss = noisy_loss(self.weight, rows)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.125)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit_lightning(folder):
    torch.manual_seed(7)
    steps, module = [], Module(3)
    noting = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, *others: steps.append(trainer.global_step)
    )
    with relume.Run(folder, every=SAVED_STEP) as run:
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            callbacks=[noting, relume_integrations.lightning.RunCallback(run)],
            plugins=[LightningEnvironment()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, torch.utils.data.DataLoader(torch.tensor(ROWS), 2, shuffle=True))
    return steps, [*module.weight.tolist(), trainer.callback_metrics["loss"].item()]


def fit_keras(folder):
    keras.utils.set_random_seed(7)
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.5, seed=7), dense])
    model.compile(keras.optimizers.Adam(0.125), "mse", run_eagerly=True)
    steps = []
    noting = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: steps.append(int(model.optimizer.iterations))
    )
    # No loss counts as better than the first, so the second epoch ends by halving the rate.
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=100)
    with relume.Run(folder, every=SAVED_STEP) as run:
        saving = relume_integrations.keras.RunCallback(run, callbacks=[plateau])
        callbacks = [noting, plateau, saving]
        history = model.fit(ROWS, np.ones(8), 2, epochs=2, callbacks=callbacks, verbose=0).history
    rate = float(model.optimizer.learning_rate)
    return steps, [*dense.kernel.numpy().ravel().tolist(), history["loss"][-1], rate]


FITS = {"transformers": fit_transformers, "lightning": fit_lightning, "keras": fit_keras}


def write_missing():
    for name, fit in FITS.items():
        if (path := EXTENDED / f"run-{name}").exists():
            continue
        # The Trainer stores the name of its folder, so that is a relative one.
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            print(name, fit("run"))
            others = shutil.ignore_patterns("*-4", "*-8")
            shutil.copytree("run", path, ignore=others)


if __name__ == "__main__":
    # Under this module's own name, which the checkpoints store.
    from version1_trainers import write_missing

    write_missing()

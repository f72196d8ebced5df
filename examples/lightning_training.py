"""A Lightning fit that can be killed at any moment: `python lightning_training.py FOLDER`.

Run it again, and it ends with the same weights as a run that was never killed. With `--stock` it
uses Lightning's own checkpoints, for comparison.
"""

import argparse
import hashlib
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader

import relume
from relume_integrations.lightning import RunCallback


class Regression(lightning.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Dropout(), nn.Linear(width, 1))

    def on_train_start(self):
        print(f"starting from step {self.global_step}")

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch), batch.sum(1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def main(folder, is_stock):
    lightning.seed_everything(0)
    model, data = Regression(), DataLoader(torch.randn(64, 8), batch_size=8, shuffle=True)
    options = {
        "max_steps": 12,
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "plugins": [LightningEnvironment()],
    }
    if is_stock:
        theirs = ModelCheckpoint(folder, every_n_train_steps=6, save_last=True)
        lightning.Trainer(callbacks=[theirs], **options).fit(model, data, ckpt_path="last")
    else:
        with relume.Run(folder, every=6, keep_last=1) as run:
            ours = RunCallback(run, every_epochs=None)
            lightning.Trainer(callbacks=[ours], enable_checkpointing=False, **options).fit(
                model, data
            )
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    (folder / "weights.sha256").write_text(hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stock", action="store_true")
    arguments = parser.parse_args()
    main(arguments.folder, arguments.stock)

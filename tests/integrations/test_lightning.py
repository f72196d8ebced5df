"""A real Lightning Trainer, interrupted and resumed."""

import os
from argparse import Namespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

import relume
import relume_torch.lightning
from exact_trees import data_files, flip_bit
from relume_integrations.lightning import RelumeCheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Interrupted(Exception):
    pass


class Regression(lightning.LightningModule):
    def __init__(self, seed, stop_at=None, rate=0.01, options=Namespace(decay=0.5)):  # noqa: B008
        super().__init__()
        self.save_hyperparameters(ignore=["seed", "stop_at"])
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)]
        layers[2].weight = layers[0].weight
        self.net, self.stop_at, self.steps_taken = torch.nn.Sequential(*layers), stop_at, 0

    def training_step(self, batch, index):
        if self.global_step == self.stop_at:
            raise Interrupted
        self.steps_taken += 1
        loss = (self.net(batch) - batch.flip(1)).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)]


def fit(model, folder, *, with_relume=True, resume=None):
    keeper = ModelCheckpoint(folder, monitor="loss", save_top_k=2, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=5,
        accelerator="cpu",
        plugins=[LightningEnvironment(), *[RelumeCheckpointIO()] * with_relume],
        callbacks=[keeper],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    trainer.fit(model, torch.utils.data.DataLoader(rows, 8), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("began_with_relume", [True, False])
def test_an_interrupted_fit_ends_as_an_unbroken_one(tmp_path, began_with_relume):
    unbroken = fit(Regression(0), tmp_path / "unbroken")
    plain = {} if began_with_relume else {"options": None}
    folder = tmp_path / "interrupted"
    with pytest.raises(Interrupted):
        fit(Regression(0, stop_at=7, **plain), folder, with_relume=began_with_relume)
    resumed = fit(Regression(1), folder, resume="last")

    assert (resumed.model.steps_taken, resumed.global_step) == (9, 15)
    for state_of in (
        lambda trainer: trainer.model.state_dict(),
        lambda trainer: trainer.optimizers[0].state_dict()["state"],
        lambda trainer: trainer.lr_scheduler_configs[0].scheduler.get_last_lr(),
        lambda trainer: trainer.checkpoint_callback.best_model_score,
    ):
        torch.testing.assert_close(state_of(resumed), state_of(unbroken), rtol=0, atol=0)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "unbroken"))
    assert [relume.open(path).verify() for path in folder.iterdir()] == [True] * 3


@pytest.mark.parametrize("remote", [False, True])
def test_a_checkpoint_comes_back_as_it_was_and_can_be_removed(path, remote):
    io, path = RelumeCheckpointIO(), f"memory:/{path}" if remote else path
    weights = torch.nn.BatchNorm1d(2).to(torch.bfloat16).state_dict()
    extras = {"hyper_parameters": {"options": Namespace(a=1)}, "callbacks": {"a/b": {0: None}}}
    io.save_checkpoint({"state_dict": weights, **extras}, path)
    loaded = io.load_checkpoint(path, map_location="cpu")
    assert loaded["state_dict"]._metadata == weights._metadata
    torch.testing.assert_close(loaded.pop("state_dict"), weights, rtol=0, atol=0)
    assert loaded == extras
    io.remove_checkpoint(path)
    with pytest.raises(relume.NotFoundError):
        io.load_checkpoint(path)


def test_damage_is_noticed(path):
    RelumeCheckpointIO().save_checkpoint({"state_dict": {"w": torch.ones(4)}}, path)
    flip_bit(data_files(path)[0], -1)
    with pytest.raises(relume.CorruptError, match="state_dict/w"):
        RelumeCheckpointIO().load_checkpoint(path)


def test_a_module_among_the_hyperparameters_does_not_block_a_resume(path):
    net = torch.nn.Linear(1, 1)
    RelumeCheckpointIO().save_checkpoint({"epoch": 2, "hyper_parameters": {"net": net}}, path)
    with pytest.warns(UserWarning, match="hyper_parameters"):
        loaded = RelumeCheckpointIO().load_checkpoint(path)
    assert loaded["epoch"] == 2 and loaded["hyper_parameters"]["net"]["bias"] == net.bias.item()


def test_what_could_not_be_loaded_is_reported_by_the_save(path):
    with pytest.raises(relume.UnsupportedError, match="teacher"):
        RelumeCheckpointIO().save_checkpoint({"teacher": torch.nn.Linear(1, 1)}, path)


def test_the_backend_gives_the_same_plugin():
    assert relume_torch.lightning.RelumeCheckpointIO is RelumeCheckpointIO


def test_removing_a_checkpoint_leaves_other_files(path):
    io = RelumeCheckpointIO()
    io.save_checkpoint({"state_dict": {"w": torch.ones(4)}}, path)
    (path / "relume-notes.txt").write_text("mine")
    for _ in range(2):
        io.remove_checkpoint(path)
        assert os.listdir(path) == ["relume-notes.txt"]

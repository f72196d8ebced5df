"""Lightning's `RunCallback` in real processes, under each strategy, and with OmegaConf."""

import warnings

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.distributed.fsdp import fully_shard

import relume
from killed_runs import after_kills, as_launched, die, launch
from lightning_support import Count, Model, fit, preempt, quiet_trainer, shuffled
from relume_integrations.lightning import RunCallback, load_module
from torch_support import bits


class Sharded(Model):
    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def train(folder, kill_at, name):
    """The first stop is a SIGTERM to the last rank alone, and the later ones are kills."""
    as_launched()
    warnings.simplefilter("error", relume.InexactWarning)
    size = torch.distributed.get_world_size()
    options = {"devices": size, "strategy": DDPStrategy()}
    if name == "model parallel":
        options |= {"strategy": ModelParallelStrategy(size, 1), "model": Sharded}
    if folder is None:
        return fit(None, **options)

    def stop():
        if run.latest() is not None:
            die()
        elif torch.distributed.get_rank() == size - 1:
            preempt()

    with relume.Run(folder, every=None if kill_at == 1 else 1) as run:
        try:
            return fit(run, at=kill_at, action=stop, **options)
        except SIGTERMException:
            assert run.steps() == [2]


@pytest.mark.parametrize("name", ["ddp", "model parallel"])
def test_two_ranks_are_preempted_and_then_killed_twice(path, name):
    unbroken = launch(2, train, None, None, name)
    resumed = after_kills(2, train, path, [1, 3, 7], name)
    assert resumed == [(2, end) for _, end in unbroken]
    assert bits(load_module(Model, path)) == unbroken[0][1][1][0]


class Configured(Model):
    def __init__(self, cfg):
        super().__init__(cfg.net.width)
        del self._hparams
        self.save_hyperparameters(cfg)


def test_hyperparameters_from_hydra(path):
    from omegaconf import OmegaConf

    cfg = OmegaConf.create({"size": 3, "net": {"width": "${size}"}})
    for epochs in (1, 2):
        with relume.Run(path) as run:
            trainer = quiet_trainer(
                max_epochs=epochs, callbacks=[RunCallback(run), count := Count()]
            )
            trainer.fit(trained := Configured(cfg), shuffled())
    loaded = load_module(Configured, path)
    assert (count.batches, bits(loaded)) == (5, bits(trained))
    assert OmegaConf.to_container(loaded.hparams) == OmegaConf.to_container(cfg)

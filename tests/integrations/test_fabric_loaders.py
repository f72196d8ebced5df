import lightning
import pytest
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler

import relume
from loader_runs import inexact_points

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

DATA = range(14)
# The last two are what Fabric puts in on several processes.
OPTIONS = {
    "shuffled": lambda: {"batch_size": 5, "shuffle": True},
    "distributed": lambda: {"batch_size": 3, "sampler": DistributedSampler(DATA, 2, 1)},
    "split sampler": lambda: {
        "batch_size": 3,
        "sampler": DistributedSamplerWrapper(RandomSampler(DATA), num_replicas=2, rank=1),
    },
}


def set_up(loader):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[LightningEnvironment()])
    return fabric.setup_dataloaders(loader)


@pytest.mark.parametrize("name", OPTIONS)
def test_every_point_is_exact(path, name):
    assert inexact_points(path, lambda: set_up(StatefulDataLoader(DATA, **OPTIONS[name]()))) == []


def test_a_plain_loader_is_refused(path):
    with pytest.raises(relume.UnsupportedError, match="give Fabric torchdata's StatefulDataLoader"):
        relume.save(path, set_up(DataLoader(DATA)))


def test_a_checkpoint_of_the_loader_inside_lacks_the_epoch(path):
    relume.save(path, StatefulDataLoader(DATA, **OPTIONS["distributed"]()))
    with pytest.warns(relume.InexactWarning, match="which epoch"):
        relume.restore(path, set_up(StatefulDataLoader(DATA, **OPTIONS["distributed"]())))

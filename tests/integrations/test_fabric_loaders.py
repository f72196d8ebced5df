import lightning
import pytest
import torch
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


@pytest.mark.parametrize("name", OPTIONS)
def test_every_point_of_a_plain_loader_is_exact(path, name):
    assert inexact_points(path, lambda: set_up(DataLoader(DATA, **OPTIONS[name]()))) == []


@pytest.mark.parametrize("size", [5, 7])
def test_a_plain_loader_with_a_generator_of_its_own(path, size):
    def make():
        generator = torch.Generator().manual_seed(torch.initial_seed())
        return set_up(DataLoader(DATA, size, shuffle=True, generator=generator))

    assert inexact_points(path, make) == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_plain_workers_are_exact_until_they_have_taken_the_last_indices(path):
    def make():
        return set_up(DataLoader(DATA, 3, shuffle=True, num_workers=1, persistent_workers=True))

    assert inexact_points(path, make, points=[1, 4, 5, 6]) == [4]


def test_a_checkpoint_of_the_loader_inside_lacks_the_epoch(path):
    relume.save(path, StatefulDataLoader(DATA, **OPTIONS["distributed"]()))
    with pytest.warns(relume.InexactWarning, match="which epoch"):
        relume.restore(path, set_up(StatefulDataLoader(DATA, **OPTIONS["distributed"]())))


def test_a_fabric_that_has_moved_its_count_is_refused(path):
    loader = set_up(DataLoader(DATA))
    del loader._num_iter_calls
    with pytest.raises(relume.UnsupportedError, match="this version of Fabric"):
        relume.save(path, loader)


def test_a_position_in_mid_epoch_needs_the_same_kind_of_loader(path):
    next(iter(loader := set_up(StatefulDataLoader(DATA))))
    relume.save(path, loader)
    with pytest.raises(
        relume.ContractError, match="a stateful loader was saved, and this is plain"
    ):
        relume.restore(path, set_up(DataLoader(DATA)))

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import relume

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

DATA = range(24)
LOADERS = {
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator()},
    "distributed": lambda: {"sampler": DistributedSampler(DATA, 2, 1)},
    "stateful distributed": lambda: {"sampler": StatefulDistributedSampler(DATA, 2, 1)},
    "persistent workers": lambda: {"shuffle": True, "num_workers": 1, "persistent_workers": True},
    "workers": lambda: {"shuffle": True, "num_workers": 1},
}


def build(name, seed):
    torch.manual_seed(seed)
    loader = StatefulDataLoader(DATA, batch_size=3, **LOADERS[name]())
    return {"loader": loader, "rng": relume.RNG(), "epoch": 0}


def batches(state):
    """Give each batch of three epochs with a draw from the global generator, as dropout makes."""
    loader = state["loader"]
    for state["epoch"] in range(state["epoch"], 3):  # noqa: B020
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(state["epoch"])
        for batch in loader:
            yield batch.tolist(), torch.rand(()).item()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("moment", ["start", "second epoch", "last batch"])
def test_the_same_batches_and_draws_remain(path, name, moment):
    unbroken = list(batches(build(name, 0)))
    stop = {"start": 0, "second epoch": len(unbroken) // 3 + 3, "last batch": len(unbroken) // 3}
    stream = batches(saved := build(name, 0))
    before = [next(stream) for _ in range(stop[moment])]
    relume.save(path, saved)
    assert before + list(stream) == unbroken

    # A save straight after a restore must lose nothing either.
    relume.save(path, relume.restore(path, build(name, 1)), overwrite=True)
    assert before + list(batches(relume.restore(path, build(name, 2)))) == unbroken


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", LOADERS)
def test_a_save_between_two_epochs(path, name):
    list((saved := build(name, 0))["loader"])
    saved["epoch"] = 1
    relume.save(path, saved)
    expected = list(batches(saved))
    assert list(batches(relume.restore(path, build(name, 1)))) == expected


def test_another_number_of_workers_is_refused(path):
    next(batches(saved := build("shuffled", 0)))
    relume.save(path, saved)
    with pytest.raises(relume.ContractError, match="0 workers, and has 1"):
        relume.restore(path, build("workers", 0))


def test_a_sampler_that_forgets_its_order_gets_a_warning(path):
    next(iter(loader := StatefulDataLoader(DATA, sampler=RandomSampler(DATA))))
    with pytest.warns(UserWarning, match="will not resume exactly"):
        relume.save(path, {"loader": loader})

import pickle
import random

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import relume
from loader_runs import inexact_points
from torch_support import launch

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


class Nested(StatefulDataLoader):
    passes = 0

    def state_dict(self):
        return {"position": super().state_dict(), "passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]
        super().load_state_dict(state["position"])


class Flat(StatefulDataLoader):
    passes = 0

    def state_dict(self):
        return super().state_dict() | {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]
        super().load_state_dict(state)


class Wrapper:
    """No subclass, and its state is no dict."""

    passes = 0

    def __init__(self, *arguments, **options):
        self.loaders = {"train": StatefulDataLoader(*arguments, **options)}

    def __iter__(self):
        return iter(self.loaders["train"])

    def state_dict(self):
        return pickle.dumps((self.passes, self.loaders["train"].state_dict()))

    def load_state_dict(self, state):
        self.passes, position = pickle.loads(state)
        self.loaders["train"].load_state_dict(position)


@pytest.mark.parametrize("kind", [Nested, Flat, Wrapper])
def test_own_methods_are_called_and_the_epoch_is_still_exact(path, kind):
    (saved := kind(DATA)).passes = 5
    relume.save(path, saved)
    assert relume.restore(path, kind(DATA)).passes == 5
    assert inexact_points(path, lambda: kind(DATA, 8, shuffle=True)) == []


def test_own_methods_may_read_the_position(path):
    class Reading(StatefulDataLoader):
        def state_dict(self):
            state = super().state_dict()
            return state | {"given": state["_num_yielded"]}

    relume.save(path, Reading(DATA))
    assert len(list(relume.restore(path, Reading(DATA)))) == len(DATA)


def test_a_sampler_of_ones_own_that_shuffles_anew_is_warned_of(path):
    class Shuffling:
        def __iter__(self):
            return iter(random.sample(DATA, len(DATA)))

    next(iter(loader := StatefulDataLoader(DATA, sampler=Shuffling())))
    relume.save(path, loader)
    with pytest.warns(relume.InexactWarning, match="shuffles with no state_dict"):
        iter(relume.restore(path, StatefulDataLoader(DATA, sampler=Shuffling())))


def test_a_loader_of_nodes_takes_its_state(path):
    def make():
        return nodes.Loader(nodes.Batcher(nodes.IterableWrapper(DATA), 8))

    assert inexact_points(path, make, points=[0, 1, 2, 4, 5]) == []


def share(ranks, rank=0):
    return {"loader": StatefulDataLoader(DATA, 3, sampler=DistributedSampler(DATA, ranks, rank))}


def save_shares_and_restore_a_whole(folder):
    rank = torch.distributed.get_rank()
    next(batches := iter((state := share(2, rank))["loader"]))
    relume.save(folder / "inside", state)
    list(batches)
    relume.save(folder / "between", state)
    return [relume.check(folder / name, share(2, rank)).ok for name in ("whole", "unsplit")]


def test_a_position_in_a_share_is_no_position_on_other_ranks(tmp_path):
    for name, state in {"whole": share(1), "unsplit": {"loader": StatefulDataLoader(DATA)}}.items():
        next(iter(state["loader"]))
        relume.save(tmp_path / name, state)
    assert launch(2, save_shares_and_restore_a_whole, tmp_path) == [[False, False]] * 2
    with pytest.raises(relume.ContractError, match="on_resize"):
        relume.restore(tmp_path / "inside", share(1))
    with pytest.warns(relume.InexactWarning, match="repeat or skip"):
        relume.restore(tmp_path / "inside", share(1), on_resize="first")
    for name, options in {"between": {}, "inside": {"keep": ["loader"]}}.items():
        assert len(list(relume.restore(tmp_path / name, share(1), **options)["loader"])) == 8


def test_another_split_in_one_process_is_refused(path):
    next(iter((state := share(2))["loader"]))
    relume.save(path, state)
    with pytest.raises(relume.ContractError, match="split 2 ways, and now it is 1"):
        relume.restore(path, share(1))

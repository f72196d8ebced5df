"""Accelerate's loaders resume exactly from every point of an epoch, or say that they do not."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import relume
from loader_runs import events, inexact_points, state_of
from torch_support import launch

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:.*fork")

DATA = range(11)
LOADERS = {
    "in order": lambda: data.DataLoader(DATA, 3),
    "shuffled": lambda: data.DataLoader(DATA, 3, shuffle=True),
    "drop_last": lambda: data.DataLoader(DATA, 3, shuffle=True, drop_last=True),
    "own generator": lambda: data.DataLoader(
        DATA, 3, shuffle=True, generator=torch.Generator().manual_seed(torch.initial_seed())
    ),
    "weighted": lambda: data.DataLoader(DATA, 3, sampler=data.WeightedRandomSampler([1] * 11, 10)),
    "subset": lambda: data.DataLoader(DATA, 3, sampler=data.SubsetRandomSampler(range(3, 11))),
    "torchdata": lambda: StatefulDataLoader(DATA, 3, shuffle=True),
}


def prepared(make, stateful, **options):
    config = DataLoaderConfiguration(use_stateful_dataloader=stateful, **options)
    return Accelerator(cpu=True, dataloader_config=config).prepare(make())


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_every_point_is_exact(tmp_path, name, stateful):
    assert inexact_points(tmp_path / "c", partial(prepared, LOADERS[name], stateful)) == []


@pytest.mark.parametrize("stateful", [False, True])
def test_the_seedable_sampler_keeps_its_seed_and_epoch(tmp_path, stateful):
    make = partial(prepared, LOADERS["shuffled"], stateful, use_seedable_sampler=True)
    assert inexact_points(tmp_path / "c", make) == []


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_are_exact_until_they_have_taken_the_last_indices(tmp_path, stateful, persistent):
    workers = {"num_workers": 1, "persistent_workers": persistent}
    plain = partial(data.DataLoader, range(13), 2, shuffle=True, **workers)
    make = partial(prepared, plain, stateful)
    assert inexact_points(tmp_path / "c", make, points=[0, 2, 5, 7, 8]) == [5]
    # A stateful loader's workers begin the first epoch before the seedable sampler is put in.
    seedable = partial(make, use_seedable_sampler=True)
    assert inexact_points(tmp_path / "c", seedable, points=[0, 2, 13]) == []


def on_two_ranks(path):
    rank = torch.distributed.get_rank()
    job = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with patch.dict("os.environ", job, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"):
        assert Accelerator(cpu=True).num_processes == 2
        makers = [
            partial(prepared, partial(kind, range(samples), 2, shuffle=True), stateful, **options)
            for kind, samples, stateful, options in [
                (data.DataLoader, 12, False, {}),
                (data.DataLoader, 9, True, {}),
                (data.DataLoader, 11, True, {"use_seedable_sampler": True}),
                (StatefulDataLoader, 11, True, {}),
            ]
        ]
        warned = [inexact_points(path, make, seed=rank) for make in makers]
        stream = events(state := state_of(makers[0], 0))
        next(stream)
        relume.save(path, state, overwrite=True)
        return warned


def test_two_processes_are_exact_and_their_position_is_refused_on_one(tmp_path):
    assert launch(2, on_two_ranks, tmp_path / "c") == [[[]] * 4] * 2
    with pytest.raises(relume.ContractError, match=r"(?s)loader.*on_resize"):
        relume.restore(tmp_path / "c", {"loader": prepared(LOADERS["shuffled"], False)})


def test_a_loop_that_was_left_is_exact_only_if_stateful(tmp_path):
    unbroken = list(state_of(partial(prepared, LOADERS["shuffled"], True), 0)["loader"])
    next(iter(loader := state_of(partial(prepared, LOADERS["shuffled"], True), 0)["loader"]))
    relume.save(tmp_path / "a", loader)
    rest = list(relume.restore(tmp_path / "a", prepared(LOADERS["shuffled"], True)))
    assert torch.equal(torch.cat(rest), torch.cat(unbroken[1:]))

    next(iter(loader := prepared(LOADERS["shuffled"], False)))
    with pytest.warns(relume.InexactWarning, match="loop over it was left"):
        relume.save(tmp_path / "b", loader)


class Augmented(data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index + torch.rand(())


def test_draws_for_the_batch_that_was_read_ahead_are_warned_of(tmp_path):
    make = partial(prepared, partial(data.DataLoader, Augmented(), 3), True)
    assert inexact_points(tmp_path / "c", make, points=[0, 1, 3, 4]) == [1]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


def test_dispatched_streams(tmp_path):
    plain = partial(data.DataLoader, Stream(), 3)
    assert inexact_points(tmp_path / "c", partial(prepared, plain, True)) == [3, 7]
    with pytest.raises(relume.UnsupportedError, match="use_stateful_dataloader=True"):
        relume.save(tmp_path / "d", prepared(plain, False))
    for stateful in (False, True):
        make = partial(prepared, plain, stateful, dispatch_batches=False)
        assert inexact_points(tmp_path / "c", make) == []


def test_a_checkpoint_with_only_accelerates_own_state_restores(tmp_path):
    batches = iter(loader := prepared(LOADERS["in order"], True))
    next(batches)
    relume.save(tmp_path / "c", {"loader": loader.state_dict()})
    restored = relume.restore(tmp_path / "c", {"loader": prepared(LOADERS["in order"], True)})
    assert torch.equal(torch.cat(list(restored["loader"])), torch.cat(list(batches)))

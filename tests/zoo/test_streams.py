"""Iterable datasets of `datasets`, by themselves and in a loader."""

from functools import partial

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import relume
from loader_runs import inexact_points
from torch_support import launch

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:.*fork")


def stream(buffer_size=None):
    plain = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(num_shards=4)
    return plain.shuffle(seed=0, buffer_size=buffer_size) if buffer_size else plain


@pytest.mark.parametrize("buffer_size", [None, 1])
def test_a_stream_goes_on_and_its_later_passes_are_whole(tmp_path, buffer_size):
    assert inexact_points(tmp_path / "c", partial(stream, buffer_size), points=[0, 3, 8, 12]) == []


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_in_a_loader(tmp_path, workers):
    def make():
        persistent = {"persistent_workers": True} if workers else {}
        return StatefulDataLoader(stream(), 3, num_workers=workers, **persistent)

    assert inexact_points(tmp_path / "c", make, points=[0, 1, 3, 4]) == []


def test_the_epoch_comes_back(tmp_path):
    (saved := stream(1)).set_epoch(3)
    next(examples := iter(saved))
    relume.save(tmp_path / "c", saved)
    assert list(relume.restore(tmp_path / "c", stream(1))) == list(examples)


@pytest.mark.parametrize("wrap", [lambda plain: plain, StatefulDataLoader])
def test_a_shuffle_buffer_is_warned_of(tmp_path, wrap):
    assert inexact_points(tmp_path / "c", lambda: wrap(stream(4)), points=[0, 2]) == [2]


def save_a_share(path):
    next(iter(share := split_dataset_by_node(stream(), torch.distributed.get_rank(), 2)))
    relume.save(path, {"data": share})


def test_the_position_in_a_share_is_refused_on_fewer_ranks(tmp_path):
    launch(2, save_a_share, tmp_path / "c")
    with pytest.raises(relume.ContractError, match="on_resize"):
        relume.restore(tmp_path / "c", {"data": stream()})


def test_the_last_example_and_the_end_of_a_pass_are_told_apart(tmp_path):
    assert inexact_points(tmp_path / "c", stream, points=[8, 9, 17, 18]) == []


def test_a_loop_that_was_left_goes_on(tmp_path):
    next(iter(saved := stream()))
    relume.save(tmp_path / "c", saved)
    assert [each["x"] for each in relume.restore(tmp_path / "c", stream())] == [*range(1, 8)]


def test_nodes_are_exact_at_every_point(tmp_path):
    def make():
        return nodes.Loader(nodes.Batcher(nodes.IterableWrapper(range(5)), 2, drop_last=False))

    assert inexact_points(tmp_path / "c", make) == []


class Stateless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


def test_a_stream_with_no_state_resumes_twice_in_one_pass(tmp_path):
    loader = StatefulDataLoader(Stateless())
    for expected in range(3):
        assert next(iter(loader)).item() == expected
        relume.save(tmp_path / "c", loader, overwrite=True)
        loader = relume.restore(tmp_path / "c", StatefulDataLoader(Stateless()))

"""Data loaders and streams. Each step takes one batch, and draws as dropout does."""

from functools import partial

import torch
from torch.utils.data import DataLoader

import relume
from zoo_cases import Case

SAMPLES = range(10)
_PASSES = {}
"""The loop over each loader, by its ID. It is no part of a state, and keeps the loader alive."""


def with_data(make_data):
    return lambda: {"data": make_data(), "rng": relume.RNG(), "seen": []}


def epochs(data):
    while True:
        yield from data


def step(state):
    data = state["data"]
    batch = next(_PASSES.setdefault(id(data), epochs(data)))
    values = batch["x"] if isinstance(batch, dict) else batch
    state["seen"].append((torch.as_tensor(values).tolist(), torch.rand(()).item()))


def stateful(**options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(SAMPLES, 3, shuffle=True, **options)


def from_nodes():
    from torchdata import nodes

    return nodes.Loader(nodes.Batcher(nodes.IterableWrapper(SAMPLES), 3, drop_last=False))


def prepared(**options):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    return accelerator.prepare(DataLoader(SAMPLES, 3, shuffle=True))


def set_up(make_loader):
    from lightning import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    fabric = Fabric(accelerator="cpu", plugins=[LightningEnvironment()])
    return fabric.setup_dataloaders(make_loader())


def stream(buffer_size=1):
    from datasets import Dataset

    examples = Dataset.from_dict({"x": range(6)}).to_iterable_dataset(num_shards=2)
    return examples.shuffle(seed=0, buffer_size=buffer_size)


def grain_dataset():
    import grain

    batches = grain.MapDataset.range(10).shuffle(seed=0).repeat(4).batch(3)
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)))


def grain_loader():
    import grain

    loader = grain.DataLoader(
        data_source=grain.sources.RangeDataSource(0, 10, 1),
        sampler=grain.samplers.IndexSampler(10, shuffle=True, seed=0),
        read_options=grain.ReadOptions(num_threads=1, prefetch_buffer_size=2),
    )
    return iter(loader)


def case(library, name, make_data, **outcome):
    return Case(library, name, with_data(make_data), step, **outcome)


CASES = [
    case("torchdata", "a shuffled `StatefulDataLoader`", stateful),
    case("torchdata", "one with workers", partial(stateful, num_workers=2)),
    case("torchdata", "`nodes.Loader`", from_nodes),
    case("accelerate", "a shuffled loader", prepared),
    case("accelerate", "a stateful one", partial(prepared, use_stateful_dataloader=True)),
    case("accelerate", "one with a seedable sampler", partial(prepared, use_seedable_sampler=True)),
    case("Fabric", "a shuffled `StatefulDataLoader`", partial(set_up, stateful)),
    case("Fabric", "a plain `DataLoader`", partial(set_up, partial(DataLoader, SAMPLES, 3, True))),
    case("datasets", "`IterableDataset`", stream),
    case("datasets", "one with a shuffle buffer", partial(stream, 4), warned="shuffle buffer"),
    case("Grain", "the iterator of a dataset", grain_dataset),
    case("Grain", "that of a `DataLoader`", grain_loader),
]

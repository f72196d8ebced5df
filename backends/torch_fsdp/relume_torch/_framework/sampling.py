"""The samplers of a data loader: what decides their order, and how to have it again."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from relume_torch._framework.classes import is_instance
from relume_torch._private import loaders as private

_TORCHDATA = "torchdata.stateful_dataloader.sampler"
_FORGETFUL = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_PLAIN = (data.SequentialSampler, data.BatchSampler, *_FORGETFUL)
_SHARE_COUNTS = ("num_replicas", "num_processes", "world_size")


class Sampling:
    """The chain of one loader's samplers, from the one that it asks to the one that shuffles."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._places: list[tuple[Any, str]] = []
        """For each sampler, the object that holds it and the attribute."""
        self._samplers: list[Any] = []
        place = _sampler_in(loader)
        while place and not any(getattr(*place) is known for known in self._samplers):
            self._places.append(place)
            self._samplers.append(getattr(*place))
            place = _sampler_in(self._samplers[-1])
        self.innermost = self._samplers[-1]

    def generators(self) -> list[torch.Generator]:
        """Give the generators of the loader and its samplers, beginning with `first_generators`."""
        found = self.first_generators()
        for generator in map(_generator_of, self._samplers):
            if generator is not None and not any(generator is known for known in found):
                found.append(generator)
        return found

    def first_generators(self) -> list[torch.Generator]:
        """Give the generators that a checkpoint holds however old it is."""
        loader = self._loader
        owners = loader, getattr(loader.batch_sampler, "sampler", loader.sampler)
        return [generator for generator in map(_generator_of, owners) if generator is not None]

    def seeds(self, *, with_epoch: bool) -> list[dict[str, int]]:
        """Give the numbers from which each sampler works out an epoch's order."""
        found = []
        for sampler in self._samplers:
            names = ["initial_seed"]
            if isinstance(sampler, data.DistributedSampler):
                names = ["seed", "epoch"] if with_epoch else ["seed"]
            values = {name: getattr(sampler, name, None) for name in names}
            found.append({name: value for name, value in values.items() if type(value) is int})
        return found

    def set_seeds(self, seeds: list[dict[str, int]]) -> None:
        own_seeds = self.seeds(with_epoch=True)
        for sampler, own, saved in zip(self._samplers, own_seeds, seeds, strict=False):
            for name in own.keys() & saved.keys():
                setattr(sampler, name, saved[name])

    def shares(self) -> int | None:
        """Give the number of ranks among which the data is split, if anything says so."""
        dataset = self._loader.dataset
        for part in (*self._samplers, dataset):
            for name in _SHARE_COUNTS:
                if type(count := getattr(part, name, None)) is int:
                    return count
        return None

    @property
    def is_plain(self) -> bool:
        """Whether it is certain that the samplers do not split the data among the ranks."""
        return all(
            type(sampler) in _PLAIN or _is_torchdata(sampler, "BatchSampler", "RandomSampler")
            for sampler in self._samplers
        )

    @property
    def restores_itself(self) -> bool:
        """Whether the loader's own state includes that of the sampler that shuffles."""
        *outer, sampler = self._samplers
        is_asked = all(_is_torchdata(batches, "BatchSampler") for batches in outer)
        has_state = hasattr(sampler, "state_dict") or _is_torchdata(sampler, "RandomSampler")
        return hasattr(self._loader, "state_dict") and is_asked and has_state

    @property
    def forgets_order(self) -> bool:
        """Whether an epoch's order is known to come from a draw that no state records."""
        if self.restores_itself:
            return False
        method = getattr(type(self.innermost), "__iter__", None)
        is_torch = any(method is kind.__iter__ for kind in _FORGETFUL)
        return is_torch or _is_torchdata(self.innermost, "RandomSampler")

    def listed_order(self) -> list[Any] | None:
        """Give the order of the epoch under way, if what holds the sampler keeps a list of it."""
        holder, _ = self._places[-1]
        return private.listed_order(holder)

    def order(self, iterator: Any) -> list[Any] | None:
        """Give the order of the epoch under way, if the sampler has not let go of it."""
        sampler = self.innermost
        for part in private.sampler_iterators(iterator):
            if isinstance(part, _Reordered):
                return part.order
            # A sampler with replacement holds only the next few indices.
            if (order := private.list_under_way(sampler, part)) and len(order) == len(sampler):
                is_subset = isinstance(sampler, data.SubsetRandomSampler)
                return [int(sampler.indices[i]) for i in order] if is_subset else order
        return None

    @contextmanager
    def reordered(self, order: list[Any]) -> Iterator[None]:
        """Have an epoch that begins now take this order."""
        with _standing_in(self._places[-1], lambda real: _Reordered(real, order)):
            yield

    @contextmanager
    def skipping(self, batches: int) -> Iterator[None]:
        """Have an epoch that begins now pass over its first batches, without loading them."""
        with _standing_in(self._places[0], lambda real: islice(real, batches, None)):
            yield

    @contextmanager
    def ending_with(self, batch: list[int]) -> Iterator[None]:
        """Have an epoch that begins now give these indices, where only one batch is left."""
        with _standing_in(self._places[0], lambda real: (batch for _ in real)):
            yield


class _Reordered(Iterator[Any]):
    """Gives a saved order. The real sampler runs alongside, and draws as it otherwise would."""

    def __init__(self, real: Iterable[Any], order: list[Any]) -> None:
        self.order = order
        self._pairs = zip(real, order, strict=True)

    def __next__(self) -> Any:
        return next(self._pairs)[1]


class _StandIn:
    """A sampler whose iterators are `change(real)`, and which has the real one's settings."""

    def __init__(self, real: Any, change: Any) -> None:
        self._real, self._change = real, change

    def __iter__(self) -> Iterator[Any]:
        iterator: Iterator[Any] = self._change(self._real)
        return iterator

    def __len__(self) -> int:
        return len(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextmanager
def _standing_in(place: tuple[Any, str], change: Any) -> Iterator[None]:
    holder, name = place
    real = getattr(holder, name)
    # A DataLoader refuses an assignment to its samplers.
    vars(holder)[name] = _StandIn(real, change)
    try:
        yield
    finally:
        vars(holder)[name] = real


def _sampler_in(holder: object) -> tuple[Any, str] | None:
    for name in ("batch_sampler", "sampler"):
        if isinstance(getattr(holder, "__dict__", {}).get(name), Iterable):
            return holder, name
    return private.sampler_in_dataset(holder)


def _generator_of(owner: object) -> torch.Generator | None:
    # A sampler with an `initial_seed` makes its generator on first use, and seeds it every epoch.
    generator = None if hasattr(owner, "initial_seed") else getattr(owner, "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def _is_torchdata(sampler: object, *names: str) -> bool:
    return any(is_instance(sampler, _TORCHDATA, name) for name in names)

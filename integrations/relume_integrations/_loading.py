"""What decides the batches of torch's loaders, apart from the global generators."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from relume.plugin import parts_of
from relume_integrations._draws import Draws, differing, generators_among, set_draws, take_draws


class Loading:
    """The generators and the random splits that loaders' datasets, samplers and collators hold."""

    def __init__(self, loaders: Sequence[Any]) -> None:
        self._loaders = loaders
        self.look()

    def look(self) -> None:
        """Find them again, since some are made only when they are first used."""
        parts = parts_of(list(self._loaders), "loaders")
        self._generators = generators_among(parts)
        self._subsets = {name: part for name, part in parts.items() if isinstance(part, Subset)}

    def draws(self) -> Draws:
        return take_draws(self._generators)

    def lacks(self, draws: Draws) -> list[str]:
        return sorted(draws.keys() - self._generators.keys())

    def set_draws(self, draws: Draws) -> None:
        if self.lacks(draws):
            self.look()
        set_draws(draws, self._generators)

    def describe(self) -> dict[str, Any]:
        self.look()
        return {"draws": self.draws(), "splits": self._splits()}

    def restore(self, notes: dict[str, Any]) -> list[str]:
        """Take what `describe` gave, and say what cannot be as it was."""
        self.look()
        self.set_draws(notes["draws"])
        lacking = self.lacks(notes["draws"])
        problems = [f"the generator {name} is gone, so batches may differ" for name in lacking]
        for name, split in self._splits().items():
            if notes["splits"].get(name, split) != split:
                problems.append(f"{name} holds other examples than it did; seed the split")
        return problems

    def _splits(self) -> dict[str, int]:
        return {
            name: zlib.crc32(np.asarray(subset.indices, "<i8").tobytes())
            for name, subset in self._subsets.items()
        }


def draws_in_workers(loader: Any) -> bool:
    """Say whether a loader's workers draw as they load, by loading one example.

    That is done in a worker too. A file that a dataset opened here would be shared by later forks.
    """
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return False
    trial = DataLoader(
        _Trial(loader.dataset, loader.collate_fn, is_batched=loader.batch_sampler is not None),
        batch_size=None,
        num_workers=1,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    return all(trial)


class _Trial(IterableDataset[bool]):
    """Gives one answer: whether loading an example moves a generator of this process."""

    def __init__(self, dataset: Any, collate: Any, *, is_batched: bool) -> None:
        self._dataset, self._collate, self._is_batched = dataset, collate, is_batched

    def __iter__(self) -> Iterator[bool]:
        own = Loading([self._dataset, self._collate])
        before = take_draws() | own.draws()
        try:
            is_stream = isinstance(self._dataset, IterableDataset)
            example = next(iter(self._dataset)) if is_stream else self._dataset[0]
            self._collate([example] if self._is_batched else example)
        except Exception:
            # Its keys need not be numbers, and a collator may want whole batches. Assume the worst.
            yield True
            return
        own.look()
        after = take_draws() | own.draws()
        yield before.keys() != after.keys() or bool(differing(before, after))

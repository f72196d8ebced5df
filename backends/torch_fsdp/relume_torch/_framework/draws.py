"""Notices random draws of a dataset that no checkpoint holds, as a restored loader makes them.

A save cannot see them: a worker has generators of its own, and nothing says whether a dataset uses
the one that it holds. So the first batch after a restore is watched.
"""

import random
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from relume import InexactWarning
from relume_torch._private import loaders as private

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEPTH = 5
"""Enough for a transform in a list, in a composition, in a dataset, in a subset."""
_ITEMS_SEARCHED = 32
"""A longer container holds data, and not transforms."""


def is_generator(value: object) -> bool:
    return isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> bytes:
    match generator:
        case torch.Generator():
            return generator.get_state().numpy().tobytes()
        case np.random.Generator():
            state = generator.bit_generator.state
        case np.random.RandomState():
            state = generator.get_state(legacy=False)
        case _:
            state = generator.getstate()
    with np.printoptions(threshold=np.iinfo(int).max):
        return repr(state).encode()


def global_states() -> object:
    _, words, *rest = np.random.get_state()
    return state_of(torch.default_generator), random.getstate(), np.array(words).tobytes(), rest


def warn_of_draws(cause: str, remedy: str = "") -> None:
    warnings.warn(
        f"a restored data loader: {cause} does not come back as it was; draw from a generator "
        f"that is seeded from the epoch and the index{remedy}",
        InexactWarning,
        stacklevel=2,
    )


class DatasetDraws:
    """Made as a loader is restored, which is before any generator is. It starts one iterator."""

    def __init__(self, loader: Any) -> None:
        # A dataset whose own state is saved answers for its generators.
        self._is_saved = hasattr(loader, "state_dict") and hasattr(loader.dataset, "state_dict")
        held = [] if self._is_saved or loader.num_workers else _generators_in(loader.dataset)
        self._held = [(generator, state_of(generator)) for generator in held]

    def start(self, loader: Any, start: Callable[[], Any], *, in_epoch: bool) -> Any:
        if not loader.num_workers:
            self._watch_next_batch(loader)
            return start()
        # The workers of a new epoch are seeded as they would have been, unless they persist.
        if self._is_saved or not (in_epoch or loader.persistent_workers):
            return start()
        watch = _WorkerWatch(loader.worker_init_fn, loader.collate_fn)
        with private.with_functions(loader, worker_init_fn=watch.begin, collate_fn=watch.collate):
            iterator = start()
        private.on_next_delivery(iterator, watch.report)
        return iterator

    def _watch_next_batch(self, loader: Any) -> None:
        """The saved epoch may have no batch left, so the loader itself is watched until it has."""
        # One that has changed since was in the state too.
        unrestored = [(each, state) for each, state in self._held if state_of(each) == state]
        collate = loader.collate_fn

        def watching(samples: object) -> object:
            if unrestored:
                has_drawn = any(state_of(each) != state for each, state in unrestored)
                unrestored.clear()
                loader.collate_fn = collate
                if has_drawn:
                    cause = "the dataset draws from a generator of its own, which"
                    warn_of_draws(cause, ", or put it in the state too")
            return collate(samples)

        if unrestored:
            loader.collate_fn = watching


class _WorkerWatch:
    """Each worker has a copy, which compares its generators before and after its first batch."""

    def __init__(self, initialise: Callable[[int], object] | None, collate: Any) -> None:
        self._initialise, self._collate = initialise, collate
        self._has_drawn = torch.zeros((), dtype=torch.bool, device="cpu")
        self._has_drawn.share_memory_()  # type: ignore[no-untyped-call]
        self._before: object = None

    def begin(self, worker: int) -> None:
        if self._initialise:
            self._initialise(worker)
        self._before = _states_of_worker()

    def collate(self, samples: object) -> object:
        batch = self._collate(samples)
        if self._before and self._before != _states_of_worker():
            self._has_drawn.fill_(True)
        self._before = None
        return batch

    def report(self) -> None:
        """Runs in the loader's own process."""
        if self._has_drawn:
            warn_of_draws("its workers draw random numbers, and what they draw")


def _states_of_worker() -> object:
    worker = get_worker_info()
    assert worker
    return global_states(), [state_of(generator) for generator in _generators_in(worker.dataset)]


def _generators_in(dataset: object) -> list[Any]:
    met, level = {id(dataset): dataset}, [dataset]
    for _ in range(_DEPTH):
        parts = {id(part): part for holder in level for part in _parts_of(holder)}
        level = [part for key, part in parts.items() if key not in met]
        met |= parts
    return [part for part in met.values() if is_generator(part)]


def _parts_of(holder: object) -> Iterator[object]:
    if isinstance(holder, dict | list | tuple):
        yield from islice(holder.values() if isinstance(holder, dict) else holder, _ITEMS_SEARCHED)
    elif not isinstance(holder, ModuleType | type):
        yield from getattr(holder, "__dict__", {}).values()

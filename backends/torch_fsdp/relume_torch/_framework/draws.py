"""Notices random draws of a dataset that no checkpoint holds, as a restored loader makes them.

A save cannot see them: a worker has generators of its own, and nothing says whether a dataset uses
the one that it holds. So the first batch after a restore is watched.
"""

import random
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from relume import InexactWarning
from relume.plugin import parts_of
from relume_torch._framework.assignments import named_by_own_state, reseeded
from relume_torch._framework.own_state import has_own_state
from relume_torch._private import loaders as private

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SETTERS: dict[Any, list[tuple[ModuleType, str]]] = {
    random: [(random, "seed"), (random, "setstate")],
    np.random: [(np.random, "seed"), (np.random, "set_state")],
    torch.default_generator: [
        (module, name)
        for module in (torch, torch.random)
        for name in ("manual_seed", "set_rng_state")
    ],
}
"""Each global generator, and the functions that set it."""
_BY_ANY_NAME = {"__dict__", "__getstate__"}
_NAME = re.compile(r"[^\W\d]\w*")
_BY_STATE_DICT = ", or have the dataset's state_dict save the generators"


def is_generator(value: object) -> bool:
    return isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> bytes:
    match generator:
        case torch.Generator():
            return generator.get_state().numpy().tobytes()
        case np.random.Generator():
            state = generator.bit_generator.state
        case _ if generator is np.random or isinstance(generator, np.random.RandomState):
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
        self._asks_dataset = hasattr(loader, "state_dict")
        held = [] if loader.num_workers else _generators_in(loader.dataset, self._asks_dataset)
        self._held = [(generator, state_of(generator)) for generator in held]

    def start(self, loader: Any, start: Callable[[], Any], *, in_epoch: bool) -> Any:
        if not loader.num_workers:
            self._watch_next_batch(loader)
            return start()
        # The workers of a new epoch are seeded as they would have been, unless they persist.
        if not (in_epoch or loader.persistent_workers):
            return start()
        watch = _WorkerWatch(loader.worker_init_fn, loader.collate_fn, self._asks_dataset)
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
    """Each worker has a copy, which compares its generators before and after its first batch.

    A global one that is seeded or set meanwhile, as by the dataset's load, is in good hands.
    """

    def __init__(
        self, initialise: Callable[[int], object] | None, collate: Any, asks_dataset: bool
    ) -> None:
        self._initialise, self._collate, self._asks_dataset = initialise, collate, asks_dataset
        self._has_drawn = torch.zeros((), dtype=torch.bool, device="cpu")
        self._has_drawn.share_memory_()  # type: ignore[no-untyped-call]
        self._before: dict[Any, bytes] = {}
        self._stand_ins = ExitStack()

    def begin(self, worker: int) -> None:
        if self._initialise:
            self._initialise(worker)
        info = get_worker_info()
        assert info
        generators = [*_SETTERS, *_generators_in(info.dataset, self._asks_dataset)]
        self._before = {generator: state_of(generator) for generator in generators}
        for generator, setters in _SETTERS.items():
            for module, name in setters:
                self._forget_on_call(generator, module, name)

    def collate(self, samples: object) -> object:
        batch = self._collate(samples)
        self._stand_ins.close()
        if any(state_of(generator) != state for generator, state in self._before.items()):
            self._has_drawn.fill_(True)
        self._before.clear()
        return batch

    def report(self) -> None:
        """Runs in the loader's own process."""
        if self._has_drawn:
            cause = "its workers draw random numbers, and what they draw"
            warn_of_draws(cause, _BY_STATE_DICT if self._asks_dataset else "")

    def _forget_on_call(self, generator: object, module: ModuleType, name: str) -> None:
        setter = getattr(module, name)

        def set_and_forget(*arguments: Any, **options: Any) -> Any:
            self._before.pop(generator, None)
            return setter(*arguments, **options)

        setattr(module, name, set_and_forget)
        self._stand_ins.callback(setattr, module, name, setter)


def _generators_in(dataset: object, asks_dataset: bool) -> list[Any]:
    """Give those that the dataset neither seeds as it goes nor saves, to judge by its code."""
    parts = parts_of(dataset, "dataset")
    generators = {path: part for path, part in parts.items() if is_generator(part)}
    kinds: set[type] = set(map(type, parts.values())) if generators else set()
    tended = {name for kind in kinds for name in reseeded(kind)}
    if asks_dataset and has_own_state(dataset):
        tended.update(name for kind in kinds for name in named_by_own_state(kind))
    if not tended.isdisjoint(_BY_ANY_NAME):
        return []
    return [each for path, each in generators.items() if _NAME.findall(path)[-1] not in tended]

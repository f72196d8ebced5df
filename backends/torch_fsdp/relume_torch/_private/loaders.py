"""The private attributes of data loaders and their iterators, in torch and torchdata."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import GeneratorType, SimpleNamespace
from typing import Any

from torch.utils.data import BatchSampler

Around = Callable[[Callable[[], Any]], Any]
"""Stands in for one call of a method: it gets the method, and gives the result."""


class _NextCall:
    """An instance attribute that hides a method until it is called."""

    def __init__(self, owner: object, method: str, around: Around) -> None:
        # A cycle would keep the worker processes alive until a collection.
        self._owner, self._method, self.around = weakref.ref(owner), method, around

    def __call__(self) -> Any:
        owner = self._owner()
        delattr(owner, self._method)
        return self.around(getattr(owner, self._method))


def around_next_start(loader: Any, around: Around | None) -> None:
    """Have `around(start)` make the loader's next iterator, just once. None cancels that."""
    vars(loader).pop("_get_iterator", None)
    if around is not None:
        loader._get_iterator = _NextCall(loader, "_get_iterator", around)


def pending_start(loader: Any) -> Any:
    """Give what `around_next_start` was given, if it has yet to be called."""
    return getattr(vars(loader).get("_get_iterator"), "around", None)


def around_next_batch(iterator: Any, around: Around) -> None:
    iterator._next_data = _NextCall(iterator, "_next_data", around)


def around_next_indices(iterator: Any, around: Around) -> None:
    iterator._next_index = _NextCall(iterator, "_next_index", around)


def on_next_delivery(iterator: Any, callback: Callable[[], None]) -> None:
    """Call back once, as the next batch of a worker is handed to the loop."""
    reference = weakref.ref(iterator)

    def process_data(*arguments: Any) -> Any:
        owner: Any = reference()
        del owner._process_data
        batch = owner._process_data(*arguments)
        callback()
        return batch

    iterator._process_data = process_data


@contextmanager
def with_functions(loader: Any, **functions: object) -> Iterator[None]:
    """An iterator that is made meanwhile takes these in place of the loader's, and keeps them."""
    real = {name: getattr(loader, name) for name in functions}
    vars(loader).update(functions)
    try:
        yield
    finally:
        vars(loader).update(real)


def running_iterator(loader: Any) -> Any:
    """Give the iterator that a loader keeps. A plain one keeps it only for persistent workers."""
    return loader._iterator


def drop_iterator(loader: Any) -> None:
    loader._iterator = None
    if hasattr(loader, "_initial_iter_for_state_dict"):
        loader._initial_iter_for_state_dict = False


def is_primed(loader: Any) -> bool:
    """Say whether a loader has started an epoch only to answer `state_dict`."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


@contextmanager
def without_starting(loader: Any) -> Iterator[None]:
    """Let a StatefulDataLoader's `state_dict` be called. Left alone, it would start an epoch."""
    if loader._iterator is not None:
        yield
        return
    pending = pending_start(loader)
    idle = SimpleNamespace(state_dict=lambda: dict(loader.next_iter_state or {}))
    around_next_start(loader, lambda start: idle)
    try:
        yield
    finally:
        drop_iterator(loader)
        around_next_start(loader, pending)


def is_in_epoch(loader: Any) -> bool:
    """Say whether a StatefulDataLoader has begun an epoch, and not met its end."""
    if loader._iterator is None:
        return is_mid_epoch(loader.next_iter_state or {})
    return not loader._iterator._finished


def is_mid_epoch(position: dict[str, Any]) -> bool:
    return saved_workers(position) is not None and not position.get("_iterator_finished")


def saved_workers(position: dict[str, Any]) -> int | None:
    """Give the number of workers in a StatefulDataLoader's state, if it had started."""
    if "_snapshot" in position:
        return len(position["_snapshot"]["_worker_snapshots"])
    return 0 if "_num_yielded" in position else None


def saved_batches(position: dict[str, Any]) -> int:
    """Give the batches that a StatefulDataLoader had given, if it has no workers, or else 0."""
    return int(position.get("_num_yielded", 0))


def end_finished_epoch(iterator: Any) -> None:
    """Run out the sampler of an epoch that was saved at its end.

    A sampler takes up its saved position when it is first asked for an index. If that were in the
    next epoch, it would skip all of that epoch.
    """
    if getattr(iterator, "_finished", False):
        next(iterator._sampler_iter, None)


def batches_given(iterator: Any) -> int:
    return int(iterator._num_yielded)


def pass_over_indices(iterator: Any, batches: int) -> None:
    for _ in range(batches):
        next(iterator._sampler_iter, None)


def count_as_given(iterator: Any, batches: int) -> None:
    iterator._num_yielded = batches


def begin_again(iterator: Any, loader: Any) -> None:
    """Begin an epoch as persistent workers do, which draws no seed for them."""
    iterator._reset(loader)


def reattach_sampler(iterator: Any, loader: Any) -> None:
    """Have the later epochs of persistent workers use the sampler that the loader has now."""
    iterator._index_sampler = loader._index_sampler


def sampler_in_dataset(sampler: Any) -> tuple[Any, str] | None:
    """Find a sampler that another splits among ranks as if it were a dataset, as Lightning's."""
    dataset = getattr(sampler, "dataset", None)
    return (dataset, "_sampler") if hasattr(dataset, "_sampler_list") else None


def listed_order(dataset: Any) -> list[Any] | None:
    """Give the order that such a dataset has taken from its sampler."""
    return getattr(dataset, "_sampler_list", None)


def sampler_iterators(iterator: Any) -> list[Any]:
    """Give the iterators through which a loader's iterator gets its indices, outermost first."""
    found = [iterator._sampler_iter]
    for outer in found:
        held = [*gc.get_referents(outer), *getattr(outer, "__dict__", {}).values()]
        for inner in held:
            if isinstance(inner, Iterator) and not any(inner is known for known in found):
                found.append(inner)
    return found


def variables_of(generator: object) -> dict[str, Any]:
    """Give the local variables of a generator that is suspended, or none for anything else."""
    if isinstance(generator, GeneratorType) and generator.gi_suspended and generator.gi_frame:
        return dict(generator.gi_frame.f_locals)
    return {}


def indices_just_given(iterator: Any) -> list[int] | None:
    """Give the batch at which torch's batch sampler is suspended, or Accelerate's around it."""
    for part in sampler_iterators(iterator):
        held = variables_of(part)
        sampler: Any = held.get("self")
        if type(sampler) is BatchSampler:
            return held.get("batch")
        if type(sampler).__name__ == "BatchSamplerShard" and not sampler.split_batches:
            is_padded = "cycle_index" in held
            return held.get("batch" if is_padded else "batch_to_yield")
        if sampler is not None:
            break
    return None


def list_under_way(sampler: object, iterator: Any) -> list[int] | None:
    """Give the list from which an iterator of this random sampler is giving indices."""
    if getattr(iterator, "sampler", None) is sampler:
        return getattr(iterator, "perm", None)
    # Accelerate may replace torch's sampler by a subclass once the epoch has begun.
    owner = variables_of(iterator).get("self")
    if owner is not None and isinstance(sampler, type(owner)):
        for held in gc.get_referents(iterator):
            if type(held) is type(iter([])):
                # This is the only way to ask a list's iterator for the list.
                reduced: Any = held.__reduce__()
                return list(reduced[1][0])
    return None

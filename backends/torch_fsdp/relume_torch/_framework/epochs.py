"""Takes up a loader's epoch where it was saved.

The start of an epoch draws random numbers. The unbroken run made those draws before the save, so
the resumed one undoes them. What a loader's own state lacks is kept beside it, as *notes*.
"""

from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import proxy

import numpy as np
import torch
from torch import distributed
from torch.utils.data import IterableDataset

from relume import ContractError
from relume.plugin import Scope
from relume_torch._framework.draws import DatasetDraws, global_states, state_of, warn_of_draws
from relume_torch._framework.sampling import Sampling
from relume_torch._private import loaders as private

NOTES = "_relume"
"""The key of the notes in a loader's saved state. Older checkpoints have none."""

Notes = dict[str, Any]


def take_notes(loader: Any, *, in_epoch: bool, order: list[Any] | None = None) -> Notes:
    """Say how a loader splits and orders its data. A wrapper may add what `resume` takes."""
    sampling = Sampling(loader)
    pending = private.pending_start(loader)
    # A loader that was restored and not used since is still where that checkpoint left it.
    notes = dict(pending.notes) if isinstance(pending, _Resumption) else {}
    if order is not None:
        notes["order"] = np.array(order, np.int64)
    return notes | {
        "generators": [generator.get_state() for generator in sampling.generators()],
        "seeds": sampling.seeds(with_epoch=in_epoch),
        "in_epoch": in_epoch,
        "ranks": _world_size(),
        "shares": sampling.shares(),
        "samples": _samples(loader),
    }


def check_notes(loader: Any, notes: Notes, scope: Scope) -> None:
    """Refuse a loader in which the saved position would mean something else."""
    sampling = Sampling(loader)
    if len(notes["generators"]) != len(sampling.generators()) and not _is_resized(notes):
        raise ContractError("it was saved with another shuffle= or generator=; build it the same")
    if not notes["in_epoch"]:
        return
    if "order" in notes and notes["order"].shape != (len(sampling.innermost),):
        raise ContractError(
            f"it was saved in an epoch of {notes['order'].shape[0]} samples, and now has "
            f"{len(sampling.innermost)}; use the same data, or name it in keep= to start afresh"
        )
    before, now = notes["shares"] or 1, sampling.shares() or 1
    change = f"it was saved in mid-epoch with its data split {before} ways, and now it is {now}"
    # Where the core kept it for each rank, only `on_resize` can have led here.
    was_settled = notes["shares"] is not None and _is_resized(notes)
    if before != now and not was_settled:
        raise ContractError(f"{change}; split it as before, or name it in keep= to start afresh")
    if before != now:
        scope.warn(f"{change}, so this epoch will repeat or skip samples")
    elif notes["samples"] != _samples(loader):
        scope.warn(
            f"it was saved in mid-epoch over {notes['samples']} samples, and now has "
            f"{_samples(loader)}, so this epoch may repeat or skip some"
        )
    elif _is_resized(notes) and not sampling.is_plain:
        scope.warn(
            f"it was saved in mid-epoch by {notes['ranks']} ranks, and there are {_world_size()}; "
            "if it splits its data among them, this epoch will repeat or skip samples"
        )


def check_workers(loader: Any, position: dict[str, Any]) -> None:
    workers = private.saved_workers(position)
    if workers not in (None, loader.num_workers):
        raise ContractError(
            f"it was saved with {workers} workers, and has {loader.num_workers}; use as many"
        )


def resume(loader: Any, notes: Notes, on_start: Callable[[], None] | None = None) -> None:
    """Finish the restore of a loader that has been given its own state, if it has one.

    A wrapper may have added these to the notes:

    - `skip`: the batches that were used, for a loader that does not know its position;
    - `reads_ahead`: the batch after the last used one had been fetched already;
    - `last_batch`: the indices of that batch, if no other is left and the order is lost;
    - `workers_alive`: a plain loader had started its persistent workers.
    """
    sampling = Sampling(loader)
    states = notes.get("generators", [])
    for generator, state in zip(sampling.generators(), states, strict=False):
        generator.set_state(state.cpu())
    sampling.set_seeds(notes.get("seeds", []))

    position = getattr(loader, "next_iter_state", None) or {}
    # The end of an epoch is the same place however the data is split, but its counts are not.
    is_stale = notes.get("shares", sampling.shares()) != sampling.shares()
    if private.saved_workers(position) is None or (is_stale and not private.is_mid_epoch(position)):
        position = {}
    if hasattr(loader, "next_iter_state"):
        loader.next_iter_state = position or None
    private.drop_iterator(loader)

    # The epoch is taken up lazily, because the caller may yet call the sampler's set_epoch.
    in_epoch = private.is_mid_epoch(position) or "skip" in notes
    is_needed = position or in_epoch or notes.get("workers_alive")
    resumption = _Resumption(proxy(loader), notes, in_epoch, on_start, DatasetDraws(loader))
    private.around_next_start(loader, resumption if is_needed else None)


@dataclass
class _Resumption:
    """Makes the first iterator of a restored loader. It is used once."""

    loader: Any
    notes: Notes
    in_epoch: bool
    on_start: Callable[[], None] | None
    draws: DatasetDraws
    _stand_ins: ExitStack = field(default_factory=ExitStack)

    def __call__(self, start: Callable[[], Any]) -> Any:
        self._sampling = Sampling(self.loader)
        self._generators = self._sampling.generators()
        if self.on_start:
            self.on_start()
        start = partial(self.draws.start, self.loader, start, in_epoch=self.in_epoch)
        return self._go_on(start) if self.in_epoch else self._after_an_epoch(start)

    def _after_an_epoch(self, start: Callable[[], Any]) -> Any:
        # Running out a sampler may move it on to another epoch.
        epoch = getattr(self._sampling.innermost, "epoch", None)
        with _undoing(self._generators):
            iterator = start()
            private.end_finished_epoch(iterator)
        if epoch is not None and self._sampling.innermost.epoch != epoch:
            self._sampling.innermost.epoch = epoch
        if self.notes.get("workers_alive"):
            private.begin_again(iterator, self.loader)
        return iterator

    def _go_on(self, start: Callable[[], Any]) -> Any:
        notes, sampling, loader = self.notes, self._sampling, self.loader
        skip, is_stream = notes.get("skip", 0), isinstance(loader.dataset, IterableDataset)
        # torchdata's sampler with replacement draws as it goes, and workers prefetch as soon as
        # the epoch is taken up. Those draws are real ones, so they are not undone.
        draws_on = loader.num_workers and getattr(sampling.innermost, "replacement", False)
        own = [] if draws_on and sampling.restores_itself else self._generators
        # With nothing to fetch ahead, the sampler would begin only after its stand-ins have gone.
        is_lazy = not (is_stream or loader.num_workers or notes.get("reads_ahead"))
        # torchdata counts twice the batches of a stream that it takes up by dropping them.
        given = skip or private.saved_batches(getattr(loader, "next_iter_state", None) or {})
        with self._stand_ins as stand_ins:
            if "order" in notes:
                stand_ins.enter_context(sampling.reordered(notes["order"].tolist()))
            if "last_batch" in notes:
                stand_ins.enter_context(sampling.ending_with(notes["last_batch"]))
            if skip and not (is_stream or is_lazy):
                stand_ins.enter_context(sampling.skipping(skip))
            with _undoing(own), self._watching_order(seeds_workers=True):
                iterator = start()
                for _ in range(skip if is_stream else 0):
                    next(iterator, None)
                if is_lazy:
                    private.pass_over_indices(iterator, skip)
            # Samplers begin lazily, so the stand-ins stay until the first batch is asked for.
            self._stand_ins = stand_ins.pop_all()
        if given:
            private.count_as_given(iterator, given)
        if notes.get("reads_ahead"):
            self._iterator = proxy(iterator)
            private.around_next_batch(iterator, self._fetch_again)
            if not loader.num_workers:
                private.around_next_indices(iterator, self._sample_again)
        else:
            self._remove_stand_ins(iterator)
        return iterator

    def _sample_again(self, next_indices: Callable[[], Any]) -> Any:
        with _undoing(self._generators), self._watching_order(seeds_workers=False):
            return next_indices()

    def _fetch_again(self, next_batch: Callable[[], Any]) -> Any:
        """Fetch the batch that a wrapper had read ahead at the save."""
        try:
            with _undoing(self._generators):
                before = global_states()
                batch = next_batch()
                if not self.loader.num_workers and global_states() != before:
                    warn_of_draws("the dataset draws random numbers, and the batch read ahead")
                return batch
        finally:
            self._remove_stand_ins(self._iterator)

    def _remove_stand_ins(self, iterator: Any) -> None:
        self._stand_ins.close()
        private.reattach_sampler(iterator, self.loader)

    @contextmanager
    def _watching_order(self, *, seeds_workers: bool) -> Iterator[None]:
        """Warn if a sampler or a stream of an unknown kind shuffles anew on its way here."""
        sampling, loader = self._sampling, self.loader
        has_state = hasattr(loader, "state_dict") and hasattr(loader.dataset, "state_dict")
        is_known = sampling.forgets_order or sampling.restores_itself or "order" in self.notes
        if is_known or has_state:
            yield
            return
        own = [generator for generator in self._generators if generator is not loader.generator]
        with _undoing([]):
            if seeds_workers and loader.generator is None:
                torch.empty((), dtype=torch.int64).random_()
            expected = global_states(), _as_bytes(own)
        yield
        if (global_states(), _as_bytes(own)) != expected:
            warn_of_draws("the sampler or the dataset shuffles with no state_dict, and the epoch")


@contextmanager
def _undoing(generators: list[torch.Generator]) -> Iterator[None]:
    """Undo the draws from these generators and from torch's global one."""
    states = [(each, each.get_state()) for each in (torch.default_generator, *generators)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _as_bytes(generators: list[torch.Generator]) -> list[bytes]:
    return [state_of(generator) for generator in generators]


def _samples(loader: Any) -> int | None:
    dataset = loader.dataset
    is_sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    return len(dataset) if is_sized else None


def _world_size() -> int:
    is_joined = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_joined else 1


def _is_resized(notes: Notes) -> bool:
    return bool(notes["ranks"] != _world_size())

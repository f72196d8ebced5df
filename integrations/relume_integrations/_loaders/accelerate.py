"""A loader from `Accelerator.prepare`, stateful or not.

It reads one batch ahead, counts epochs for its sampler, and keeps torch's own random sampler, which
has no state. Its own `state_dict` records none of that, and calls an epoch over at its last batch.
"""

import gc
from functools import partial
from typing import Any
from weakref import proxy

from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    SeedableRandomSampler,
)
from torch.utils.data import BatchSampler

from relume import ContractError, UnsupportedError
from relume.plugin import Branch, Scope, Stage
from relume_torch._framework.epochs import (
    NOTES,
    Notes,
    check_notes,
    check_workers,
    resume,
    take_notes,
)
from relume_torch._framework.sampling import Sampling
from relume_torch._private import loaders as private

_STATEFUL = "DataLoaderConfiguration(use_stateful_dataloader=True)"


def describe_prepared(wrapper: Any) -> Branch:
    prepared = _Prepared(wrapper)
    per_rank: Any = "ask" if prepared.is_share else None
    return Branch(prepared.content, prepared.rebuild, Stage.STATE, replaced=True, per_rank=per_rank)


class _Prepared:
    """One prepared loader, as it is at the moment of a save or restore."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._loader = wrapper, wrapper.base_dataloader
        self._sampling = Sampling(self._loader)
        self._is_stateful = hasattr(self._loader, "state_dict")
        self._is_shard = issubclass(type(wrapper), DataLoaderShard)
        self._is_dispatcher = issubclass(type(wrapper), DataLoaderDispatcher)
        if not (self._is_stateful or self._is_shard):
            raise UnsupportedError(
                f"this prepared loader does not know its position; give the Accelerator {_STATEFUL}"
            )
        self._pending = private.pending_start(self._loader)
        """Set between a restore and the next use."""
        self._has_begun = any(
            each is wrapper for each in wrapper.gradient_state.dataloader_references
        )
        """Whether a pass over it has begun and not ended, though it may have been left."""

    @property
    def is_share(self) -> bool:
        """Whether its position counts only this rank's share of an epoch."""
        return self._sampling.shares() is not None and self._is_in_epoch

    @property
    def _is_in_epoch(self) -> bool:
        return self._has_begun or bool(self._pending and self._pending.in_epoch)

    @property
    def _began_with_another_sampler(self) -> bool:
        """Whether `prepare` started this epoch's workers before it put in its seedable sampler."""
        sampler = self._sampling.innermost
        if not (self._is_stateful and self._loader.num_workers):
            return False
        is_seedable = isinstance(sampler, SeedableRandomSampler)
        return is_seedable and (self._wrapper.iteration == 0 or sampler.generator is None)

    def content(self, scope: Scope) -> dict[str, Any]:
        if scope.restoring:
            self._check(scope)
            return {}
        more = self._notes_on_pass(scope) if self._has_begun else {}
        if private.is_primed(self._loader) and self._loader.num_workers:
            # The workers have been fetching the first epoch ever since `prepare`.
            more = self._notes_on_order(private.running_iterator(self._loader), scope)
        if not self._is_stateful and private.running_iterator(self._loader) is not None:
            more["workers_alive"] = True
        notes = take_notes(self._loader, in_epoch=self._is_in_epoch, order=more.pop("order", None))
        notes |= more | {"epoch": getattr(self._wrapper, "iteration", 0)}
        position = self._position()
        if self._is_dispatcher and self._has_begun and self._wrapper.end_of_dataloader:
            notes["epoch"] += 1
        return {**position, NOTES: notes}

    def rebuild(self, saved: dict[str, Any]) -> object:
        wrapper, position = self._wrapper, dict(saved)
        position.pop("generators", None)
        notes = position.pop(NOTES, {})
        if self._is_stateful:
            self._loader.next_iter_state = None
            wrapper.load_state_dict(position)
            wrapper.dl_state_dict = dict(position)
        if "epoch" in notes:
            wrapper.iteration = notes["epoch"]
        wrapper.end()
        wrapper.reset()
        on_start = partial(_count_epoch, proxy(wrapper)) if notes.get("is_last") else None
        resume(self._loader, notes, on_start)
        return wrapper

    def _position(self) -> dict[str, Any]:
        if not self._is_stateful:
            return {}
        if private.running_iterator(self._loader) is None:
            return dict(self._loader.next_iter_state or {})
        position = dict(self._wrapper.state_dict())
        return private.unfinished(position) if self._has_begun and self._is_shard else position

    def _notes_on_pass(self, scope: Scope) -> Notes:
        wrapper = self._wrapper
        if not self._is_shard:
            self._warn_of_dispatch(scope)
        if wrapper.skip_batches or set(getattr(wrapper, "rng_types", None) or ()) - {"generator"}:
            scope.warn(
                "with skip_batches, or with rng_types other than 'generator', this epoch will not "
                "resume exactly; do without them"
            )
        iterator = private.running_iterator(self._loader) if self._is_stateful else self._iterator()
        if iterator is None:
            scope.warn(
                "the loop over it was left, so its position is lost and this epoch will start "
                f"again; save inside the loop, or give the Accelerator {_STATEFUL}"
            )
            return {}
        is_last = wrapper.end_of_dataloader
        if is_last and not self._is_shard:
            return {}
        notes: Notes = {"reads_ahead": True, "is_last": is_last}
        if not self._is_stateful:
            notes["skip"] = private.batches_given(iterator) - (0 if is_last else 1)
        return notes if is_last else notes | self._notes_on_order(iterator, scope)

    def _warn_of_dispatch(self, scope: Scope) -> None:
        remedy = "give the Accelerator DataLoaderConfiguration(dispatch_batches=False)"
        if self._wrapper.end_of_dataloader:
            scope.warn(f"after a restore it goes straight on to the next epoch; {remedy}")
        elif self._is_dispatcher and self._wrapper.state.num_processes > 1:
            scope.warn(f"it dispatches batches, so this epoch may not resume exactly; {remedy}")

    def _notes_on_order(self, iterator: Any, scope: Scope) -> Notes:
        if not (self._sampling.forgets_order or self._began_with_another_sampler):
            return {}
        if (order := self._sampling.order(iterator)) is not None:
            return {"order": order}
        is_one_left = private.batches_given(iterator) == len(self._loader)
        if is_one_left and (batch := _indices_just_given(iterator)):
            return {"last_batch": [int(index) for index in batch]}
        scope.warn(
            f"its {type(self._sampling.innermost).__name__} has let go of its order, so the rest "
            "of this epoch will not resume exactly; save a few batches earlier, or at its last"
        )
        return {}

    def _iterator(self) -> Any:
        """Find the iterator of a plain loader, which only the running `__iter__` holds."""
        passes = map(private.variables_of, gc.get_referrers(self._wrapper))
        found = [each["dataloader_iter"] for each in passes if "dataloader_iter" in each]
        if len({id(iterator) for iterator in found}) > 1:
            raise UnsupportedError(
                "several passes over it are under way, so it has no one position; drop the other "
                f"iterators, or give the Accelerator {_STATEFUL}"
            )
        return found[0] if found else None

    def _check(self, scope: Scope) -> None:
        saved = scope.saved
        if not isinstance(saved, dict):
            raise ContractError("the target is a data loader, and none was saved there")
        notes, has_position = saved.get(NOTES), private.saved_workers(saved) is not None
        if self._is_stateful:
            check_workers(self._loader, saved)
        if notes is None:
            if not self._is_stateful:
                raise ContractError(f"it holds a loader's state; give the Accelerator {_STATEFUL}")
            if self._sampling.forgets_order or hasattr(self._sampling.innermost, "set_epoch"):
                scope.warn("the checkpoint has the loader's position, but not its epoch or order")
            return
        if notes["in_epoch"] and has_position != self._is_stateful:
            raise ContractError(
                f"it was saved with use_stateful_dataloader={has_position}; use that"
            )
        check_notes(self._loader, notes, scope)


def _count_epoch(wrapper: Any) -> None:
    """Count an epoch that was saved at its last batch. Accelerate does not count an empty pass."""
    wrapper.iteration += 1


def _indices_just_given(iterator: Any) -> list[int] | None:
    """Give the batch at which a batch sampler of torch or Accelerate is suspended."""
    for part in private.sampler_iterators(iterator):
        held = private.variables_of(part)
        sampler: Any = held.get("self")
        if type(sampler) is BatchSampler:
            return held.get("batch")
        if type(sampler) is BatchSamplerShard and not sampler.split_batches:
            is_padded = "cycle_index" in held
            return held.get("batch" if is_padded else "batch_to_yield")
        if sampler is not None:
            break
    return None

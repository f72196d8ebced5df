"""A loader from `Accelerator.prepare`, stateful or not.

It reads one batch ahead, counts epochs for its sampler, and keeps torch's own random sampler, which
has no state. Its own `state_dict` records none of that, and calls an epoch over at its last batch.
"""

from functools import partial
from inspect import getgeneratorlocals
from typing import Any
from weakref import proxy

from accelerate.data_loader import (
    DataLoaderDispatcher,
    DataLoaderShard,
    SeedableRandomSampler,
    get_sampler,
)

from relume import UnsupportedError
from relume.plugin import Branch, Scope, Stage
from relume_integrations._loaders.passes import only_iterator, passes_over
from relume_torch.wrappers import LoaderPosition

_STATEFUL = "give the Accelerator DataLoaderConfiguration(use_stateful_dataloader=True)"
_EPOCH = "_relume_passes"


def describe_prepared(wrapper: Any) -> Branch:
    prepared = _Prepared(wrapper)
    per_rank: Any = "ask" if prepared.is_share else None
    return Branch(prepared.content, prepared.rebuild, Stage.STATE, replaced=True, per_rank=per_rank)


class _Prepared:
    """One prepared loader, as it is at the moment of a save or restore."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._loader = wrapper, wrapper.base_dataloader
        self._position = LoaderPosition(self._loader)
        self._is_stateful = hasattr(self._loader, "state_dict")
        self._is_shard = issubclass(type(wrapper), DataLoaderShard)
        self._is_dispatcher = issubclass(type(wrapper), DataLoaderDispatcher)
        if not (self._is_stateful or self._is_shard):
            raise UnsupportedError(f"this prepared loader does not know its position; {_STATEFUL}")
        self._has_begun = any(
            each is wrapper for each in wrapper.gradient_state.dataloader_references
        )
        """Whether a pass over it has begun and not ended, though it may have been left."""

    @property
    def is_share(self) -> bool:
        """Whether its position counts only this rank's share of an epoch."""
        return self._position.is_split and (self._has_begun or self._position.in_epoch)

    @property
    def _began_with_another_sampler(self) -> bool:
        """Whether `prepare` started this epoch's workers before it put in its seedable sampler."""
        if not (self._is_stateful and self._loader.num_workers):
            return False
        sampler = get_sampler(self._loader)
        is_seedable = isinstance(sampler, SeedableRandomSampler)
        return is_seedable and (self._wrapper.iteration == 0 or sampler.generator is None)

    def content(self, scope: Scope) -> dict[str, Any]:
        if scope.restoring:
            self._position.check(scope)
            return {}
        is_last = self._has_begun and self._wrapper.end_of_dataloader
        iterator = self._iterator_of_pass(scope) if self._has_begun else None
        notes = self._position.notes(
            scope,
            # Only a shard can give the empty rest of an epoch.
            None if is_last and not self._is_shard else iterator,
            reads_ahead=True,
            is_last=is_last,
            keep_order=self._began_with_another_sampler,
        )
        epoch = getattr(self._wrapper, "iteration", 0)
        if is_last and self._is_dispatcher:
            epoch += 1
        return {**self._own_state(), **notes, _EPOCH: epoch}

    def rebuild(self, saved: dict[str, Any]) -> object:
        wrapper = self._wrapper
        if _EPOCH in saved:
            wrapper.iteration = saved.pop(_EPOCH)
        count_epoch = partial(_count_epoch, proxy(wrapper))
        self._position.restore(saved, load=self._load, on_empty_pass=count_epoch)
        wrapper.end()
        wrapper.reset()
        return wrapper

    def _own_state(self) -> dict[str, Any]:
        if not self._is_stateful:
            return {}
        if self._position.iterator is None:
            return dict(self._loader.next_iter_state or {})
        state = dict(self._wrapper.state_dict())
        if self._has_begun and self._is_shard:
            state["_iterator_finished"] = False
        return state

    def _load(self, state: dict[str, Any]) -> None:
        self._wrapper.load_state_dict(state)
        self._wrapper.dl_state_dict = dict(state)

    def _iterator_of_pass(self, scope: Scope) -> Any:
        """Give the iterator of the pass that has begun, and warn if it cannot be taken up."""
        wrapper = self._wrapper
        if not self._is_shard:
            self._warn_of_dispatch(scope)
        if wrapper.skip_batches or set(getattr(wrapper, "rng_types", None) or ()) - {"generator"}:
            scope.warn(
                "with skip_batches, or with rng_types other than 'generator', this epoch will not "
                "resume exactly; do without them"
            )
        iterator = self._position.iterator if self._is_stateful else self._plain_iterator()
        if iterator is None:
            scope.warn(
                "the loop over it was left, so its position is lost and this epoch will start "
                f"again; save inside the loop, or {_STATEFUL}"
            )
        return iterator

    def _warn_of_dispatch(self, scope: Scope) -> None:
        remedy = "give the Accelerator DataLoaderConfiguration(dispatch_batches=False)"
        if self._wrapper.end_of_dataloader:
            scope.warn(f"after a restore it goes straight on to the next epoch; {remedy}")
        elif self._is_dispatcher and self._wrapper.state.num_processes > 1:
            scope.warn(f"it dispatches batches, so this epoch may not resume exactly; {remedy}")

    def _plain_iterator(self) -> Any:
        frames = map(getgeneratorlocals, passes_over(self._wrapper))
        found = [frame["dataloader_iter"] for frame in frames if "dataloader_iter" in frame]
        return only_iterator(found, _STATEFUL)


def _count_epoch(wrapper: Any) -> None:
    """Count an epoch that was saved at its last batch. Accelerate does not count an empty pass."""
    wrapper.iteration += 1

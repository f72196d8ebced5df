"""A loader from `Fabric.setup_dataloaders`, which counts epochs for the sampler of the one inside.

A stateful one is stored as that loader is, so either restores from the other. Fabric has no public
way to the loader, the count or the iterator, so this module uses three private names.
"""

import gc
from dataclasses import replace
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from relume import UnsupportedError
from relume.plugin import Branch, Scope, Stage, describe
from relume_integrations._loaders.passes import only_iterator, passes_over
from relume_torch.wrappers import LoaderPosition

_PRIVATE = ("_dataloader", "_num_iter_calls")
_PASSES = "_relume_passes"
"""The count from which the next pass starts. Taking up an epoch is one more pass."""


def describe_set_up(wrapper: Any) -> Branch:
    if missing := [name for name in _PRIVATE if name not in vars(wrapper)]:
        raise UnsupportedError(
            f"the loaders of this version of Fabric have no {missing[0]}; install relume[lightning]"
        )
    loader = wrapper._dataloader
    if hasattr(loader, "next_iter_state"):
        return _describe_stateful(wrapper, loader)
    if hasattr(loader, "state_dict"):
        raise UnsupportedError("Fabric's wrapper hides its state_dict; save the loader inside")
    return _describe_plain(wrapper, LoaderPosition(loader))


def _describe_stateful(wrapper: Any, loader: Any) -> Branch:
    inner, position = describe(loader), LoaderPosition(loader)
    assert isinstance(inner, Branch)

    def content(scope: Scope) -> object:
        state: Any = inner.content(scope)
        if not scope.restoring:
            has_begun = position.iterator is not None and position.in_epoch
            return {**state, _PASSES: _next_pass(wrapper, has_begun=has_begun)}
        if _PASSES not in scope.saved and hasattr(loader.sampler, "set_epoch"):
            scope.warn(
                "the checkpoint does not say which epoch Fabric had reached, so the sampler may "
                "repeat an earlier order; save the loader that setup_dataloaders gave"
            )
        return state

    def rebuild(state: dict[str, Any]) -> object:
        wrapper._num_iter_calls = state.pop(_PASSES, wrapper._num_iter_calls)
        inner.rebuild(state)
        return wrapper

    return replace(inner, content=content, rebuild=rebuild)


def _describe_plain(wrapper: Any, position: LoaderPosition) -> Branch:
    """Describe a loader that does not know its position, by the loop that is running over it."""
    held = gc.get_referents(*passes_over(wrapper))
    iterators = [part for part in held if isinstance(part, _BaseDataLoaderIter)]
    iterator = only_iterator(iterators, "give Fabric torchdata's StatefulDataLoader")
    has_begun = iterator is not None

    def content(scope: Scope) -> object:
        if scope.restoring:
            position.check(scope)
            return {}
        return position.notes(scope, iterator) | {_PASSES: _next_pass(wrapper, has_begun=has_begun)}

    def rebuild(state: dict[str, Any]) -> object:
        wrapper._num_iter_calls = state.pop(_PASSES, wrapper._num_iter_calls)
        position.restore(state)
        return wrapper

    per_rank: Any = "ask" if position.is_split and (has_begun or position.in_epoch) else None
    return Branch(content, rebuild, Stage.STATE, replaced=True, per_rank=per_rank)


def _next_pass(wrapper: Any, *, has_begun: bool) -> int:
    passes = int(wrapper._num_iter_calls)
    return max(0, passes - 1) if has_begun else passes

"""A loader from `Fabric.setup_dataloaders`, which counts epochs for the sampler of the one inside.

A stateful one is stored as that loader is, so either restores from the other. Fabric has no public
way to either the loader or the count, so this module uses two private attributes.
"""

import gc
from dataclasses import replace
from typing import Any

from relume import ContractError, UnsupportedError
from relume.plugin import Branch, Scope, Stage
from relume_torch._framework.epochs import NOTES, Notes, check_notes, resume, take_notes
from relume_torch._framework.loaders import describe_loader, is_stateful_loader
from relume_torch._framework.sampling import Sampling
from relume_torch._private import loaders as private


def loader_in(wrapper: Any) -> Any:
    return wrapper._dataloader


def describe_set_up(wrapper: Any) -> Branch:
    loader = loader_in(wrapper)
    if not is_stateful_loader(loader):
        return _describe_plain(wrapper)
    inner = describe_loader(loader)

    def content(scope: Scope) -> object:
        state: Any = inner.content(scope)
        if not scope.restoring:
            state[NOTES]["epoch"] = _next_epoch(wrapper)
        elif "epoch" not in scope.saved.get(NOTES, {}) and hasattr(loader.sampler, "set_epoch"):
            scope.warn(
                "the checkpoint does not say which epoch Fabric had reached, so the sampler may "
                "repeat an earlier order; save the loader that setup_dataloaders gave"
            )
        return state

    def rebuild(state: dict[str, Any]) -> object:
        wrapper._num_iter_calls = state.get(NOTES, {}).get("epoch", wrapper._num_iter_calls)
        inner.rebuild(state)
        return wrapper

    return replace(inner, content=content, rebuild=rebuild)


def _describe_plain(wrapper: Any) -> Branch:
    """Describe a loader that does not know its position, by the loop that is running over it."""
    loader = loader_in(wrapper)
    if hasattr(loader, "state_dict"):
        raise UnsupportedError("Fabric's wrapper hides its state_dict; save the loader inside")
    iterator, pending = _running_iterator(wrapper), private.pending_start(loader)
    in_epoch = iterator is not None or bool(pending and pending.in_epoch)

    def content(scope: Scope) -> object:
        if scope.restoring:
            saved = scope.saved if isinstance(scope.saved, dict) else {}
            if NOTES not in saved or private.saved_workers(saved) is not None:
                raise ContractError("no plain DataLoader was saved there; build it the same")
            check_notes(loader, saved[NOTES], scope)
            return {}
        more: Notes = {"epoch": wrapper._num_iter_calls}
        if iterator is not None:
            more = {"epoch": more["epoch"] - 1, "skip": private.batches_given(iterator)}
        if private.running_iterator(loader) is not None:
            more["workers_alive"] = True
        order = None if iterator is None else _order(loader, iterator, scope)
        return {NOTES: take_notes(loader, in_epoch=in_epoch, order=order) | more}

    def rebuild(state: dict[str, Any]) -> object:
        wrapper._num_iter_calls = state[NOTES]["epoch"]
        resume(loader, state[NOTES])
        return wrapper

    per_rank: Any = "ask" if in_epoch and Sampling(loader).shares() else None
    return Branch(content, rebuild, Stage.STATE, replaced=True, per_rank=per_rank)


def _running_iterator(wrapper: Any) -> Any:
    """Find the iterator of a plain loader, which only the running `__iter__` holds."""
    passes = [each for each in gc.get_referrers(wrapper) if private.variables_of(each)]
    found = [*filter(private.is_loader_iterator, gc.get_referents(*passes))]
    if len({id(iterator) for iterator in found}) > 1:
        raise UnsupportedError(
            "several passes over it are under way, so it has no one position; drop the other "
            "iterators, or give Fabric torchdata's StatefulDataLoader"
        )
    return found[0] if found else None


def _order(loader: Any, iterator: Any, scope: Scope) -> list[Any] | None:
    sampling = Sampling(loader)
    if not sampling.forgets_order:
        return None
    order = sampling.listed_order() or sampling.order(iterator)
    if order is None and private.batches_given(iterator) < len(loader):
        scope.warn(
            f"its {type(sampling.innermost).__name__} has let go of its order, so the rest of this "
            "epoch will not resume exactly; give Fabric torchdata's StatefulDataLoader"
        )
    return order


def _next_epoch(wrapper: Any) -> int:
    """Give the count from which the next pass starts. Taking up an epoch is one more pass."""
    loader, passes = loader_in(wrapper), int(wrapper._num_iter_calls)
    has_begun = private.running_iterator(loader) is not None and not private.is_primed(loader)
    return max(0, passes - 1) if has_begun and private.is_in_epoch(loader) else passes

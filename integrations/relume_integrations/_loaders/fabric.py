"""A loader from `Fabric.setup_dataloaders`, which counts epochs for the sampler of the one inside.

It is stored as that loader is, so either restores from the other. Fabric has no public way to
either the loader or the count, so this module uses two private attributes.
"""

from dataclasses import replace
from typing import Any

from relume import UnsupportedError
from relume.plugin import Branch, Scope
from relume_torch._framework.epochs import NOTES
from relume_torch._framework.loaders import describe_loader, is_stateful_loader
from relume_torch._private import loaders as private


def loader_in(wrapper: Any) -> Any:
    return wrapper._dataloader


def describe_set_up(wrapper: Any) -> Branch:
    loader = loader_in(wrapper)
    if not is_stateful_loader(loader):
        raise UnsupportedError(
            "a DataLoader does not know its position; give Fabric torchdata's StatefulDataLoader"
        )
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


def _next_epoch(wrapper: Any) -> int:
    """Give the count from which the next pass starts. Taking up an epoch is one more pass."""
    loader, passes = loader_in(wrapper), int(wrapper._num_iter_calls)
    has_begun = private.running_iterator(loader) is not None and not private.is_primed(loader)
    return max(0, passes - 1) if has_begun and private.is_in_epoch(loader) else passes

"""torchdata's StatefulDataLoader, whose start of an epoch draws random numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from relume import ContractError
from relume.plugin import Branch, Scope, Stage
from relume_torch._private.loaders import (
    around_next_start,
    end_finished_epoch,
    loader_position,
    saved_workers,
)

_FORGETFUL = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)

_GeneratorStates = list[tuple[torch.Generator, torch.Tensor]]


def describe_loader(loader: Any) -> Branch:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    candidates = loader.generator, getattr(sampler, "generator", None)
    generators = [found for found in candidates if isinstance(found, torch.Generator)]

    def content(scope: Scope) -> dict[str, object]:
        states = [generator.get_state() for generator in generators]
        position = loader_position(loader)
        if scope.restoring:
            _check_loader(scope.saved, loader, len(states))
        elif position and type(sampler) in _FORGETFUL:
            scope.warn(
                f"a {type(sampler).__name__} of torch.utils.data forgets its order, so this epoch "
                "will not resume exactly; use shuffle=True, or a sampler with a state_dict"
            )
        return {**position, "generators": states}

    def rebuild(state: dict[str, Any]) -> object:
        position = dict(state)
        pairs = list(zip(generators, position.pop("generators", ()), strict=False))
        _set_states(pairs)
        loader.load_state_dict(position)
        loader.next_iter_state = position or None
        # A sampler with replacement draws as it goes, and workers prefetch as soon as the epoch
        # is taken up. Those draws are real ones, so they are not undone.
        if loader.num_workers and getattr(sampler, "replacement", False):
            pairs = []
        # The epoch is taken up lazily, because the caller may yet call the sampler's set_epoch.
        around_next_start(loader, partial(_resume_epoch, pairs) if position else None)
        return loader

    return Branch(content, rebuild, Stage.STATE, replaced=True)


def _resume_epoch(pairs: _GeneratorStates, start: Callable[[], Any]) -> Any:
    """Go on with an epoch, and undo the draws that the unbroken run made when it began."""
    with torch.random.fork_rng(devices=()):
        iterator = start()
        end_finished_epoch(iterator)
    _set_states(pairs)
    return iterator


def _set_states(pairs: _GeneratorStates) -> None:
    for generator, state in pairs:
        generator.set_state(state.cpu())


def _check_loader(saved: object, loader: Any, generators: int) -> None:
    if not isinstance(saved, dict):
        raise ContractError("the target is a data loader, and none was saved there")
    if "generators" in saved and len(saved["generators"]) != generators:
        raise ContractError("it was saved with another shuffle= or generator=; build it the same")
    workers = saved_workers(saved)
    if workers not in (None, loader.num_workers):
        raise ContractError(
            f"it was saved with {workers} workers, and has {loader.num_workers}; use as many"
        )

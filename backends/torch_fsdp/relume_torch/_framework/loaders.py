"""torchdata's StatefulDataLoader, by itself or inside an object that saves its state."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch

from relume import ContractError
from relume.plugin import Branch, Scope, Stage
from relume_torch._framework.classes import is_instance
from relume_torch._framework.epochs import (
    NOTES,
    Notes,
    check_notes,
    check_workers,
    resume,
    take_notes,
)
from relume_torch._framework.own_state import describe_own_state, has_own_state
from relume_torch._framework.sampling import Sampling
from relume_torch._private import loaders as private

_WHOLE = "_relume_state"
"""The key of an object's own state where that is no dict, and so has no room for notes."""
_WRAPPER_DEPTH = 3
_ITEMS_SEARCHED = 256
"""A longer container holds data, and not loaders."""


def is_stateful_loader(value: object) -> bool:
    # A wrapper may claim the class of the loader that it holds, without having its attributes.
    is_claimed = is_instance(value, "torchdata.stateful_dataloader", "StatefulDataLoader")
    return is_claimed and "next_iter_state" in vars(value)


def describe_loader(loader: Any) -> Branch:
    """Describe a StatefulDataLoader. A subclass's own `state_dict` and its load are called."""
    first_generators = Sampling(loader).first_generators()

    def content(scope: Scope) -> dict[str, object]:
        state = _as_dict(_own_state(loader.state_dict, [loader]))
        states = [generator.get_state() for generator in first_generators]
        if scope.restoring:
            _check_loader(loader, scope, len(states))
            return {**state, "generators": states}
        return {**state, "generators": states, NOTES: _notes(loader, scope)}

    def rebuild(saved: dict[str, Any]) -> object:
        state = dict(saved)
        old_notes = {"generators": state.pop("generators", [])}
        notes = state.pop(NOTES, old_notes)
        loader.next_iter_state = None
        loader.load_state_dict(state.get(_WHOLE, state))
        resume(loader, notes)
        return loader

    return Branch(content, rebuild, Stage.STATE, replaced=True, per_rank=_per_rank([loader]))


def describe_loader_wrapper(wrapper: Any) -> Branch | None:
    """Describe an object whose `state_dict` may ask loaders that it holds, or give None."""
    if not has_own_state(wrapper):
        return None
    loaders = dict(_loaders_in(wrapper, "", _WRAPPER_DEPTH))
    if not loaders:
        return None
    plain = describe_own_state(wrapper)

    def content(scope: Scope) -> object:
        with _recording_calls(loaders) as asked:
            state = _own_state(partial(plain.content, scope), loaders.values())
        if scope.restoring:
            saved = scope.saved.get(NOTES, {}) if isinstance(scope.saved, dict) else {}
            for name in saved.keys() & loaders.keys():
                check_notes(loaders[name], saved[name], scope)
            return _as_dict(state) if saved else state
        # A wrapper that does not ask a loader keeps count in a way of its own.
        notes = {name: _notes(loaders[name], scope) for name in asked}
        for name in loaders.keys() - notes.keys():
            if private.is_in_epoch(loaders[name]) and Sampling(loaders[name]).forgets_order:
                scope.warn(
                    f"the order of the loader at its attribute {name} is not saved; make that "
                    "loader an item of its own"
                )
        return {**_as_dict(state), NOTES: notes} if notes else state

    def rebuild(state: Any) -> object:
        notes = {}
        if isinstance(state, dict) and NOTES in state:
            notes = state.pop(NOTES)
            state = state.get(_WHOLE, state)
        for name in notes.keys() & loaders.keys():
            loaders[name].next_iter_state = None
        restored = plain.rebuild(state)
        for name, loader in loaders.items():
            # A wrapper that has begun the epoch as it loaded needs no more help.
            is_waiting = private.running_iterator(loader) is None
            if is_waiting and (name in notes or loader.next_iter_state):
                resume(loader, notes.get(name, {}))
        return restored

    return replace(plain, content=content, rebuild=rebuild, per_rank=_per_rank(loaders.values()))


def _per_rank(loaders: Iterable[Any]) -> Literal["ask"] | None:
    # Each rank counts its own share, so equal counts are still not a position in the whole.
    is_share = any(Sampling(each).shares() and private.is_in_epoch(each) for each in loaders)
    return "ask" if is_share else None


def _own_state(state_dict: Callable[[], Any], loaders: Iterable[Any]) -> Any:
    """Call `state_dict`, and leave each loader that has no epoch under way without one."""
    try:
        with ExitStack() as stack:
            for loader in loaders:
                stack.enter_context(private.without_starting(loader))
            return state_dict()
    except KeyError:
        # It reads the position that it gets, so it needs a real one.
        with torch.random.fork_rng(devices=()):
            return state_dict()


def _as_dict(state: Any) -> dict[str, Any]:
    return state if isinstance(state, dict) else {_WHOLE: state}


def _notes(loader: Any, scope: Scope) -> Notes:
    sampling, in_epoch = Sampling(loader), private.is_in_epoch(loader)
    iterator = private.running_iterator(loader)
    order = None
    if in_epoch and iterator is not None and sampling.forgets_order:
        order = sampling.listed_order()
        if order is None:
            scope.warn(
                f"a {type(sampling.innermost).__name__} forgets its order here, so this epoch "
                "will not resume exactly; use shuffle=True, or a sampler with a state_dict"
            )
    if in_epoch and loader.num_workers > 1 and not getattr(loader, "in_order", True):
        scope.warn("with in_order=False this epoch will not resume exactly; leave it True")
    return take_notes(loader, in_epoch=in_epoch, order=order)


def _check_loader(loader: Any, scope: Scope, generators: int) -> None:
    saved = scope.saved
    if not isinstance(saved, dict):
        raise ContractError("the target is a data loader, and none was saved there")
    if NOTES in saved:
        check_notes(loader, saved[NOTES], scope)
    elif "generators" in saved and len(saved["generators"]) != generators:
        raise ContractError("it was saved with another shuffle= or generator=; build it the same")
    # A subclass may keep the position under a key of its own.
    for position in (saved, *saved.values()):
        if isinstance(position, dict):
            check_workers(loader, position)


def _loaders_in(holder: object, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Find loaders among an object's attributes, and in its wrappers and short containers."""
    held: Iterable[tuple[Any, Any]] = getattr(holder, "__dict__", {}).items()
    if isinstance(holder, dict | list | tuple):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        held = islice(items, _ITEMS_SEARCHED)
    for name, value in held:
        if is_stateful_loader(value):
            yield f"{prefix}{name}", value
        elif depth > 1 and hasattr(type(value), "__iter__"):
            yield from _loaders_in(value, f"{prefix}{name}.", depth - 1)


@contextmanager
def _recording_calls(loaders: dict[str, Any]) -> Iterator[list[str]]:
    """Give a list that gains the name of each loader whose `state_dict` is called."""
    asked: list[str] = []

    def record(name: str, loader: Any) -> None:
        method = loader.state_dict

        def state_dict() -> Any:
            asked.append(name)
            return method()

        loader.state_dict = state_dict

    for name, loader in loaders.items():
        record(name, loader)
    try:
        yield asked
    finally:
        for loader in loaders.values():
            vars(loader).pop("state_dict", None)

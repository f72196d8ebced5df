"""The private attributes of torchdata's `StatefulDataLoader`."""

import weakref
from collections.abc import Callable
from typing import Any


def loader_position(loader: Any) -> dict[str, Any]:
    """Give a StatefulDataLoader's state. Its own `state_dict` would start an epoch to have one."""
    if loader._iterator is None:
        return dict(loader.next_iter_state or {})
    return dict(loader.state_dict())


def around_next_start(loader: Any, wrap: Callable[[Callable[[], Any]], Any] | None) -> None:
    """Have `wrap(start)` make the loader's next iterator, just once. None cancels that."""
    loader.__dict__.pop("_get_iterator", None)
    if wrap is not None:
        reference = weakref.ref(loader)

        def start_once() -> Any:
            loader: Any = reference()
            del loader._get_iterator
            return wrap(loader._get_iterator)

        loader._get_iterator = start_once


def end_finished_epoch(iterator: Any) -> None:
    """Run out the sampler of an epoch that was saved at its end.

    A sampler takes up its saved position when it is first asked for an index. If that were in the
    next epoch, it would skip all of that epoch.
    """
    if iterator._finished:
        next(iterator._sampler_iter, None)


def saved_workers(position: dict[str, Any]) -> int | None:
    """Give the number of workers in a StatefulDataLoader's state, if it had started."""
    if "_snapshot" in position:
        return len(position["_snapshot"]["_worker_snapshots"])
    return 0 if "_num_yielded" in position else None

"""Opens the checkpoints that commands read, and writes what they make without harming either."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

import relume
from relume import Checkpoint, Leaf
from relume.plugin import Location
from relume_tools import _terminal as terminal
from relume_tools._arrays import cast, is_floating, passed_through
from relume_tools._items import holds_weights
from relume_tools._trees import leaves, rewrite

PathLike = str | os.PathLike[str]


def open_newest(path: PathLike, *, trust: bool) -> Checkpoint:
    """Open a checkpoint, or the newest one of a run."""
    try:
        return relume.open(path, trust=trust)
    except relume.NotFoundError:
        run = relume.Run(path)
        if not (steps := run.steps()):
            raise
    return relume.open(run.path(steps[-1]), trust=trust)


def _real(path: PathLike) -> str:
    location = Location(path)
    return (str(location) if location.fs else os.path.realpath(location.path)).replace(os.sep, "/")


def keep_apart(destination: PathLike, *others: PathLike) -> None:
    """Refuse an output that is, holds or is inside something else that the command uses."""
    for other in others:
        shorter, longer = sorted([_real(destination) + "/", _real(other) + "/"], key=len)
        if longer.startswith(shorter):
            raise relume.ExistsError(
                f"writing {os.fspath(destination)} would change {os.fspath(other)}; "
                "choose another path for the output"
            )


def with_dtype(tree: Any, dtype: Any) -> Any:
    """Cast the floating-point weights. Optimizers, generators and counters stay as they are."""
    if dtype is None:
        return tree
    is_weight = holds_weights(tree)

    def convert(keys: Any, leaf: Any) -> Any:
        if not (isinstance(leaf, Leaf) and is_floating(leaf.dtype) and is_weight(keys, leaf)):
            return leaf
        return leaf if leaf.omitted else cast(leaf, dtype)

    return rewrite(tree, convert)


def stored_bytes(tree: Any) -> int:
    found = [leaf for leaf in leaves(tree).values() if leaf.array and not leaf.omitted]
    return sum({storage_of(leaf): leaf.nbytes for leaf in found}.values())


def storage_of(leaf: Leaf) -> object:
    """Give something that is equal for tied leaves, and for no others."""
    return id(leaf) if leaf.array is None or leaf.array.storage is None else leaf.array.storage


def batches(named: dict[str, Leaf], limit: int) -> Iterator[dict[str, Leaf]]:
    """Divide leaves, in order, into groups of at most so many bytes, or of one larger leaf."""
    batch: dict[str, Leaf] = {}
    nbytes = 0
    for name, leaf in named.items():
        if batch and nbytes + leaf.nbytes > limit:
            yield batch
            batch, nbytes = {}, 0
        batch[name] = leaf
        nbytes += leaf.nbytes
    yield batch


def metered(tree: Any, advance: Callable[[int], None]) -> Any:
    """Have each leaf report the bytes that are read from it, until all have been read once."""

    def meter(keys: Any, leaf: Any) -> Any:
        if not isinstance(leaf, Leaf) or leaf.omitted:
            return leaf
        unread = leaf.nbytes

        def count(values: NDArray[Any]) -> NDArray[Any]:
            nonlocal unread
            advance(max(0, min(unread, values.nbytes)))
            unread -= values.nbytes
            return values

        return passed_through(leaf, leaf.dtype, count)

    return rewrite(tree, meter)


def write(
    path: str,
    tree: Any,
    *,
    format: str | None,
    overwrite: bool,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    with terminal.progress("Writing", stored_bytes(tree)) as advance:
        state = metered(tree, advance)
        relume.save(path, state, format=format, metadata=metadata, overwrite=overwrite, group=False)
    announce(path, tree, Location(path).size() or stored_bytes(tree))


def announce(path: str, tree: Any, nbytes: int, tail: str = "") -> None:
    arrays = terminal.plural(len(leaves(tree)), "array")
    terminal.say(f"Wrote {terminal.place(path)}: {arrays}, {terminal.size(nbytes)}{tail}.")

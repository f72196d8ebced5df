"""Turns torch code that only rearranges values into `Source`s, by running it on meta tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from relume import Leaf, Source

_SOURCE, _LEAF = "_relume_source", "_relume_leaf"
_KEEPING = {"contiguous", "clone", "detach", "to"}
_RESHAPING = {"reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze"}
_JOINING = {"stack": Source.stack, "cat": Source.concatenate}


def stand_in(leaf: Leaf) -> torch.Tensor:
    """Give a tensor with no data, which `Tracing` follows."""
    tensor = torch.empty(leaf.shape, device="meta")
    vars(tensor).update({_SOURCE: Source(leaf.path), _LEAF: leaf})
    return tensor


def source_of(tensor: object) -> Source | None:
    """Give None if a step did more than rearrange the values of stand-ins."""
    return getattr(tensor, _SOURCE, None)


def first_leaf_of(tensor: torch.Tensor) -> Leaf:
    """Give the first leaf that a tensor's `Source` reads."""
    leaf: Leaf = vars(tensor)[_LEAF]
    return leaf


class Tracing(TorchFunctionMode):
    """While it is entered, each result of an operation on stand-ins knows its `Source`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        changed = args[0] if func.__name__ == "__setitem__" else result
        parts = changed if isinstance(changed, tuple | list) else [changed]
        if outputs := [part for part in parts if isinstance(part, torch.Tensor)]:
            sources = [*_sources(func.__name__, outputs, *args, **(kwargs or {}))] if args else []
            for output in outputs:
                vars(output)[_SOURCE] = None
            for output, source in zip(outputs, sources, strict=False):
                first = args[0][0] if func.__name__ in _JOINING else args[0]
                vars(output).update({_SOURCE: source, _LEAF: first_leaf_of(first)})
        return result


def _sources(
    name: str, outputs: list[torch.Tensor], first: Any, /, *rest: Any, **named: Any
) -> Iterator[Source]:
    """Give one for each output, or none at all."""

    def axis(position: int, keyword: str = "dim") -> int:
        return int(rest[position] if position < len(rest) else named.get(keyword, 0))

    if name in _JOINING:
        inputs = [source for source in map(source_of, first) if source]
        if len(inputs) == len(first):
            yield _JOINING[name](inputs, axis(0))
    elif (source := source_of(first)) is None:
        return
    elif name in _KEEPING:
        yield source
    elif name in _RESHAPING and outputs[0].dtype == first.dtype:
        yield source.reshape(outputs[0].shape)
    elif name == "transpose":
        order, one, other = [*range(first.ndim)], axis(0, "dim0"), axis(1, "dim1")
        order[one], order[other] = order[other], order[one]
        yield source.transpose(order)
    elif name == "__getitem__" and _is_basic(rest[0]):
        yield source[rest[0]]
    elif name == "unbind":
        before = [slice(None)] * (axis(0) % first.ndim)
        yield from (source[*before, index] for index in range(len(outputs)))
    elif name in ("chunk", "split"):
        before, start = [slice(None)] * (axis(1) % first.ndim), 0
        for output in outputs:
            stop = start + output.shape[len(before)]
            yield source[*before, start:stop]
            start = stop


def _is_basic(key: object) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    return all(type(item) in (int, slice) or item is None or item is ... for item in items)

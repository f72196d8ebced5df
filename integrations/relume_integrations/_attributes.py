"""Notices the state that a trainer's callbacks keep in plain attributes, which nothing saves.

Restoring those unasked would also bring back what belongs to one process, such as a count of its
own steps. So a save notes a digest of each that training has changed, and a resume names those
that have not come back.
"""

import time
import zlib
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from enum import Enum
from inspect import unwrap
from io import IOBase
from itertools import islice
from numbers import Number
from types import CodeType
from typing import Any
from uuid import uuid4

import numpy as np
import torch

from relume_integrations._draws import is_generator, take_draws

_LIBRARIES = ("lightning", "transformers", "trl", "peft", "relume_integrations")
"""Their callbacks save what they need, or only report."""
_CLOCKS = (time.time, time.perf_counter, time.monotonic)
_NOTHING = zlib.crc32(b"None")
"""The digest of None, of what cannot be looked into, and of an attribute that is not set."""
_DEPTH = 6
_ITEMS_READ = 1 << 10
_ELEMENTS_READ = 1 << 20
"""A callback may hold a whole dataset, so of more than these only an even spread is read."""

Digests = dict[str, int]


class Attributes:
    """Owns the digests that the attributes of one trainer's callbacks had as training began."""

    def __init__(self, trainer: object) -> None:
        self._trainer = trainer
        self._model: torch.nn.Module | None = None
        self._callbacks: dict[str, Any] = {}
        self._clocks_at_start = [clock() for clock in _CLOCKS]
        self._first: Digests = {}
        self._known: set[str] = set()
        """Those that had changed before a resume, and may change no more."""

    def begin(self, callbacks: Iterable[Any], model: torch.nn.Module) -> None:
        """Call this after the hooks for the start of training. Only the first call counts."""
        if self._model is None:
            self._model, self._callbacks = model, dict(_labelled(callbacks))
            self._first = self._digests()

    def changed(self) -> Digests:
        """Give the digests to save. An attribute that has not changed is a setting."""
        return {
            name: digest
            for name, digest in self._digests().items()
            if digest != self._first.get(name, _NOTHING) or name in self._known
        }

    def lost(self, saved: Digests) -> str:
        """Say which are not as `changed` found them, in the callbacks that are here, if any."""
        now, self._known = self._digests(), set(saved)
        names = [
            name
            for name, digest in saved.items()
            if name.rpartition(".")[0] in self._callbacks and now.get(name, _NOTHING) != digest
        ]
        return f"{names!a} changed in training, and did not come back" if names else ""

    def _digests(self) -> Digests:
        if self._model is None or not self._callbacks:
            return {}
        # A callback may merely refer to these, which are saved.
        saved = (self._trainer, *self._model.parameters(), *self._model.buffers())
        elsewhere = set(map(id, saved))
        digests = {}
        for label, callback in self._callbacks.items():
            used = _names_used_by(type(callback))
            summary = _Summary(_package_of(type(callback)), elsewhere)
            for name, value in list(vars(callback).items()):
                if name in used and not self._is_time(value):
                    digests[f"{label}.{name}"] = zlib.crc32(ascii(summary.of(value)).encode())
        return digests

    def _is_time(self, value: object) -> bool:
        """Say whether a value is a reading of a clock since training began."""
        if type(value) is not float:
            return False
        pairs = zip(self._clocks_at_start, _CLOCKS, strict=True)
        return any(start <= value <= clock() for start, clock in pairs)


class _Summary:
    """Reduces values to plain ones that are the same in every process. It owns no value."""

    def __init__(self, package: str, elsewhere: set[int]) -> None:
        self._package, self._elsewhere = package, elsewhere

    def of(self, value: Any, depth: int = _DEPTH) -> object:
        if isinstance(value, str | bytes | Number | Enum | None):
            return value
        if id(value) in self._elsewhere or not depth:
            return None
        if isinstance(value, np.ndarray | np.generic):
            return None if value.dtype.hasobject else _checksum(np.asarray(value))
        if isinstance(value, torch.Tensor):
            return _checksum_of_tensor(value)
        if isinstance(value, dict):
            return len(value), [self.of(item, depth) for item in _spread(value.items())]
        if isinstance(value, set | frozenset):
            return sorted(ascii(self.of(part, depth - 1)) for part in value)
        if isinstance(value, list | tuple | deque):
            return len(value), [self.of(part, depth - 1) for part in _spread(value)]
        return self.of(self._content_of(value), depth - 1)

    def _content_of(self, value: Any) -> object:
        """Another library's object, such as a file or a logger, is set up anew at each start."""
        if is_generator(value):
            return take_draws({"": value})
        if isinstance(value, Iterator) and not isinstance(value, IOBase):
            # Nothing shows how far it has come, so it never counts as the same.
            return uuid4().int
        if isinstance(value, torch.nn.Module):
            tensors = (*value.parameters(), *value.buffers())
            return [tensor for tensor in tensors if id(tensor) not in self._elsewhere] or None
        if _package_of(type(value)) in (self._package, "__main__", "types", "argparse"):
            return getattr(value, "__dict__", None)
        return None


def _spread(items: Collection[Any]) -> list[Any]:
    return list(islice(items, 0, None, len(items) // _ITEMS_READ + 1))


def _checksum(array: np.ndarray[Any, Any]) -> int:
    return zlib.crc32(array.flat[:: array.size // _ELEMENTS_READ + 1].tobytes())


def _checksum_of_tensor(tensor: Any) -> int | None:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout is not torch.strided:
        return None
    if local.is_meta or local.is_nested or local.is_quantized:
        return None
    spread = local.detach().flatten()[:: local.numel() // _ELEMENTS_READ + 1]
    copy = torch.empty(spread.shape, dtype=spread.dtype, device="cpu").copy_(spread)
    return zlib.crc32(copy.view(torch.uint8).numpy().data)


def _labelled(callbacks: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    counts: Counter[str] = Counter()
    for callback in callbacks:
        if _names_used_by(type(callback)):
            name = type(callback).__name__
            yield f"{name}[{counts[name]}]" if counts[name] else name, callback
            counts[name] += 1


def _names_used_by(kind: type) -> set[str]:
    """Give the names in the user's own methods. A stock base class answers for its attributes."""
    own = [base for base in kind.__mro__ if _package_of(base) not in _LIBRARIES]
    members = (part for base in own for part in vars(base).values())
    codes = [getattr(unwrap(member), "__code__", None) for member in members if callable(member)]
    names: set[str] = set()
    for code in codes:
        if isinstance(code, CodeType):
            names.update(code.co_names)
            codes += code.co_consts
    return names


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]

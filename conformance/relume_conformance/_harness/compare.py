"""How the suite judges. Nothing here is an `assert`, so `python -O` changes no verdict."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

import relume
from relume_conformance._harness.errors import Difference, Failure

T = TypeVar("T")

_SLICE = 1 << 14


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failure(problem)


@contextmanager
def refused(kind: type[Exception], request: str, *mentions: str) -> Iterator[None]:
    """Require an error of this kind, whose message has each of the mentions."""
    try:
        yield
    except kind as error:
        for text in mentions:
            require(text in str(error), f"the refusal of {request} does not name {text}: {error}")
        if isinstance(error, relume.ContractError | relume.UnsupportedError):
            require(not error.modified, f"{request} was refused after the target had changed")
    except Exception as error:
        raise Failure(f"{request} must raise {kind.__name__}, and raised {error!r}") from error
    else:
        raise Failure(f"{request} must raise {kind.__name__}, and raised nothing")


def unless_told(call: Callable[[], T]) -> T | None:
    """Give what a save or restore gives, or None if it is refused or warns that it is inexact."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = call()
        except (relume.ContractError, relume.UnsupportedError) as error:
            require(not error.modified, f"it was refused after the target had changed: {error}")
            return None
    is_inexact = any(issubclass(warning.category, relume.InexactWarning) for warning in caught)
    return None if is_inexact else result


def same(expected: Any, found: Any, what: str) -> None:
    """Require equal types, keys, order, dtypes, shapes and bits."""
    if problem := difference(expected, found):
        raise Difference(f"{what}{problem}")


def difference(expected: Any, found: Any) -> str | None:
    """Describe the first difference, starting with where it is."""
    if type(expected) is not type(found):
        return f": expected the type {type(expected).__name__}, found {type(found).__name__}"
    if isinstance(expected, np.ndarray | np.generic | float | complex):
        return _difference_in_bits(np.asarray(expected), np.asarray(found))
    if isinstance(expected, set | frozenset):
        return difference(sorted(expected, key=repr), sorted(found, key=repr))
    if not isinstance(expected, dict | list | tuple | deque):
        return None if expected == found else f": expected {expected!a}, found {found!a}"
    for name in ("maxlen", "default_factory"):
        if getattr(expected, name, None) != getattr(found, name, None):
            return f": its {name} is not the one saved"
    if isinstance(expected, dict) and difference(list(expected), list(found)):
        return f": expected the keys {list(expected)!a}, found {list(found)!a}"
    if len(expected) != len(found):
        return f": expected {len(expected)} items, found {len(found)}"
    for key in expected if isinstance(expected, dict) else range(len(expected)):
        if problem := difference(expected[key], found[key]):
            return f"[{key!a}]{problem}"
    return None


def _difference_in_bits(expected: Any, found: Any) -> str | None:
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return (
            f": expected {expected.dtype}{[*expected.shape]}, found {found.dtype}{[*found.shape]}"
        )
    if expected.dtype.hasobject:
        return difference(expected.tolist(), found.tolist())
    wanted, got = _bytes_by_element(expected), _bytes_by_element(found)
    # In slices, since fresh memory for a copy of a large array costs more than the comparison.
    parts = [slice(start, start + _SLICE) for start in range(0, expected.size, _SLICE)]
    if all(wanted[part].tobytes() == got[part].tobytes() for part in parts):
        return None
    wrong = np.flatnonzero((wanted != got).any(axis=1))
    index = wrong[0]
    at = tuple(map(int, np.unravel_index(index, expected.shape)))
    return (
        f": element {index} of {expected.dtype}{[*expected.shape]} should have the bytes "
        f"{wanted[index].tobytes().hex()}, and has {got[index].tobytes().hex()}; so {[*at]} is "
        f"{found[at]!s} in place of {expected[at]!s} "
        f"({len(wrong)} of {expected.size} elements differ)"
    )


def _bytes_by_element(array: Any) -> Any:
    return (
        np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(array.size, array.itemsize)
    )

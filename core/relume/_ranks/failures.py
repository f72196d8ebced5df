"""An error on its way from the rank that raised it to the others."""

import msgspec

from relume._data import errors
from relume._data.errors import Error, GroupError

_RELAYED: dict[str, type[Exception]] = {"OSError": OSError} | {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, Error)
}


class Failure(msgspec.Struct, array_like=True):
    """`kind` is empty unless the other ranks can raise the same class."""

    kind: str
    text: str
    errno: int | None


def failure_of(error: Exception) -> Failure:
    kind = next((base.__name__ for base in type(error).__mro__ if base in _RELAYED.values()), "")
    text = str(error) if kind else repr(error)
    printable = text.encode(errors="backslashreplace").decode()
    return Failure(kind, printable, getattr(error, "errno", None))


def relayed(rank: int, failure: Failure) -> Exception:
    text = f"rank {rank} failed: {failure.text}"
    if failure.kind == "OSError" and failure.errno:
        return OSError(failure.errno, text)
    return _RELAYED.get(failure.kind, GroupError)(text)

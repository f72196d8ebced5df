"""The ranks of one operation. They exchange small messages, and fail together."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import msgspec

from relume._data import errors
from relume._data.errors import Error, GroupError, UnsupportedError
from relume._plugins import registry
from relume._plugins.roles import Group


class _Failure(msgspec.Struct, array_like=True):
    """An error on its way to the other ranks. `kind` is empty unless they can raise the same."""

    kind: str
    text: str
    errno: int | None


class _Message(msgspec.Struct, array_like=True):
    """What one rank sends in an exchange: its payload for a step, or else its failure."""

    step: str
    payload: msgspec.Raw
    failure: _Failure | None = None


class Team:
    """One operation's use of a group. `group` is what `save` and `restore` take."""

    def __init__(self, group: object, timeout: float, tag: str) -> None:
        self.group = _connect(group, timeout)
        self.rank = self.group.rank if self.group else 0
        self.size = self.group.size if self.group else 1
        self._tag = tag
        self._all_know = False
        """True after an exchange has failed, since the other ranks have then seen that too."""

    def exchange(self, step: str, payload: Any = None, type: Any = Any) -> list[Any]:
        """Wait for every rank to reach this step, and give their payloads as the msgspec type."""
        if self.size == 1:
            return [payload]
        messages = self._gather(_Message(step, msgspec.Raw(msgspec.msgpack.encode(payload))))
        for rank, message in enumerate(messages):
            if message.failure:
                raise _relayed(rank, message.failure)
        for rank, message in enumerate(messages):
            if message.step != step:
                raise GroupError(
                    f"rank {rank} is at {message.step!r} while rank {self.rank} is at {step!r}; "
                    "every rank must make the same calls, with the same path"
                )
        self._all_know = False
        decoder = msgspec.msgpack.Decoder(type)
        return [decoder.decode(message.payload) for message in messages]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Have the other ranks raise, at their next exchange, any error that is raised here."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not self._all_know:
                nothing = msgspec.Raw(msgspec.msgpack.encode(None))
                with suppress(GroupError):
                    self._gather(_Message("", nothing, _failure_of(error)))
            raise

    def _gather(self, message: _Message) -> list[_Message]:
        # Whatever goes wrong from here on, the others learn of it without being told.
        self._all_know = True
        gathered = cast(Group, self.group).all_gather(self._tag, msgspec.msgpack.encode(message))
        return [msgspec.msgpack.decode(data, type=_Message) for data in gathered]


_RELAYED: dict[str, type[Exception]] = {"OSError": OSError} | {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, Error)
}


def _failure_of(error: Exception) -> _Failure:
    kind = next((base.__name__ for base in type(error).__mro__ if base in _RELAYED.values()), "")
    text = str(error) if kind else repr(error)
    printable = text.encode(errors="backslashreplace").decode()
    return _Failure(kind, printable, getattr(error, "errno", None))


def _relayed(rank: int, failure: _Failure) -> Exception:
    text = f"rank {rank} failed: {failure.text}"
    if failure.kind == "OSError" and failure.errno:
        return OSError(failure.errno, text)
    return _RELAYED.get(failure.kind, GroupError)(text)


def _connect(group: object, timeout: float) -> Group | None:
    if group is False:
        return None
    if hasattr(group, "all_gather") and isinstance(getattr(group, "rank", None), int):
        return cast(Group, group)
    for spec in registry.engines():
        found: Group | None = registry.implementation(spec).connect(group, timeout)
        if found is not None and (found.size > 1 or group is not None):
            return found
    if group is not None:
        raise UnsupportedError(
            f"group={group!r} is not a process group that an installed backend knows; pass None "
            f"for the job's own processes, or False to act alone{registry.faults()}"
        )
    return None

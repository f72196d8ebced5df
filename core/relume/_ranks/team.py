"""The ranks of one operation. They exchange small messages, and fail together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial, reduce
from itertools import chain, repeat
from operator import or_
from typing import Any, TypeVar, cast

import msgspec
from xxhash import xxh3_128_digest

from relume._data.errors import GroupError
from relume._plugins.roles import Group
from relume._ranks.failures import Failure, failure_of, relayed
from relume._ranks.groups import connect
from relume._ranks.rounds import Answer, Answering, MailboxGroup, pack, unpack

_encode = msgspec.msgpack.encode

T = TypeVar("T")
R = TypeVar("R")


class _Message(msgspec.Struct, array_like=True):
    """What one rank sends in a round: its payload for a step, or else its failure."""

    step: str
    payload: bytes
    failure: Failure | None = None


class _Outcome(msgspec.Struct, array_like=True):
    """What all ranks learn from a round: the answer, unless a rank failed or was elsewhere."""

    answer: bytes = b""
    failed: tuple[int, Failure] | None = None
    steps: dict[str, int] = {}
    """If the ranks are at different steps: each of those, and the first rank that is there."""


_decode_message = msgspec.msgpack.Decoder(_Message).decode
_decode_parts = msgspec.msgpack.Decoder(list[bytes | None]).decode


class Team:
    """The ranks that take part in one save or restore. `Format.write` is given one.

    `group` and `timeout` are as for `relume.save`. `tag` keeps this team's messages apart from
    those of any other that is in use at the same time.

    Attributes:
        group: The `Group`, or None for a process that acts alone.
        rank: The number of this process, from 0.
        size: The number of processes.
    """

    def __init__(self, group: object, timeout: float, tag: str) -> None:
        self.group = connect(group, timeout)
        self.rank = self.group.rank if self.group else 0
        self.size = self.group.size if self.group else 1
        self._tag = tag
        self._all_know = False
        """True after a round has failed, since the other ranks have then seen that too."""
        self._before_commit: Callable[[], None] | None = None
        """The core's last check of a save. A format's `gather` runs it, before the commit."""
        self._memory = self.group.memory(tag) if isinstance(self.group, MailboxGroup) else {}
        """What this rank has kept from the earlier operations with this tag."""

    def exchange(self, step: str, payload: Any = None, type: Any = Any) -> list[Any]:
        """Wait for every rank to reach this step, and give their payloads as the msgspec type."""
        if self.size == 1:
            return [payload]
        packed, _ = self._round(step, _encode(payload), lambda payloads: Answer(pack(payloads)))
        decode, payloads = msgspec.msgpack.Decoder(type).decode, []
        for text, count in unpack(packed):
            payloads += _copies(partial(decode, text), count)
        return payloads

    def gather(self, step: str, parts: Sequence[bytes]) -> list[list[bytes]]:
        """Wait for every rank to reach this step. Rank 0 gets each one's parts, and the rest none.

        A part that is the same as at this step of the last operation is not sent again.
        """
        if self._before_commit:
            self._before_commit()
        return self._gather(step, step, parts)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Have the other ranks raise, at their next exchange, any error that is raised here."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not self._all_know:
                with suppress(GroupError):
                    self._send(_Message("", b"", failure_of(error)), lambda _: Answer(b""))
            raise

    def _combine(
        self,
        step: str,
        payload: T,
        combine: Callable[[list[T]], R],
        types: tuple[Any, Any],
        timeout: float | None = None,
    ) -> R:
        """Give every rank what `combine` makes of all the payloads, and none the payloads.

        `types` are the msgspec types of a payload and of the result. `combine` must not raise.
        """
        if self.size == 1:
            return combine([payload])
        decode = msgspec.msgpack.Decoder(types[0]).decode

        def answer(payloads: Sequence[bytes]) -> Answer:
            return Answer(_encode(combine([decode(text) for text in payloads])))

        text, _ = self._round(step, _encode(payload), answer, timeout)
        return cast(R, msgspec.msgpack.decode(text, type=types[1]))

    def _gather(self, step: str, topic: str, parts: Sequence[bytes]) -> list[list[bytes]]:
        if self.size == 1:
            return [list(parts)]
        # If this round fails, nobody knows what rank 0 has kept, so the next one sends it all.
        sent = self._memory.pop(f"sent {topic}", ())
        earlier = chain(sent, repeat(None))
        changes = [None if part == old else part for part, old in zip(parts, earlier, strict=False)]
        gathered: list[list[bytes]] = []

        def receive(payloads: Sequence[bytes]) -> Answer:
            if self.rank == 0:
                gathered[:] = _completed(payloads, self._memory.get(f"received {topic}", []))
                self._memory[f"received {topic}"] = gathered
            return Answer(b"")

        self._round(step, _encode(changes), receive)
        self._memory[f"sent {topic}"] = list(parts)
        return gathered

    def _scatter(self, step: str, shared: bytes, own: Sequence[bytes]) -> tuple[bytes, bytes]:
        """Give every rank rank 0's `shared`, and its entry of rank 0's `own`.

        An entry that a rank still has from the last operation is not sent again.
        """
        kept = self._memory.get(f"kept {step}", b"")

        def share_out(payloads: Sequence[bytes]) -> Answer:
            # In a group with no mailbox, every rank answers, and has only the messages to go by.
            text, entries = (shared, own) if self.rank == 0 else msgspec.msgpack.decode(payloads[0])
            lacking = {
                rank: entry
                for rank, entry in enumerate(entries)
                if payloads[rank] != xxh3_128_digest(entry)
            }
            return Answer(text, lacking)

        payload = xxh3_128_digest(kept)
        if self.rank == 0:
            payload = b"" if isinstance(self.group, MailboxGroup) else _encode((shared, own))
        text, entry = self._round(step, payload, share_out)
        self._memory[f"kept {step}"] = entry = kept if entry is None else entry
        return text, entry

    def _news(self, step: str, flags: int) -> int:
        """Give the flags that any rank has set. It is at its cheapest when none has any."""
        timeout = None
        if self.size > 1 and isinstance(self.group, MailboxGroup):
            timeout = self.group.wait_for_quiet(self._tag, not flags)
            if timeout is None:
                return 0
        return self._combine(step, flags, lambda all_: reduce(or_, all_), (int, int), timeout)

    def _round(
        self, step: str, payload: bytes, answering: Answering, timeout: float | None = None
    ) -> tuple[bytes, bytes | None]:
        outcome, own = self._send(_Message(step, payload), answering, timeout)
        if outcome.failed:
            raise relayed(*outcome.failed)
        for other_step, rank in outcome.steps.items():
            if other_step != step:
                raise GroupError(
                    f"rank {rank} is at {other_step!r} while rank {self.rank} is at {step!r}; "
                    "every rank must make the same calls, with the same path"
                )
        self._all_know = False
        return outcome.answer, own

    def _send(
        self, message: _Message, answering: Answering, timeout: float | None = None
    ) -> tuple[_Outcome, bytes | None]:
        # Whatever goes wrong from here on, the others learn of it without being told.
        self._all_know = True
        judge, data = _judging(answering), _encode(message)
        if isinstance(self.group, MailboxGroup):
            shared, own = self.group.consult(self._tag, data, judge, timeout)
        else:
            answer = judge(cast(Group, self.group).all_gather(self._tag, data))
            shared, own = answer.shared, answer.own.get(self.rank)
        return msgspec.msgpack.decode(shared, type=_Outcome), own


def _copies(decode: Callable[[], T], count: int) -> list[T]:
    """Give the payloads of ranks that said the same. One that cannot change is decoded once."""
    first = decode()
    with suppress(TypeError):
        if count == 1 or first in {decode()}:
            return [first] * count
    return [first, *(decode() for _ in range(count - 1))]


def _judging(answering: Answering) -> Callable[[Sequence[bytes]], Answer]:
    """Have the payloads answered only if all ranks are well, and at the same step."""

    def judge(texts: Sequence[bytes]) -> Answer:
        messages = [_decode_message(text) for text in texts]
        steps: dict[str, int] = {}
        for rank, message in enumerate(messages):
            if message.failure:
                return Answer(_encode(_Outcome(failed=(rank, message.failure))))
            steps.setdefault(message.step, rank)
        if len(steps) > 1:
            return Answer(_encode(_Outcome(steps=steps)))
        answer = answering([message.payload for message in messages])
        return Answer(_encode(_Outcome(answer.shared)), answer.own)

    return judge


def _completed(payloads: Sequence[bytes], earlier: list[list[bytes]]) -> list[list[bytes]]:
    """Fill in the parts that were not sent again. Equal parts become one object, to save memory."""
    distinct: dict[bytes, bytes] = {}
    return [
        [
            earlier[rank][index] if part is None else distinct.setdefault(part, part)
            for index, part in enumerate(_decode_parts(payload))
        ]
        for rank, payload in enumerate(payloads)
    ]

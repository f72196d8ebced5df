"""A group on a mailbox. In each round the ranks post to rank 0, which publishes one answer.

So the store's work grows with the number of ranks, and not with its square.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol

import msgspec

from relume._data.errors import GroupError, listing

_FAREWELL_SECONDS = 5.0
_SECONDS_TO_FIND_THE_ABSENT = 1.0
_MOST_RANKS_THAT_ALL_LOOK = 64
"""After a timeout, a look at who is absent costs a request for each rank."""


class Store(Protocol):
    """What the rounds need of a `Mailbox`."""

    rank: int
    size: int

    def post(self, key: str, data: bytes) -> None: ...
    def collect(self, keys: Sequence[str], timeout: float) -> Sequence[bytes | None]: ...
    def discard(self, key: str) -> None: ...
    def before_round(self, timeout: float) -> None: ...
    def all_quiet(self, tag: str, is_quiet: bool, timeout: float) -> bool: ...


@dataclass(frozen=True)
class Answer:
    """What rank 0 makes of a round's messages: one text for all, and perhaps one for a rank."""

    shared: bytes
    own: Mapping[int, bytes] = field(default_factory=dict)


Answering = Callable[[Sequence[bytes]], Answer]


@dataclass
class TagState:
    """What one rank keeps between the rounds of a tag, which never run at the same time."""

    number: int = 0
    attempt: int = 0
    """How often this rank has begun the present round before."""
    stale: list[str] = field(default_factory=list)
    """Its keys that can go once all ranks have come to the next round."""
    memory: dict[str, Any] = field(default_factory=dict)


class _Letter(msgspec.Struct, array_like=True):
    """A rank's message to rank 0."""

    attempt: int
    data: bytes


class _Published(msgspec.Struct, array_like=True):
    """Rank 0's answer. `attempts` has those of the letters that it answers, unless they are 0."""

    attempts: dict[int, int]
    shared: bytes
    ranks_with_own: list[int]


_encode = msgspec.msgpack.encode
_decode_letter = msgspec.msgpack.Decoder(_Letter).decode
_decode_published = msgspec.msgpack.Decoder(_Published).decode


@dataclass(frozen=True)
class MailboxGroup:
    """A mailbox with a timeout. `prefix` gives it tags that no other user of the mailbox has."""

    store: Store
    states: Mapping[str, TagState]
    timeout: float
    prefix: str = ""

    @property
    def rank(self) -> int:
        return self.store.rank

    @property
    def size(self) -> int:
        return self.store.size

    def all_gather(self, tag: str, data: bytes) -> list[bytes]:
        packed, _ = self.consult(tag, data, lambda messages: Answer(pack(messages)))
        return [text for text, count in unpack(packed) for _ in range(count)]

    def consult(
        self, tag: str, data: bytes, answering: Answering, timeout: float | None = None
    ) -> tuple[bytes, bytes | None]:
        """Have rank 0 answer all ranks' data. Give the shared answer, and this rank's own."""
        tag, timeout = self.prefix + tag, self.timeout if timeout is None else timeout
        self.store.before_round(timeout)
        while True:
            round_ = _Round(self.store, tag, self.states[tag], timeout)
            if self.rank == 0:
                return round_.lead(data, answering)
            if answers := round_.follow(data):
                return answers

    def wait_for_quiet(self, tag: str, is_quiet: bool) -> float | None:
        """Give None if no rank has news, and otherwise the seconds left for a round."""
        began = time.monotonic()
        if self.store.all_quiet(self.prefix + tag, is_quiet, self.timeout):
            return None
        left = self.timeout - (time.monotonic() - began)
        return max(left, min(self.timeout, _SECONDS_TO_FIND_THE_ABSENT))

    def memory(self, tag: str) -> dict[str, Any]:
        return self.states[self.prefix + tag].memory


class _Round:
    """One rank's part in one round. A rank that gives up leaves the round open for a later call."""

    def __init__(self, store: Store, tag: str, state: TagState, timeout: float) -> None:
        self._store, self._tag, self._state, self._timeout = store, tag, state, timeout
        self._prefix = f"{tag}/{state.number}/"
        self._own_letter = self._key(store.rank)

    def _key(self, name: object) -> str:
        return f"{self._prefix}{name}"

    def _collect(self, names: Sequence[object], timeout: float) -> Sequence[bytes | None]:
        return self._store.collect([self._key(name) for name in names], timeout) if names else []

    def lead(self, data: bytes, answering: Answering) -> tuple[bytes, bytes | None]:
        store, others = self._store, range(1, self._store.size)
        # This only tells a rank that gives up that rank 0 is not the absent one.
        store.post(self._own_letter, b"here")
        found = self._collect(others, self._timeout)
        if None in found:
            raise self._give_up([rank for rank in others if found[rank - 1] is None])
        letters = [_Letter(0, data), *(_decode_letter(text or b"") for text in found)]
        answer = answering([letter.data for letter in letters])

        own = {rank: text for rank, text in answer.own.items() if rank}
        attempts = {rank: letter.attempt for rank, letter in enumerate(letters) if letter.attempt}
        posts = {self._key(f"for.{rank}"): text for rank, text in own.items()}
        posts[self._key("answer")] = _encode(_Published(attempts, answer.shared, list(own)))
        for key, text in posts.items():
            store.post(key, text)
        with suppress(GroupError):
            self._close(list(posts))
            # Rank 0 often hosts the store, so it must not leave while the others are reading.
            receipts = [f"read.{rank}" for rank in others]
            self._collect(receipts, min(self._timeout, _FAREWELL_SECONDS))
        return answer.shared, answer.own.get(0)

    def follow(self, data: bytes) -> tuple[bytes, bytes | None] | None:
        """Give None if the round turns out to have been answered for an earlier call."""
        store, attempt = self._store, self._state.attempt
        self._state.attempt += 1
        store.post(self._own_letter, _encode(_Letter(attempt, data)))
        published = _decode_published(self._await("answer"))
        if published.attempts.get(store.rank, 0) != attempt:
            self._close([])
            return None
        own = self._await(f"for.{store.rank}") if store.rank in published.ranks_with_own else None
        with suppress(GroupError):
            receipt = self._key(f"read.{store.rank}")
            self._close([receipt])
            store.post(receipt, b"1")
        return published.shared, own

    def _await(self, name: str) -> bytes:
        if (text := self._collect([name], self._timeout)[0]) is None:
            raise self._give_up(self._look_for_absent())
        return text

    def _look_for_absent(self) -> list[int]:
        size = self._store.size
        ranks = range(size if size <= _MOST_RANKS_THAT_ALL_LOOK else 1)
        found = self._collect(ranks, 0)
        return [rank for rank in ranks if found[rank] is None]

    def _give_up(self, absent: list[int]) -> GroupError:
        store, state = self._store, self._state
        # One that came and gave up before a third one came is absent through no fault of its own.
        left = self._collect([f"left.{rank}" for rank in absent], 0)
        never_came = [rank for rank, mark in zip(absent, left, strict=True) if mark is None]
        if (mark_key := self._key(f"left.{store.rank}")) not in state.stale:
            state.stale.append(mark_key)
            store.post(mark_key, b"1")
        store.discard(self._own_letter)
        within = f"{self._tag!r} within {self._timeout:g} s"
        if not (blamed := never_came or absent):
            return GroupError(f"rank 0 gave no answer in {within}; its own error says why")
        return GroupError(
            f"{listing(f'rank {rank}' for rank in blamed)} did not join {within}: it died, hung or "
            "never made the call. Call it on every rank, or pass group=False to act alone"
        )

    def _close(self, still_needed: list[str]) -> None:
        """Every rank has come to this round, so every rank is done with the one before."""
        state = self._state
        finished, state.stale = [self._own_letter, *state.stale], still_needed
        state.number, state.attempt = state.number + 1, 0
        for key in finished:
            self._store.discard(key)


def pack(texts: Sequence[bytes]) -> bytes:
    """Put texts in one. Most ranks say the same, which then takes the same room in any job."""
    numbers: dict[bytes, int] = {}
    order = [numbers.setdefault(text, len(numbers)) for text in texts]
    return _encode((list(numbers), [(number, len(list(same))) for number, same in groupby(order)]))


def unpack(packed: bytes) -> list[tuple[bytes, int]]:
    """Give the texts in order, each with the number of ranks in a row that said it."""
    texts, rows = msgspec.msgpack.decode(packed, type=tuple[list[bytes], list[tuple[int, int]]])
    return [(texts[number], count) for number, count in rows]

"""A mailbox on the store of a torch.distributed job."""

from __future__ import annotations

import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from relume import GroupError
from relume.plugin import Mailbox
from relume_torch._private.stores import second_connection

# A TCPStore drops a client that sends it more than 8 MiB at once.
_PART_BYTES = 4 << 20
_COUNT_BYTES = 4
_NOTHING = b"\xff" * _COUNT_BYTES
"""No key ever holds this, since no message has so many parts."""
_TOKEN_BYTES = 8
_MAX_NAMED = 50
_MOST_RANKS_THAT_ALL_LOOK = 64

_NEWS = 1 << 24
"""What a rank with news adds to a tally, beside the 1 that each rank adds. No job is so large."""
_MOST_STALE_TALLIES = 1000
_LONGEST_WAIT = timedelta(days=20)


class TorchMailbox(Mailbox):
    """One rank's messages in the job's store. It owns the keys that this rank has posted.

    It polls, since a blocking call would hold the store's one connection against other threads.
    A message is stored in parts, and the first begins with the number of further ones.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._store = store
        self._token = secrets.token_bytes(_TOKEN_BYTES)
        self._key_prefix = ""
        """What every message's key begins with. The first meeting sets it."""
        self._meeting = threading.Lock()
        self._further_parts: dict[str, int] = {}
        self._waiting_stores: dict[str, Any] = {}
        """For each tag of `all_quiet`, a connection on which it may block, or None."""
        self._tallies: Counter[str] = Counter()
        self._published_tallies: dict[str, str] = {}
        self._stale_tallies: list[str] = []

    def before_round(self, timeout: float) -> None:
        self._meet(timeout)
        self._delete_stale_tallies()

    def post(self, key: str, data: bytes) -> None:
        starts = range(_PART_BYTES, len(data), _PART_BYTES)
        self._further_parts[key] = len(starts)
        with _reaching_store():
            for number, start in enumerate(starts):
                self._store.set(self._key(key, number + 1), data[start : start + _PART_BYTES])
            # The first part goes last, so that whoever finds it finds them all.
            self._store.set(self._key(key), len(starts).to_bytes(_COUNT_BYTES) + data[:_PART_BYTES])

    def collect(self, keys: Sequence[str], timeout: float) -> list[bytes | None]:
        with _reaching_store():
            heads = self._await([self._key(key) for key in keys], timeout)
            return [head and self._whole(key, head) for key, head in zip(keys, heads, strict=True)]

    def discard(self, key: str) -> None:
        further = self._further_parts.pop(key, None)
        if further is None:
            return
        with _reaching_store():
            for number in range(further + 1):
                self._store.delete_key(self._key(key, number))

    def all_quiet(self, tag: str, is_quiet: bool, timeout: float) -> bool:
        """Each rank adds to a tally. The last to come publishes it, and the others wait."""
        self._meet(timeout)
        before, amount = self._tallies[tag], 1 if is_quiet else 1 + _NEWS
        counter, result = self._key(f"{tag}/tally"), self._key(f"{tag}/tally/{before}")
        with _reaching_store():
            tally: int | None = self._store.add(counter, amount)
        assert tally is not None
        if (tally - before) % _NEWS == self.size:
            with _reaching_store():
                self._store.set(result, str(tally))
        else:
            try:
                tally = self._wait_for_tally(tag, result, timeout)
            except RuntimeError:
                # The store's host may have left after its last step. With news it would have
                # stayed for the round, and if it has died, the next call says so.
                return is_quiet
            if tally is None:
                with _reaching_store():
                    self._store.add(counter, -amount)
                return False
            result = ""
        self._tallies[tag] = tally
        self._retire_tally(tag, result)
        return tally - before == self.size

    def _wait_for_tally(self, tag: str, key: str, timeout: float) -> int | None:
        if tag not in self._waiting_stores:
            self._waiting_stores[tag] = second_connection(self._store)
        if (store := self._waiting_stores[tag]) is None:
            found = self._await([key], timeout)[0]
            return None if found is None else int(found)
        store.set_timeout(timedelta(seconds=min(timeout, _LONGEST_WAIT.total_seconds())))
        with suppress(dist.DistStoreError):
            return int(store.get(key))
        return None

    def _retire_tally(self, tag: str, published: str) -> None:
        """All ranks have read the tally before. Deleting it can wait for a less frequent call."""
        if earlier := self._published_tallies.get(tag):
            self._stale_tallies.append(earlier)
        self._published_tallies[tag] = published
        if len(self._stale_tallies) >= _MOST_STALE_TALLIES:
            self._delete_stale_tallies()

    def _delete_stale_tallies(self) -> None:
        stale, self._stale_tallies = self._stale_tallies, []
        with _reaching_store():
            for key in stale:
                self._store.delete_key(key)

    def _meet(self, timeout: float) -> None:
        """Agree on a prefix that no earlier life of the job has used: rank 0's random token.

        A store outlives elastic restarts and `destroy_process_group`, so any key may be left over.
        Each rank repeats rank 0's token beside its own, and rank 0 then lists them all. A reply
        with rank 0's token cannot be old, and neither can a list with a rank's own token.
        """
        if self._key_prefix:
            return
        with self._meeting, _reaching_store():
            if not self._key_prefix:
                token = self._greet(timeout) if self.rank else self._host(timeout)
                self._key_prefix = token.hex()

    def _host(self, timeout: float) -> bytes:
        self._store.set("host", self._token)
        keys = [f"guest/{rank}" for rank in range(1, self.size)]
        for _ in self._polls(timeout):
            replies = self._store.multi_get(keys) if keys and self._store.check(keys) else None
            if not keys or (replies and all(reply.startswith(self._token) for reply in replies)):
                tokens = [reply[_TOKEN_BYTES:] for reply in replies or ()]
                self._store.set("host", b"".join([self._token, *tokens]))
                return self._token
        raise _absent(self._not_greeted(self._token), timeout)

    def _greet(self, timeout: float) -> bytes:
        start, repeated = self.rank * _TOKEN_BYTES, None
        for _ in self._polls(timeout):
            tokens = self._peek("host") or b""
            if tokens[start : start + _TOKEN_BYTES] == self._token:
                return tokens[:_TOKEN_BYTES]
            # A finished list that lacks this rank's token is that of an earlier life.
            host = tokens if len(tokens) == _TOKEN_BYTES else bytes(_TOKEN_BYTES)
            if host != repeated:
                self._store.set(f"guest/{self.rank}", host + self._token)
                repeated = host
        assert repeated is not None
        others = self._not_greeted(repeated) if self.size <= _MOST_RANKS_THAT_ALL_LOOK else []
        raise _absent(others if others and any(repeated) else [0, *others], timeout)

    def _not_greeted(self, host: bytes) -> list[int]:
        ranks = range(1, self.size)
        return [rank for rank in ranks if not (self._peek(f"guest/{rank}") or b"").startswith(host)]

    def _key(self, key: str, part: int = 0) -> str:
        return f"{self._key_prefix}/{key}#{part}"

    def _await(self, keys: list[str], timeout: float) -> Sequence[bytes | None]:
        # `multi_get` blocks on a key that is withdrawn after the `check`. Ranks withdraw when
        # their time is up, which is just when others look with no timeout.
        for _ in self._polls(timeout) if timeout else ():
            if len(keys) == 1:
                if (found := self._peek(keys[0])) is not None:
                    return [found]
            elif self._store.check(keys):
                return list(self._store.multi_get(keys))
        return [self._peek(key) for key in keys]

    def _whole(self, key: str, head: bytes) -> bytes | None:
        count = int.from_bytes(head[:_COUNT_BYTES])
        rest = [self._peek(self._key(key, number + 1)) for number in range(count)]
        found = [part for part in rest if part is not None]
        if len(found) < count:
            # Its sender has withdrawn it meanwhile.
            return None
        return b"".join([head[_COUNT_BYTES:], *found])

    def _peek(self, key: str) -> bytes | None:
        # `get` would block on a key that is absent. This never blocks, and writes nothing: it
        # gives the expected value back for such a key.
        value: bytes = self._store.compare_set(key, _NOTHING, _NOTHING)
        return None if value == _NOTHING else value

    def _polls(self, timeout: float) -> Iterator[None]:
        """Pace a wait. The pauses grow, and the more ranks ask the store, the longer they get."""
        began, longest = time.monotonic(), 0.02 + self.size / 5000
        yield
        while (waited := time.monotonic() - began) < timeout:
            time.sleep(min(longest, 0.0005 + waited / 4))
            yield


@contextmanager
def _reaching_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise GroupError(
            "the job's store was lost; its host, usually rank 0, has died or left"
        ) from error


def _absent(ranks: Sequence[int], timeout: float) -> GroupError:
    names = ", ".join(f"rank {rank}" for rank in ranks[:_MAX_NAMED])
    rest = f" and {len(ranks) - _MAX_NAMED} more" if len(ranks) > _MAX_NAMED else ""
    return GroupError(
        f"{names}{rest} did not join within {timeout:g} s: it died, hung or never made the call. "
        "Call it on every rank, or pass group=False to act alone"
    )

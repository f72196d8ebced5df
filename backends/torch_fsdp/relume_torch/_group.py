"""The groups of torch.distributed. Messages go through the job's store, never its collectives."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from xxhash import xxh3_128_hexdigest

from relume import GroupError
from relume.plugin import Group, Mailbox

# A TCPStore drops a client that sends it more than 8 MiB at once.
_PART_BYTES = 4 << 20
_COUNT_BYTES = 4
_NOTHING = b"\xff" * _COUNT_BYTES
"""No key ever holds this, since no message has so many parts."""
_MAX_NAMED = 50


class TorchEngine:
    """Connects torch's groups. It owns one mailbox for each, made at first use and gone with it."""

    def __init__(self) -> None:
        self._mailboxes: WeakKeyDictionary[object, dict[str, TorchMailbox]] = WeakKeyDictionary()

    def connect(self, native: object | None, timeout: float) -> Group | None:
        if not (dist.is_available() and dist.is_initialized()):
            return None
        if native is None:
            native = dist.group.WORLD
        if isinstance(native, DeviceMesh):
            ranks = sorted(native.mesh.flatten().tolist())
            if dist.get_rank() not in ranks:
                raise _outsider()
            # A mesh has no store of its own, so it gets a prefix in the world's.
            name = xxh3_128_hexdigest(repr(ranks).encode())
            rank, size = ranks.index(dist.get_rank()), len(ranks)
            native = dist.group.WORLD
        elif isinstance(native, dist.ProcessGroup):
            name, rank, size = "all", native.rank(), native.size()
        elif type(native) is int and native == dist.GroupMember.NON_GROUP_MEMBER:
            raise _outsider()
        else:
            return None
        assert native is not None
        store = dist.PrefixStore(f"relume/{name}", native.get_group_store())  # type: ignore[attr-defined]
        known = self._mailboxes.setdefault(native, {})
        return known.setdefault(name, TorchMailbox(store, rank, size)).group(timeout)


def _outsider() -> GroupError:
    return GroupError(
        f"rank {dist.get_rank()} is not in the group that it passed; call relume on members only"
    )


class TorchMailbox(Mailbox):
    """One rank's messages in the job's store. It owns the keys that this rank has posted.

    It polls, since a blocking call would hold the store's one connection against other threads.
    A message is stored in parts, and the first begins with the number of further ones.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._store = store
        self._token = secrets.token_hex(8)
        self._key_prefix = ""
        """What every message's key begins with. `introduce` sets it, once."""
        self._introducing = threading.Lock()
        self._further_parts: dict[str, int] = {}
        self._awaited: list[int] = []
        """The ranks last seen to be absent, which are named if the store is then lost."""

    def group(self, timeout: float) -> Group:
        return _IntroducedGroup(self, super().group(timeout), self.rank, self.size, timeout)

    def introduce(self, timeout: float) -> None:
        """Agree on a prefix that no earlier life of the job has used.

        A store outlives elastic restarts and `destroy_process_group`. So each rank posts a random
        token, and then a digest of all the tokens it sees. A digest that equals this rank's own
        covers this rank's token, and so cannot be left over.
        """
        ranks = range(self.size)
        for _ in _polls(timeout, longest=0.02 + self.size / 200):
            with self._introducing, self._reaching_store():
                if self._key_prefix:
                    return
                self._store.set(f"token/{self.rank}", self._token)
                tokens = [self._peek(f"token/{rank}") for rank in ranks]
                digest = xxh3_128_hexdigest(repr(tokens).encode())
                self._store.set(f"seen/{self.rank}", digest)
                absent = [rank for rank in ranks if self._peek(f"seen/{rank}") != digest.encode()]
                # Blame the ranks that never came, if there are any. One that came and gave up
                # before a third one came has an older digest too, through no fault of its own.
                never_came = [rank for rank in absent if not tokens[rank]]
                absent = self._awaited = never_came or absent
                if not absent:
                    self._key_prefix = digest
                    return
        raise GroupError(
            f"{_name_ranks(absent)} did not join within {timeout:g} s: it died, hung or never "
            "made the call. Call it on every rank, or pass group=False to act alone"
        )

    def post(self, key: str, data: bytes) -> None:
        starts = range(_PART_BYTES, len(data), _PART_BYTES)
        self._further_parts[key] = len(starts)
        with self._reaching_store():
            for number, start in enumerate(starts):
                self._store.set(self._key(key, number + 1), data[start : start + _PART_BYTES])
            # The first part goes last, so that whoever finds it finds them all.
            self._store.set(self._key(key), len(starts).to_bytes(_COUNT_BYTES) + data[:_PART_BYTES])

    def collect(self, keys: Sequence[str], timeout: float) -> list[bytes | None]:
        found: list[bytes | None] = [None] * len(keys)
        with self._reaching_store():
            for thorough in _polls(timeout, longest=0.02):
                for index, key in enumerate(keys):
                    if found[index] is None:
                        found[index] = self._read(key)
                        # One absent key is reason enough to wait, which spares the store.
                        if found[index] is None and not thorough:
                            break
                looked_at_all = thorough or None not in found
                if looked_at_all and len(keys) == self.size:
                    absent = {rank for rank, message in enumerate(found) if message is None}
                    self._awaited = sorted(absent - {self.rank})
                if None not in found:
                    break
        return found

    def discard(self, key: str) -> None:
        further = self._further_parts.pop(key, None)
        if further is None:
            return
        with self._reaching_store():
            for number in range(further + 1):
                self._store.delete_key(self._key(key, number))

    def _key(self, key: str, part: int = 0) -> str:
        return f"{self._key_prefix}/{key}#{part}"

    def _read(self, key: str) -> bytes | None:
        if (head := self._peek(self._key(key))) is None:
            return None
        count = int.from_bytes(head[:_COUNT_BYTES])
        rest = [self._peek(self._key(key, number + 1)) for number in range(count)]
        found = [part for part in rest if part is not None]
        if len(found) < count:
            # Its sender has withdrawn it meanwhile.
            return None
        return b"".join([head[_COUNT_BYTES:], *found])

    def _peek(self, key: str) -> bytes | None:
        # `get` would block on a key that is withdrawn after a `check`. This never blocks, and
        # writes nothing: it gives the expected value back for a key that is absent.
        value: bytes = self._store.compare_set(key, _NOTHING, _NOTHING)
        return None if value == _NOTHING else value

    @contextmanager
    def _reaching_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            waiting = f" while waiting for {_name_ranks(self._awaited)}" if self._awaited else ""
            raise GroupError(
                f"the job's store was lost{waiting}; its host, usually rank 0, has died or left"
            ) from error


@dataclass
class _IntroducedGroup:
    """A group whose ranks agree on their prefix before the first message, and not at `connect`."""

    mailbox: TorchMailbox
    inner: Group
    rank: int
    size: int
    timeout: float

    def all_gather(self, tag: str, data: bytes) -> Sequence[bytes]:
        self.mailbox.introduce(self.timeout)
        return self.inner.all_gather(tag, data)


def _polls(timeout: float, *, longest: float) -> Iterator[bool]:
    """Pace a wait, with pauses of at most `longest` seconds.

    It gives True when a look should be thorough: now and then, and for the last one.
    """
    began = last_thorough = time.monotonic()
    while (now := time.monotonic()) < began + timeout:
        thorough = now >= last_thorough + min(5.0, timeout / 4)
        if thorough:
            last_thorough = now
        yield thorough
        time.sleep(min(longest, 0.0002 + (now - began) / 8))
    yield True


def _name_ranks(ranks: Sequence[int]) -> str:
    rest = f" and {len(ranks) - _MAX_NAMED} more" if len(ranks) > _MAX_NAMED else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:_MAX_NAMED]) + rest

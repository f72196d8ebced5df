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


class TorchEngine:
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
            name = xxh3_128_hexdigest(repr(ranks).encode())
            rank, size, native = ranks.index(dist.get_rank()), len(ranks), dist.group.WORLD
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
    """It polls: a blocking call would hold the store's one connection against other threads."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._store, self._token, self._session = store, secrets.token_hex(8), ""
        self._introducing = threading.Lock()
        self._parts: dict[str, int] = {}
        self._awaited: list[int] = []
        """The ranks last seen to be absent. The store's host may leave because of them."""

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
                if self._session:
                    return
                self._store.set(f"token/{self.rank}", self._token)
                tokens = [self._peek(f"token/{rank}") for rank in ranks]
                digest = xxh3_128_hexdigest(repr(tokens).encode())
                self._store.set(f"seen/{self.rank}", digest)
                absent = [r for r in ranks if self._peek(f"seen/{r}") != digest.encode()]
                # A rank that came and gave up before a third one came has an older digest.
                absent = self._awaited = [rank for rank in absent if not tokens[rank]] or absent
                if not absent:
                    self._session = digest
                    return
        raise GroupError(
            f"{_name(absent)} did not join within {timeout:g} s: it died, hung or never made the "
            "call. Call it on every rank, or pass group=False to act alone"
        )

    def post(self, key: str, data: bytes) -> None:
        starts = range(_PART_BYTES, len(data), _PART_BYTES)
        self._parts[key] = len(starts)
        with self._reaching_store():
            for number, start in enumerate(starts):
                self._store.set(self._key(key, number + 1), data[start : start + _PART_BYTES])
            # The first part goes last, so that whoever finds it finds them all.
            self._store.set(self._key(key), len(starts).to_bytes(_COUNT_BYTES) + data[:_PART_BYTES])

    def collect(self, keys: Sequence[str], timeout: float) -> list[bytes | None]:
        found: list[bytes | None] = [None] * len(keys)
        with self._reaching_store():
            for patient in _polls(timeout, longest=0.02):
                for index, key in enumerate(keys):
                    if found[index] is None:
                        found[index] = self._read(key)
                        # One absent key is reason enough to wait, which spares the store.
                        if found[index] is None and patient:
                            break
                if len(keys) == self.size and not (patient and None in found):
                    absent = {rank for rank, message in enumerate(found) if message is None}
                    self._awaited = sorted(absent - {self.rank})
                if None not in found:
                    break
        return found

    def discard(self, key: str) -> None:
        with self._reaching_store():
            for number in range(self._parts.pop(key, -1) + 1):
                self._store.delete_key(self._key(key, number))

    def _key(self, key: str, part: int = 0) -> str:
        return f"{self._session}/{key}#{part}"

    def _read(self, key: str) -> bytes | None:
        if (head := self._peek(self._key(key))) is None:
            return None
        count = int.from_bytes(head[:_COUNT_BYTES])
        rest = [self._peek(self._key(key, number + 1)) for number in range(count)]
        return None if None in rest else b"".join([head[_COUNT_BYTES:], *filter(None, rest)])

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
            waiting = f" while waiting for {_name(self._awaited)}" if self._awaited else ""
            raise GroupError(
                f"the job's store was lost{waiting}; its host, usually rank 0, has died or left"
            ) from error


@dataclass
class _IntroducedGroup:
    mailbox: TorchMailbox
    inner: Group
    rank: int
    size: int
    timeout: float

    def all_gather(self, tag: str, data: bytes) -> Sequence[bytes]:
        self.mailbox.introduce(self.timeout)
        return self.inner.all_gather(tag, data)


def _polls(timeout: float, *, longest: float) -> Iterator[bool]:
    """Pace a wait. It gives False now and then, and for the last look."""
    began = thorough = time.monotonic()
    while (now := time.monotonic()) < began + timeout:
        patient = now < thorough + min(5.0, timeout / 4)
        thorough = thorough if patient else now
        yield patient
        time.sleep(min(longest, 0.0002 + (now - began) / 8))
    yield False


def _name(ranks: Sequence[int]) -> str:
    rest = f" and {len(ranks) - 50} more" if len(ranks) > 50 else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:50]) + rest

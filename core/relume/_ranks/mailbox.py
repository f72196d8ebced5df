"""A `Group` on top of the key-value store that each distributed engine already runs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from relume._data.errors import GroupError, listing
from relume._plugins.roles import Group

_FAREWELL_SECONDS = 5.0


class Mailbox:
    """A store that a set of ranks share. Keep one for the life of that set: it counts rounds.

    The three methods must be thread-safe, and raise `GroupError` if the store is lost.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._rounds: Counter[str] = Counter()

    def post(self, key: str, data: bytes) -> None:
        raise NotImplementedError

    def collect(self, keys: Sequence[str], timeout: float) -> Sequence[bytes | None]:
        """Wait until all keys are posted or the time is up, and give None for those absent."""
        raise NotImplementedError

    def discard(self, key: str) -> None:
        raise NotImplementedError

    def group(self, timeout: float) -> Group:
        return _MailboxGroup(self, self.rank, self.size, timeout)


@dataclass
class _MailboxGroup:
    """A mailbox with a timeout. In each round, a rank posts one key and collects all of them."""

    mailbox: Mailbox
    rank: int
    size: int
    timeout: float

    def all_gather(self, tag: str, data: bytes) -> list[bytes]:
        number = self.mailbox._rounds[tag]
        keys = [f"{tag}/{number}/{rank}" for rank in range(self.size)]
        self.mailbox.post(keys[self.rank], data)
        found = self.mailbox.collect(keys, self.timeout)
        if None in found:
            found = self._withdraw(keys, data)
        if absent := [f"rank {rank}" for rank, message in enumerate(found) if message is None]:
            raise GroupError(
                f"{listing(absent)} did not join {tag!r} within {self.timeout:g} s: it died, hung "
                "or never made the call. Call it on every rank, or pass group=False to act alone"
            )
        self.mailbox._rounds[tag] += 1
        with suppress(GroupError):
            # Every rank has posted in this round, so every rank has read the last.
            if number:
                self.mailbox.discard(f"{tag}/{number - 1}/{self.rank}")
                self.mailbox.discard(f"{tag}/{number - 1}/{self.rank}.read")
            self._confirm_receipt(keys)
        return [message for message in found if message is not None]

    def _withdraw(self, keys: list[str], data: bytes) -> list[bytes | None]:
        """Leave the round unused, so that a later call by all ranks still meets."""
        self.mailbox.discard(keys[self.rank])
        # A rank that came at the last moment may have seen this one, and gone on.
        found = list(self.mailbox.collect(keys, 0))
        found[self.rank] = data
        if None not in found:
            self.mailbox.post(keys[self.rank], data)
        return found

    def _confirm_receipt(self, keys: list[str]) -> None:
        """Rank 0 often hosts the store, so it must not leave while the others are reading."""
        if self.rank:
            self.mailbox.post(f"{keys[self.rank]}.read", b"1")
        elif self.size > 1:
            receipts = [f"{key}.read" for key in keys[1:]]
            self.mailbox.collect(receipts, min(self.timeout, _FAREWELL_SECONDS))

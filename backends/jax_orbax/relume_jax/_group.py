"""The processes of a `jax.distributed` job, met through its coordination service.

Collectives are not used: from a background thread they can swap payloads with the training step's.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from relume import GroupError
from relume.plugin import Group, Mailbox
from relume_jax import _private

_PREFIX = "relume/"
_LONGEST_WAIT_MS = 2**40
"""It stands for an infinite timeout, since the service takes a whole number."""


class JaxEngine:
    """Owns this process's mailbox, and makes another when JAX joins a new job."""

    def __init__(self) -> None:
        self._mailbox: JaxMailbox | None = None

    def connect(self, native: object | None, timeout: float) -> Group | None:
        client, rank, size = _private.coordination()
        if native is not None or client is None:
            return None
        if self._mailbox is None or self._mailbox.client is not client:
            self._mailbox = JaxMailbox(client, rank, size)
        return self._mailbox.group(timeout)


class JaxMailbox(Mailbox):
    """Passes messages through the service's key-value store, under keys of relume's own."""

    def __init__(self, client: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.client = client
        self._barriers: Counter[str] = Counter()

    def post(self, key: str, data: bytes) -> None:
        with _reaching_service():
            self.client.key_value_set_bytes(_PREFIX + key, data, allow_overwrite=True)

    def collect(self, keys: Sequence[str], timeout: float) -> list[bytes | None]:
        deadline = time.monotonic() + timeout
        with _reaching_service():
            return [self._wait(_PREFIX + key, deadline - time.monotonic()) for key in keys]

    def _wait(self, key: str, seconds: float) -> bytes | None:
        try:
            if seconds < 0.001:
                return bytes(self.client.key_value_try_get_bytes(key))
            return bytes(self.client.blocking_key_value_get_bytes(key, _milliseconds(seconds)))
        except jax.errors.JaxRuntimeError as error:
            if str(error).startswith(("DEADLINE_EXCEEDED", "NOT_FOUND")):
                return None
            raise

    def discard(self, key: str) -> None:
        with _reaching_service():
            self.client.key_value_delete(_PREFIX + key)

    def all_quiet(self, tag: str, is_quiet: bool, timeout: float) -> bool:
        """A rank with news marks this barrier's number before it enters."""
        self._barriers[tag] += 1
        mark, number = f"{tag}/news", b"%d" % self._barriers[tag]
        if not is_quiet:
            self.post(mark, number)
        try:
            self.client.wait_at_barrier(_PREFIX + tag, _milliseconds(timeout))
        except jax.errors.JaxRuntimeError:
            return False
        # A later number means that a rank has gone on, which it does at once only after quiet.
        return self.collect([mark], 0)[0] != number


def _milliseconds(seconds: float) -> int:
    return int(min(seconds * 1000, _LONGEST_WAIT_MS))


@contextmanager
def _reaching_service() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        raise GroupError(
            f"the job's coordination service, which rank 0 runs, does not answer: {error}"
        ) from error

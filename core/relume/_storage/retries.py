"""Sends a request again while its store fails in a way that may pass."""

import errno
import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

T = TypeVar("T")

DEFAULT_SECONDS = 30.0
"""For the calls that take no `timeout`, and the commands."""
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 8.0
_WARN_AFTER_SECONDS = 1.0
_PASSING_STATUSES = {408, 429, *range(500, 600)} - {HTTPStatus.NOT_IMPLEMENTED}

_log = logging.getLogger("relume")
# The global generator belongs to the run, which a save must not change.
_jitter = random.SystemRandom()


class TransientError(OSError):
    """A failure after which the same request may succeed. The store may have carried it out."""


@dataclass
class _Patience:
    """How long the requests of one call are retried. It is spent once one of them has given up."""

    seconds: float
    is_spent: bool = False


_patience: ContextVar[_Patience | None] = ContextVar("patience", default=None)


@contextmanager
def retrying_for(seconds: float) -> Iterator[None]:
    """Set how long each request in this block, and in its `run_in_threads`, is retried.

    After one has given up the rest get a single try, so clearing up does not wait all over again.
    """
    outer = _patience.get()
    token = _patience.set(outer if outer and outer.seconds == seconds else _Patience(seconds))
    try:
        yield
    finally:
        _patience.reset(token)


def is_passing(status: int | None) -> bool:
    return status in _PASSING_STATUSES


def retry(where: object, send: Callable[[], T], resend: Callable[[], T] | None = None) -> T:
    """Give the result of `send`, or of `resend` after a failure. Give up with a TimeoutError."""
    patience = _patience.get() or _Patience(DEFAULT_SECONDS)
    failing_since, pause, has_warned = None, _FIRST_PAUSE, False
    while True:
        try:
            return send()
        except TransientError as error:
            failing_since = failing_since or time.monotonic()
            waited = time.monotonic() - failing_since
            if patience.is_spent or waited >= patience.seconds:
                patience.is_spent = True
                raise TimeoutError(
                    errno.ETIMEDOUT,
                    f"gave up on {where}, whose store kept failing for {patience.seconds:g} s: "
                    f"{error.strerror}",
                ) from error
            if waited >= _WARN_AFTER_SECONDS and not has_warned:
                has_warned = True
                _log.warning(
                    "retrying %s for up to %g s: %s", where, patience.seconds, error.strerror
                )
        # Ranks that failed together must not all come back together.
        time.sleep(min(_jitter.uniform(pause / 2, pause), patience.seconds - waited))
        send, pause = resend or send, min(2 * pause, _LONGEST_PAUSE)

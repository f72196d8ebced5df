"""What `relume rehearse` and the probe inside the script tell each other.

The orders go in the environment. Each event comes back as a file, so that no port is opened and
any number of processes may report.
"""

import os
import re
import time
from pathlib import Path

import msgspec

from relume_tools._work.rehearse.values import Value

ORDERS = "RELUME_REHEARSAL"
STEP_NAME = re.compile(r"(?:^|/)(?:step|checkpoint)-(\d+)$")


def series_of(name: str) -> str:
    """Give what names that differ only in their numbers have in common, such as `step-#`."""
    return re.sub(r"\d+", "#", name)


class Orders(msgspec.Struct, frozen=True):
    """How far one launch of the script may go."""

    run: str
    outbox: str
    director: int
    """The ID of the process that gave the orders."""
    saves: int
    """How many saves to let through."""
    trains_on: bool
    """Whether to halt only as the next save begins, so that the kill loses some work."""
    series: str | None
    """The only series whose saves count, once that is known."""
    known: list[str]
    """The names of saves that do not count, since an earlier launch made them."""


class Variable(msgspec.Struct, frozen=True, array_like=True):
    """A value that the script held as it saved, and the object that it is a part of."""

    digest: str
    holder: str
    category: str
    is_array: bool
    is_internal: bool


class Saved(msgspec.Struct, tag=True):
    """A checkpoint was committed."""

    name: str
    """Its path inside the run."""
    values: dict[str, Value]
    """The digest of each leaf."""
    roles: set[str]
    variables: dict[str, Variable]


class Restoring(msgspec.Struct, tag=True):
    """The script began to restore from inside the run."""

    name: str


class Halted(msgspec.Struct, tag=True):
    """The script waits to be killed."""

    problem: str = ""
    """Why, if it has not simply gone as far as it may."""


Event = Saved | Restoring | Halted


def send(event: Event, outbox: str) -> None:
    draft = Path(outbox, f"{time.monotonic_ns():020}-{os.getpid()}.draft")
    draft.write_bytes(msgspec.msgpack.encode(event))
    draft.rename(draft.with_suffix(".event"))


def receive(outbox: Path) -> list[Event]:
    """Take the events that have come since the last call, in order."""
    events = []
    for file in sorted(outbox.glob("*.event")):
        events.append(msgspec.msgpack.decode(file.read_bytes(), type=Event))
        file.unlink()
    return events

"""The workers of a MultiWorkerMirroredStrategy, through TensorFlow's coordination service."""

import base64
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import tensorflow as tf

from relume.plugin import Group, Mailbox
from relume_tf import _private
from relume_tf._errors import first_line
from relume_tf._group_tally import Tally, service_lost

_SHORTEST_WAIT, _LONGEST_WAIT = 0.25, 5.0


class TensorFlowEngine:
    """Owns this worker's mailbox, which it makes on the first call in a cluster."""

    def __init__(self) -> None:
        self._mailbox: Mailbox | None = None

    def connect(self, native: object | None, timeout: float) -> Group | None:
        if native is None:
            place = _place_in_cluster()
            if place is None:
                return None
        elif isinstance(native, tf.distribute.Strategy):
            place = _place_in_cluster() if getattr(native, "cluster_resolver", None) else None
            if place is None:
                return _Alone()
        else:
            return None
        if self._mailbox is None:
            rank, size = place
            self._mailbox = TensorFlowMailbox(rank, size)
        return self._mailbox.group(timeout)


def _place_in_cluster() -> tuple[int, int] | None:
    """Give this worker's rank and the number of workers. The chief, if any, is rank 0."""
    server = _private.collective_server()
    if server is None:
        return None
    jobs = {job.name: sorted(job.tasks) for job in server.cluster.job}
    tasks = [(name, index) for name in ("chief", "worker") for index in jobs.get(name, ())]
    own = (server.job_name, server.task_index)
    return (tasks.index(own), len(tasks)) if own in tasks else None


def _service_address() -> str | None:
    """Give the address of the task that hosts the service, if it is reached by plain gRPC."""
    server = _private.collective_server()
    if server.protocol != "grpc":
        return None
    host = tf.DeviceSpec.from_string(_private.eager_context().coordination_service.service_leader)
    return next((job.tasks[host.task] for job in server.cluster.job if job.name == host.job), None)


class _Alone:
    """The group of a strategy that has one process, such as a MirroredStrategy."""

    rank, size = 0, 1

    def all_gather(self, tag: str, data: bytes) -> Sequence[bytes]:
        return [data]


class TensorFlowMailbox(Mailbox):
    """Passes messages through the service's key-value store, under keys of relume's own."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._context: Any = _private.eager_context()
        self._tally: Tally | None = None

    def post(self, key: str, data: bytes) -> None:
        with self._reaching():
            # The store takes text, and no empty value, so each starts with "=".
            self._context.set_config_key_value(_name(key), f"={base64.b64encode(data).decode()}")

    def collect(self, keys: Sequence[str], timeout: float) -> Sequence[bytes | None]:
        deadline = time.monotonic() + timeout
        return [self._wait_for(key, deadline) for key in keys]

    def discard(self, key: str) -> None:
        with self._reaching():
            self._context.delete_config_key_value(_name(key))

    def all_quiet(self, tag: str, is_quiet: bool, timeout: float) -> bool:
        if self._tally is None and (address := _service_address()):
            self._tally = Tally(address, self.size)
        return self._tally is not None and self._tally.all_quiet(tag, is_quiet, timeout)

    def _wait_for(self, key: str, deadline: float) -> bytes | None:
        while True:
            # Even a key that is there takes a round trip, and no signal interrupts a wait.
            seconds = min(max(deadline - time.monotonic(), _SHORTEST_WAIT), _LONGEST_WAIT)
            with self._reaching(), suppress(tf.errors.DeadlineExceededError):
                text = self._context.get_config_key_value(_name(key), int(seconds * 1000))
                return base64.b64decode(text[1:])
            if time.monotonic() >= deadline:
                return None

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise service_lost(first_line(error)) from error


def _name(key: str) -> str:
    # The store reads a slash as a folder.
    return f"relume/{quote(key, safe='')}"

"""A job whose ranks are threads on a real TCPStore, which counts what each asks and receives."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch.distributed as dist

from relume_torch._mailbox import TorchMailbox
from relume_torch._private.stores import LIBUV_TAKES_A_SOCKET


@dataclass
class Traffic:
    requests: int = 0
    sent: int = 0
    received: int = 0


def _size(value):
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | bytes) else 0


class _CountedStore:
    def __init__(self, store, job, rank):
        self._store, self._job, self._rank = store, job, rank
        self.set_timeout = store.set_timeout

    def clone(self):
        return _CountedStore(self._store.clone(), self._job, self._rank)

    def __getattr__(self, name):
        def request(*arguments):
            result = getattr(self._store, name)(*arguments)
            traffic = self._job.traffic[self._rank]
            traffic.requests += 1
            traffic.sent += _size(arguments)
            traffic.received += _size(result)
            return result

        return request


class StoreJob:
    def __init__(self, size):
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server(("127.0.0.1", 0), backlog=size)
        port = listener.getsockname()[1]
        self.size, self.traffic = size, []
        server = {"master_listen_fd": listener.detach(), "use_libuv": LIBUV_TAKES_A_SOCKET}
        self.server = dist.TCPStore("127.0.0.1", port, is_master=True, **server)
        self.mailboxes = [
            TorchMailbox(_CountedStore(dist.TCPStore("127.0.0.1", port), self, rank), rank, size)
            for rank in range(size)
        ]
        self.groups = [mailbox.group(300) for mailbox in self.mailboxes]

    def run(self, work):
        """Call `work(rank, group)` on every rank, and give the results. It resets `traffic`."""
        self.traffic = [Traffic() for _ in self.groups]
        with ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(work, range(self.size), self.groups))

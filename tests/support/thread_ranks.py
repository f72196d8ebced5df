"""A job whose ranks are threads, which meet in an in-memory store."""

from concurrent.futures import ThreadPoolExecutor
from threading import Condition

from relume.plugin import Mailbox

PATIENCE = 120


class _MemoryMailbox(Mailbox):
    def __init__(self, rank, job):
        super().__init__(rank, job.size)
        self._store, self._changed = job.store, job.changed
        self.requests = self.sent = self.received = 0

    def post(self, key, data):
        with self._changed:
            self.requests += 1
            self.sent += len(data)
            assert key not in self._store
            self._store[key] = data
            self._changed.notify_all()

    def collect(self, keys, timeout):
        with self._changed:
            self._changed.wait_for(lambda: all(key in self._store for key in keys), timeout)
            found = [self._store.get(key) for key in keys]
            self.requests += 1
            self.received += sum(len(data) for data in found if data)
            return found

    def discard(self, key):
        with self._changed:
            self.requests += 1
            self._store.pop(key, None)


class Job:
    def __init__(self, size):
        self.size, self.store, self.changed = size, {}, Condition()
        self.mailboxes = [_MemoryMailbox(rank, self) for rank in range(size)]

    def _futures(self, work, timeout):
        with ThreadPoolExecutor(self.size) as pool:
            return [pool.submit(work, box.rank, box.group(timeout)) for box in self.mailboxes]

    def run(self, work, timeout=PATIENCE):
        """Call `work(rank, group)` on every rank, and give the results."""
        return [future.result() for future in self._futures(work, timeout)]

    def errors(self, work, timeout=PATIENCE):
        """Call `work(rank, group)` on every rank, and give what each raised, or None."""
        return [future.exception() for future in self._futures(work, timeout)]

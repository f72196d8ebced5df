"""What coordination costs as a job grows. Ranks are threads, and all of them run the real code.

Every rank holds a shard of each leaf, a position and its generators. Up to 256 ranks meet on a real
TCPStore. Larger jobs meet in memory, where rank 0's processor time stands for what it would take.
"""

import gc
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from threading import Semaphore, Thread

import numpy as np
from timing import emptied

import relume
from relume.plugin import Array, Box, Mailbox

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from store_ranks import StoreJob, Traffic

ROWS, COLUMNS = 2, 4
ON_A_STORE = {8: 1_000, 64: 1_000, 256: 1_000}
IN_MEMORY = {1_024: 1_000, 4_096: 100}
"""The number of leaves, for each number of ranks."""


class Shard(Array):
    distributed, role = True, "parameter"

    def __init__(self, rank: int, size: int, index: int) -> None:
        columns = COLUMNS + index % 16
        super().__init__((ROWS * size, columns), np.dtype(np.float32))
        self.boxes = [Box((ROWS * rank, 0), (ROWS, columns))]
        self.held = np.full((ROWS, columns), rank, np.float32)

    def get(self, box: Box) -> np.ndarray:
        return self.held[box.slices(self.boxes[0])]

    buffer = get


def _state(rank: int, size: int, leaves: int) -> dict[str, object]:
    model = {f"blocks.{index}.weight": Shard(rank, size, index) for index in range(leaves)}
    return {"model": model, "position": relume.PerRank(rank), "rng": relume.RNG(), "step": 1}


class _MemoryMailbox(Mailbox):
    def __init__(self, rank: int, job: "MemoryJob") -> None:
        super().__init__(rank, job.size)
        self._job = job

    def post(self, key: str, data: bytes) -> None:
        self._count(sent=len(data))
        self._job.post(key, data)

    def collect(self, keys, timeout: float) -> list[bytes | None]:
        found = [self._job.wait_for(key, self.rank) for key in keys]
        self._count(received=sum(map(len, found)))
        return found

    def discard(self, key: str) -> None:
        self._count()
        self._job.store.pop(key, None)

    def _count(self, sent: int = 0, received: int = 0) -> None:
        traffic = self._job.traffic[self.rank]
        traffic.requests += 1
        traffic.sent += sent
        traffic.received += received


class MemoryJob:
    """One rank runs until it must wait for a key, and then wakes the next that can go on.

    Thousands of threads that were awake together would spend their time asking for the interpreter.
    """

    def __init__(self, size: int) -> None:
        self.size, self.store, self.traffic = size, {}, []
        self.groups = [_MemoryMailbox(rank, self).group(3600) for rank in range(size)]
        self._turns = [Semaphore(0) for _ in range(size)]
        self._ready, self._waiting = deque(), defaultdict(list)

    def post(self, key: str, data: bytes) -> None:
        self.store[key] = data
        self._ready.extend(self._waiting.pop(key, ()))

    def wait_for(self, key: str, rank: int) -> bytes:
        if key not in self.store:
            self._waiting[key].append(rank)
            self._pass_turn()
            self._turns[rank].acquire()
        return self.store[key]

    def _pass_turn(self) -> None:
        if self._ready:
            self._turns[self._ready.popleft()].release()

    def run(self, work: Callable[[int, object], object]) -> None:
        def in_turn(rank: int, group: object) -> None:
            self._turns[rank].acquire()
            try:
                work(rank, group)
            finally:
                self._pass_turn()

        self.traffic = [Traffic() for _ in self.groups]
        threads = [Thread(target=in_turn, args=pair) for pair in enumerate(self.groups)]
        for thread in threads:
            thread.start()
        self._ready.extend(range(self.size))
        self._pass_turn()
        for thread in threads:
            thread.join()


def measure(folder: Path, rounds: int, device: str) -> None:
    print(f"\n{'':<31}{'rank 0':>18}{'any other rank, at most':>36}")
    print(f"{'ranks':>6}{'leaves':>7}  {'call':<16}{'CPU s':>8}{'requests':>10}", end="")
    print(f"{'requests':>12}{'sent KB':>10}{'received KB':>14}")
    # One real rank does not have the objects of all the others to look through.
    gc.disable()
    for kind, jobs in ((StoreJob, ON_A_STORE), (MemoryJob, IN_MEMORY)):
        for size, leaves in jobs.items():
            _measure_job(kind(size), leaves, emptied(folder))
            gc.collect()
    gc.enable()


def _measure_job(job: StoreJob | MemoryJob, leaves: int, folder: Path) -> None:
    states = [_state(rank, job.size, leaves) for rank in range(job.size)]
    runs = [relume.Run(folder, background=False, group=group) for group in job.groups]

    def train_and_save(rank: int) -> None:
        for shard in states[rank]["model"].values():
            shard.held += 1
        runs[rank].save(2, states[rank] | {"step": 2})

    calls = {
        "first save": lambda rank: runs[rank].save(1, states[rank]),
        "steady save": train_and_save,
        "stop_requested": lambda rank: runs[rank].stop_requested(),
    }
    for name, call in calls.items():
        seconds = {}

        def timed(rank: int, group: object, call=call, seconds=seconds) -> None:
            began = time.thread_time()
            call(rank)
            seconds[rank] = time.thread_time() - began

        job.run(timed)
        first, *others = job.traffic
        print(
            f"{job.size:>6}{leaves:>7}  {name:<16}{seconds[0]:>8.2f}{first.requests:>10}"
            f"{max(traffic.requests for traffic in others):>12}"
            f"{max(traffic.sent for traffic in others) / 1e3:>10.1f}"
            f"{max(traffic.received for traffic in others) / 1e3:>14.1f}",
            flush=True,
        )
    for run in runs:
        run.close()
    with relume.open(runs[0].path(2)) as checkpoint:
        column = checkpoint.read("model/blocks.7.weight")[:, 0]
    if (column != np.arange(job.size).repeat(ROWS) + 1).any():
        raise SystemExit(f"{job.size} ranks saved wrong values")

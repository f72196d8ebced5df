"""Interleaved timing, control of the page cache, and the printed table."""

import gc
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median


def files(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()]


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        with _opened(path) as descriptor:
            os.fsync(descriptor)


def evict(folder: Path) -> None:
    for file in files(folder):
        with _opened(file) as descriptor:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    buffer = bytearray(4 << 20)
    for file in files(folder):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def proc(field: str, file: str = "self/status") -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc", file).read_text())[1])


def counted(field: str, action: Callable[[], object]) -> int:
    """Give the bytes that this process reads (`rchar`) or writes (`wchar`) during an action."""
    before = proc(field, "self/io")
    action()
    return proc(field, "self/io") - before


def emptied(folder: Path) -> Path:
    """Remove what a round left, and let the disk finish with it before the next is timed."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.sync()
    return folder


class Timings:
    """Seconds by work and by contender."""

    def __init__(self) -> None:
        self.seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def time(self, work: str, name: str, action: Callable[[], object]) -> None:
        gc.collect()
        began = time.perf_counter()
        action()
        self.seconds[work][name].append(time.perf_counter() - began)

    @contextmanager
    def cpu(self, work: str, name: str) -> Iterator[None]:
        """Count the CPU time of all threads, apart from that of the collection before a timing."""
        gc.collect()
        gc.freeze()
        began = time.process_time()
        yield
        self.seconds[work][name].append(time.process_time() - began)
        gc.unfreeze()

    def ratio(self, work: str, name: str, other: str = "relume") -> float:
        return median(self.seconds[work][name]) / median(self.seconds[work][other])

    def show(self, baselines: dict[str, str] | None = None) -> None:
        """Print each contender's time as a multiple of relume's from the same framework."""
        for work, by_name in self.seconds.items():
            print(f"\n{work:<34}{'median s':>9}{'range':>17}{'x relume':>10}")
            for name, times in by_name.items():
                ours = by_name[(baselines or {}).get(name, "relume")]
                ratio = "" if name.startswith("relume") else f"{median(times) / median(ours):.2f}"
                spread = f"{min(times):.3f} to {max(times):.3f}"
                print(f"  {name:<32}{median(times):>9.3f}{spread:>17}{ratio:>10}", flush=True)

"""The data files of one read. Each is open only while its part of the read is under way."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import Lock

from relume.plugin import Location
from relume_safetensors._formats.relume.disk import DiskSource
from relume_safetensors._formats.relume.layout import DataFile
from relume_safetensors._formats.relume.remote import RemoteSource


class Sources:
    """Keeps a file open from its first use to its last. `uses` has its number once for each.

    Threads that take the uses in order of file have at most one file open each, and one more.
    """

    def __init__(self, folder: Location, files: Sequence[DataFile], uses: Iterable[int]) -> None:
        self._folder, self._files = folder, files
        self._uses_left = Counter(uses)
        self._open: dict[int, DiskSource] = {}
        self._lock = Lock()
        self.threads = RemoteSource.threads if folder.fs else DiskSource.threads

    @contextmanager
    def using(self, file: int) -> Iterator[DiskSource | RemoteSource]:
        name = self._files[file].name
        if self._folder.fs:
            yield RemoteSource(self._folder / name)
            return
        with self._lock:
            if (source := self._open.get(file)) is None:
                source = self._open[file] = DiskSource(self._folder / name)
        yield source
        with self._lock:
            self._uses_left[file] -= 1
            if self._uses_left[file]:
                return
            del self._open[file]
        source.close()

    def close(self) -> None:
        """Close what a failed read has left open."""
        with ExitStack() as stack:
            while self._open:
                stack.callback(self._open.popitem()[1].close)

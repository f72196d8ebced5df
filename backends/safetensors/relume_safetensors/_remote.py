"""Data files in an object store."""

from relume.plugin import Location


class RemoteSink:
    """A new object, written in order."""

    threads = 1

    def __init__(self, location: Location, size: int) -> None:
        self._file = location.fs.open(location.path, "wb")

    def write(self, start: int, data: memoryview) -> None:
        self._file.write(data)

    def finish(self) -> None:
        self._file.close()

    def close(self) -> None:
        self._file.close()


class RemoteSource:
    """An object that several threads read by range."""

    threads = 8

    def __init__(self, location: Location) -> None:
        self._location = location

    def read(
        self, start: int, stop: int, scratch: memoryview, into: memoryview | None
    ) -> memoryview:
        return memoryview(self._location.read(start, stop - start))

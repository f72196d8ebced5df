"""One HDF5 file: a dataset for each leaf under /state, and relume's manifest in /manifest."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from relume import CorruptError
from relume.plugin import Leaf, Location, Reader, Record, Team, decode_manifest, encode_manifest
from relume_hdf5.plugin import MARK


class Hdf5Format:
    def open(self, location: Location, *, trust: bool) -> Reader:
        return Hdf5Reader(location)

    def write(self, location: Location, record: Record, *, overwrite: bool, team: Team) -> None:
        manifest = np.frombuffer(encode_manifest(record), np.uint8)
        # `staged` syncs the finished file, and moves it into place in one atomic step.
        with location.staged(overwrite=overwrite) as path, open(path, "w+b") as stream:
            # From this version on, HDF5 checksums its own structures. The manifest covers the data.
            with h5py.File(stream, "w", libver="v110", userblock_size=512) as file:
                file["manifest"] = manifest
                for leaf in record.stored:
                    file[dataset_name(leaf)] = leaf.read().view(stored_dtype(leaf))
            stream.seek(0)
            stream.write(MARK)


class Hdf5Reader(Reader):
    def __init__(self, location: Location) -> None:
        self._location = location
        with ExitStack() as opened, damage_in(location):
            stream = opened.enter_context(location.open())
            self._file = opened.enter_context(h5py.File(stream, "r"))
            record, _ = decode_manifest(self._file["manifest"][...].tobytes(), location)
            self._opened = opened.pop_all()
        super().__init__(record, self.fetch, location)

    def fetch(self, leaf: Leaf) -> NDArray[Any]:
        """Give a whole leaf. The base class verifies it, and cuts out the parts that are wanted."""
        with damage_in(self._location):
            values: NDArray[Any] = self._file[dataset_name(leaf)][...]
            return values.view(leaf.dtype)

    def close(self) -> None:
        super().close()
        self._opened.close()


def dataset_name(leaf: Leaf) -> str:
    """Give /state/PATH. The values of a later rank have a root of their own."""
    root = "state" + leaf.name.removeprefix(leaf.path)
    # To HDF5, "." is the present group.
    return "/".join([root, *("%2E" if key == "." else key for key in leaf.path.split("/") if key)])


def stored_dtype(leaf: Leaf) -> np.dtype[Any]:
    """HDF5 lacks bfloat16 and the smaller types, so they are stored as their bits."""
    is_numpy = leaf.dtype.type.__module__ == "numpy"
    return leaf.dtype if is_numpy else np.dtype(f"u{leaf.dtype.itemsize}")


@contextmanager
def damage_in(location: Location) -> Iterator[None]:
    """Report a malformed file as damaged, and let a failure of the storage pass."""
    try:
        yield
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        # A seek to a damaged offset gives EINVAL. Any other errno comes from the storage.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise CorruptError(f"{location} is damaged: {error!a}; use another copy") from error

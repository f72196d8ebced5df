"""Declares the format. Every program that uses relume imports this, so it leaves h5py alone."""

from relume.plugin import Backend, FormatSpec, Location, hookimpl

MARK = b"relume-hdf5\n"
"""The start of the user block, which HDF5 leaves to the application."""


def recognise(location: Location) -> int:
    return 100 if location.head.startswith(MARK) else 0


@hookimpl
def relume_backend() -> Backend:
    hdf5 = FormatSpec(
        name="hdf5",
        factory="relume_hdf5._format:Hdf5Format",
        capabilities=frozenset({"write", "overwrite", "contract", "checksums", "remote"}),
        requires=("h5py",),
        recognise=recognise,
        suffixes=(".hdf5",),
    )
    return Backend(api=1, formats=(hdf5,))

"""Declares the roles of this backend."""

from relume.plugin import Backend, FormatSpec, FrameworkSpec, hookimpl
from relume_pickle._marks import recognise


@hookimpl
def relume_backend() -> Backend:
    pickled = FrameworkSpec(
        name="pickled",
        factory="relume_pickle._pickled:PickleFramework",
        modules=("relume_pickle",),
        kit="relume_pickle._kit:Kit",
    )
    files = FormatSpec(
        name="pickle",
        factory="relume_pickle._format:PickleFormat",
        capabilities=frozenset({"write", "overwrite", "contract", "checksums", "remote"}),
        recognise=recognise,
        suffixes=(".pkl", ".pickle"),
    )
    return Backend(api=1, frameworks=(pickled,), formats=(files,))

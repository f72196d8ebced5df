"""Declares the roles of this backend."""

from relume.plugin import Backend, FrameworkSpec, hookimpl
from relume_pickle._formats.specs import FORMATS


@hookimpl
def relume_backend() -> Backend:
    pickled = FrameworkSpec(
        name="pickled",
        factory="relume_pickle._framework.framework:PickleFramework",
        modules=("relume_pickle",),
        kit="relume_pickle._kit:PickleKit",
    )
    return Backend(api=1, frameworks=(pickled,), formats=FORMATS)

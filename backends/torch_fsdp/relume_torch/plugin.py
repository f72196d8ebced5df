"""Declares the roles of this backend."""

from relume.plugin import Backend, FrameworkSpec, GroupSpec, hookimpl
from relume_torch._formats import FORMATS


@hookimpl
def relume_backend() -> Backend:
    framework = FrameworkSpec(
        name="torch",
        factory="relume_torch._framework:Torch",
        capabilities=frozenset({"trainable", "ties", "sharding", "abstract", "random"}),
        requires=("torch",),
        extra="relume[torch]",
        modules=("torch", "relume_torch"),
        kit="relume_torch._kit:Kit",
    )
    group = GroupSpec(
        name="torch",
        factory="relume_torch._group:Distributed",
        requires=("torch",),
        extra="relume[torch]",
        kit="relume_torch._kit:GroupKit",
    )
    return Backend(api=1, frameworks=(framework,), formats=FORMATS, groups=(group,))

"""Declares the roles of this backend."""

from relume.plugin import Backend, FrameworkSpec, GroupSpec, hookimpl
from relume_torch._formats.specs import FORMATS


@hookimpl
def relume_backend() -> Backend:
    framework = FrameworkSpec(
        name="torch",
        factory="relume_torch._framework.framework:TorchFramework",
        capabilities=frozenset({"trainable", "ties", "sharding", "abstract", "random"}),
        requires=("torch",),
        extra="relume[torch]",
        modules=("torch", "relume_torch"),
        kit="relume_torch._kit:TorchKit",
        wrappers=True,
    )
    group = GroupSpec(
        name="torch",
        factory="relume_torch._group:TorchEngine",
        requires=("torch",),
        extra="relume[torch]",
        kit="relume_torch._kit:TorchGroupKit",
    )
    return Backend(api=1, frameworks=(framework,), formats=FORMATS, groups=(group,))

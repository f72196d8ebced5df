"""Declares the roles of this backend."""

from relume.plugin import Backend, FrameworkSpec, GroupSpec, hookimpl
from relume_jax._formats.specs import FORMATS


@hookimpl
def relume_backend() -> Backend:
    framework = FrameworkSpec(
        name="jax",
        factory="relume_jax._framework.framework:JaxFramework",
        # Any class at all may be registered as a pytree node.
        modules=("jax", "jaxlib", "flax", "optax", "builtins"),
        capabilities=frozenset({"trainable", "ties", "sharding", "abstract", "donate"}),
        requires=("jax",),
        extra="relume[jax]",
        kit="relume_jax._kit:JaxKit",
    )
    group = GroupSpec(
        name="jax.distributed",
        factory="relume_jax._group:JaxEngine",
        requires=("jax",),
        extra="relume[jax]",
        kit="relume_jax._kit:JaxGroupKit",
    )
    return Backend(api=1, frameworks=(framework,), formats=FORMATS, groups=(group,))

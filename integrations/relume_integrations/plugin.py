"""Declares the other libraries whose objects need more than the core's general rules."""

from relume.plugin import Backend, FrameworkSpec, hookimpl


@hookimpl
def relume_backend() -> Backend:
    loaders = FrameworkSpec(
        name="loaders",
        factory="relume_integrations._loaders.framework:LoaderFramework",
        modules=("accelerate", "datasets", "lightning", "lightning_fabric", "torchdata"),
        kit="relume_integrations._loaders.kit:LoaderKit",
    )
    return Backend(api=1, frameworks=(loaders,))

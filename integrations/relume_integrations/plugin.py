"""Declares the other libraries whose objects need more than the core's general rules."""

from relume.plugin import Backend, FrameworkSpec, LayoutSpec, hookimpl


@hookimpl
def relume_backend() -> Backend:
    loaders = FrameworkSpec(
        name="loaders",
        factory="relume_integrations._loaders.framework:LoaderFramework",
        modules=(
            "accelerate",
            "datasets",
            "lightning",
            "lightning_fabric",
            "torchdata",
            "torchtitan",
        ),
        kit="relume_integrations._loaders.kit:LoaderKit",
    )
    omegaconf = FrameworkSpec(
        name="omegaconf",
        factory="relume_integrations._configs.omegaconf:OmegaConfFramework",
        modules=("omegaconf",),
        requires=("omegaconf",),
        kit="relume_integrations._configs.omegaconf:OmegaConfKit",
    )
    pydantic = FrameworkSpec(
        name="pydantic",
        factory="relume_integrations._configs.pydantic:PydanticFramework",
        modules=("pydantic",),
        requires=("pydantic",),
        kit="relume_integrations._configs.pydantic:PydanticKit",
    )
    hub = LayoutSpec(
        name="hub",
        factory="relume_integrations._hub.layout:HubLayout",
        requires=("torch", "transformers"),
    )
    return Backend(api=1, frameworks=(loaders, omegaconf, pydantic), layouts=(hub,))

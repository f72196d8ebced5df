"""Declares the roles of this backend."""

from relume.plugin import Backend, FrameworkSpec, hookimpl


@hookimpl
def relume_backend() -> Backend:
    capabilities = frozenset({"trainable", "ties", "random"})
    tensorflow = FrameworkSpec(
        name="tf",
        factory="relume_tf._framework:TensorFlow",
        capabilities=capabilities,
        requires=("tensorflow",),
        extra="relume[tf]",
        modules=("tensorflow", "tf_keras"),
        kit="relume_tf._kit:Kit",
    )
    keras = FrameworkSpec(
        name="keras",
        factory="relume_tf._framework:Keras",
        capabilities=capabilities,
        requires=("keras",),
        extra="relume[tf]",
        modules=("keras",),
        kit="relume_tf._kit:KerasKit",
    )
    return Backend(api=1, frameworks=(tensorflow, keras))

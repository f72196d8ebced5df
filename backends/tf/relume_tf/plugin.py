"""Declares the roles of this backend."""

from relume.plugin import Backend, FrameworkSpec, GroupSpec, hookimpl
from relume_tf._formats import FORMATS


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
    workers = GroupSpec(
        name="tf.distribute",
        factory="relume_tf._group:Workers",
        requires=("tensorflow",),
        extra="relume[tf]",
        kit="relume_tf._kit:GroupKit",
    )
    return Backend(api=1, frameworks=(tensorflow, keras), formats=FORMATS, groups=(workers,))

"""Declares the roles of this backend."""

from relume.plugin import Backend, FrameworkSpec, GroupSpec, LayoutSpec, hookimpl
from relume_tf._formats.specs import FORMATS


@hookimpl
def relume_backend() -> Backend:
    capabilities = frozenset({"trainable", "ties", "random"})
    tensorflow = FrameworkSpec(
        name="tf",
        factory="relume_tf._framework.framework:TensorFlowFramework",
        capabilities=capabilities,
        requires=("tensorflow",),
        extra="relume[tf]",
        modules=("tensorflow", "tf_keras"),
        kit="relume_tf._kit:TensorFlowKit",
    )
    keras = FrameworkSpec(
        name="keras",
        factory="relume_tf._framework.framework:KerasFramework",
        capabilities=capabilities,
        requires=("keras",),
        extra="relume[tf]",
        modules=("keras",),
        kit="relume_tf._kit:KerasKit",
    )
    workers = GroupSpec(
        name="tf.distribute",
        factory="relume_tf._group:TensorFlowEngine",
        requires=("tensorflow",),
        extra="relume[tf]",
        kit="relume_tf._kit:TensorFlowGroupKit",
    )
    untracked = LayoutSpec(
        name="tf.train",
        factory="relume_tf._framework.untracked:UntrackedLayout",
        requires=("tensorflow",),
        extra="relume[tf]",
    )
    return Backend(
        api=1,
        frameworks=(tensorflow, keras),
        formats=FORMATS,
        groups=(workers,),
        layouts=(untracked,),
    )

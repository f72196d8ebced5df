"""Declares the framework. Every program that uses relume imports this, so it leaves MLX alone."""

from relume.plugin import Backend, FrameworkSpec, hookimpl


@hookimpl
def relume_backend() -> Backend:
    mlx = FrameworkSpec(
        name="mlx",
        factory="relume_mlx._framework:MlxFramework",
        capabilities=frozenset({"trainable", "ties", "random"}),
        requires=("mlx",),
        modules=("mlx",),
        kit="relume_mlx._kit:MlxKit",
    )
    return Backend(api=1, frameworks=(mlx,))

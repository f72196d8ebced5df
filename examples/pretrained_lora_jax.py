"""Load a pretrained Orbax checkpoint into a subtree of a sharded JAX model with LoRA layers.

    python examples/pretrained_lora_jax.py FOLDER

To see it sharded on a CPU, set XLA_FLAGS=--xla_force_host_platform_device_count=8.
"""

import sys
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import relume

WIDTH, HIDDEN, RANK = 16, 32, 4
BACKBONE = "params/backbone/"


class Adapter(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        a = self.param("a", nn.initializers.lecun_normal(), (x.shape[-1], RANK))
        b = self.param("b", nn.initializers.zeros, (RANK, self.features))
        return x @ a @ b


class LoraLinear(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (x.shape[-1], self.features)
        w = self.param("w", nn.initializers.lecun_normal(), shape, jnp.bfloat16)
        return x @ w + Adapter(self.features, name="lora")(x)


class Backbone(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.gelu(LoraLinear(HIDDEN, name="up")(x))
        # The pretrained model had a layer here, so it saved this weight as `down/w`.
        return x @ self.param("down", nn.initializers.lecun_normal(), (HIDDEN, WIDTH), jnp.bfloat16)


class Policy(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(8, name="head")(Backbone(name="backbone")(x))


def source(target: str, saved: Collection[str]) -> str | None:
    """Map the backbone to the pretrained `params`, and a weight `x` to a saved `x/w`.

    It is asked about the target's arrays only. So a target that has `x/w` is never asked about `x`.
    """
    if not target.startswith(BACKBONE):
        return None
    name = "params/" + target.removeprefix(BACKBONE)
    return f"{name}/w" if name not in saved and f"{name}/w" in saved else name


def untrained(variables: Any) -> list[str]:
    """Name the adapters and the head, of which a model may have none."""
    keys = [keys for keys, _ in jax.tree.leaves_with_path(variables)]
    paths = [jax.tree_util.keystr(each, simple=True, separator="/") for each in keys]
    return [path for path in paths if "/lora/" in path or path.startswith("params/head/")]


def load_pretrained(path: Path, variables: Any) -> Any:
    with relume.open(path) as checkpoint:
        # A restore looks for leftovers only in the items that it reads.
        if others := [name for name in checkpoint.leaves if not name.startswith("params/")]:
            warnings.warn(f"only the checkpoint has {', '.join(others)}", stacklevel=2)
    return relume.restore(
        path,
        variables,
        sources=source,
        keep=untrained(variables),  # These keep their initial values. No others may.
        unexpected="warn",
        cast=True,
        donate=True,  # Each initial array is freed as its replacement arrives.
    )


def initial_variables() -> Any:
    def init() -> Any:
        return Policy().init(jax.random.key(0), jnp.ones((1, WIDTH)))

    mesh = Mesh(np.array(jax.devices()), ("fsdp",))

    def sharding(array: jax.ShapeDtypeStruct) -> NamedSharding:
        divides = array.shape[0] % mesh.size == 0
        return NamedSharding(mesh, PartitionSpec("fsdp") if divides else PartitionSpec())

    return jax.jit(init, out_shardings=jax.tree.map(sharding, jax.eval_shape(init)))()


def publish_pretrained(path: Path) -> dict[str, Any]:
    """Stand in for someone else's float32 checkpoint, written by Orbax alone."""
    shapes = {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH), "vision": (4, WIDTH)}
    random = np.random.default_rng(0)
    params = {name: {"w": random.random(shape, np.float32)} for name, shape in shapes.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path.absolute(), {"params": params}, force=True)
    return params


def main(folder: Path) -> Any:
    publish_pretrained(folder / "pretrained")
    variables = load_pretrained(folder / "pretrained", initial_variables())
    for path, array in jax.tree.leaves_with_path(variables):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        print(f"{name:30}{array.dtype!s:10}{array.sharding.spec}")
    return variables


if __name__ == "__main__":
    main(Path(sys.argv[1]))

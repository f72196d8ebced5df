"""relume beside Orbax, if that is installed, in a loop that donates its state."""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from loop import ROUNDS, Saver, shrunk_state, time_saves
from timing import emptied, evict, sync

import relume

try:
    import orbax.checkpoint as ocp
except ImportError:
    ocp = None


@partial(jax.jit, donate_argnums=(0, 1))
def step(state, square):
    for _ in range(8):
        square @= square
    return jax.tree.map(lambda array: array + 1, state), square


def main(folder: Path, shrink: int) -> None:
    print(f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}")
    state = {name: jnp.array(array) for name, array in shrunk_state(shrink).items()}
    square, other = jnp.eye(-(-4096 // shrink)), folder / "other"
    orbax = ocp and ocp.StandardCheckpointer()

    def train() -> None:
        nonlocal state, square
        state, square = jax.block_until_ready(step(state, square))

    with relume.Run(folder / "run", keep_last=1) as run:
        savers = {"relume": Saver(lambda number: run.save(number, state), run.wait)}
        if orbax:
            savers["Orbax"] = Saver(
                lambda _: orbax.save(other / "s", state), orbax.wait_until_finished
            )
        else:
            print("Orbax is not installed, so it is left out")
        timings = time_saves(savers, train, other, shrink)

    abstract = {
        name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        for name, array in state.items()
    }
    relume.save(emptied(other) / "relume", state)
    restores, restored = {"relume": lambda: relume.restore(other / "relume", dict(abstract))}, {}
    if orbax:
        orbax.save(other / "orbax", state)
        orbax.wait_until_finished()
        restores["Orbax"] = lambda: orbax.restore(other / "orbax", abstract)
    sync(other)

    def finish(name: str) -> None:
        restored.update(jax.block_until_ready(restores[name]()))

    for _ in range(ROUNDS):
        for name in restores:
            restored.clear()
            evict(other)
            timings.time("cold restore", name, partial(finish, name))
            if not all(np.array_equal(restored[key], array) for key, array in state.items()):
                sys.exit(f"{name} restored wrong values")
    timings.show()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

"""The stall and the CPU time of a background save, and what a verified resume costs."""

from functools import partial
from pathlib import Path
from statistics import median

import jax
import orbax.checkpoint as ocp
import states
import targets
import torch
import torch.distributed.checkpoint as dcp
from contenders import plain_copy
from timing import Timings, counted, emptied, evict, sync

import relume

STALL, RESUME = "1.49 GB, stall of a background save", "1.49 GB, cold resume"
CPU = "1.49 GB, CPU time of a whole save"


def measure(folder: Path, rounds: int, device: str) -> Timings:
    arrays = states.large()
    state = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    tree = {name: jax.device_put(array) for name, array in arrays.items()}
    del arrays
    timings, orbax, pending = Timings(), ocp.StandardCheckpointer(), []
    other = emptied(folder) / "other"
    with (
        relume.Run(folder / "torch", keep_last=1) as run,
        relume.Run(folder / "jax", keep_last=1) as jax_run,
    ):
        stalls = {
            "relume": (lambda: run.save(step, state), run.wait),
            "a plain copy": (plain_copy(state, device), lambda: None),
            "DCP": (
                lambda: pending.append(dcp.async_save(state, checkpoint_id=other, no_dist=True)),
                lambda: pending.pop().result(),
            ),
            "relume from JAX": (lambda: jax_run.save(step, tree), jax_run.wait),
            "Orbax": (lambda: orbax.save(other / "s", tree), orbax.wait_until_finished),
        }
        for step in range(rounds + 1):
            # Everything changes, as in training, or nothing would be copied or written.
            torch._foreach_add_(list(state.values()), 1)
            tree = jax.block_until_ready(jax.tree.map(lambda array: array + 1, tree))
            # The first save allocates the buffers, and is not counted.
            counting = timings if step else Timings()
            for name, (start, wait) in stalls.items():
                emptied(other)
                with counting.cpu(CPU, name):
                    counting.time(STALL, name, start)
                    wait()

        dcp.save(state, checkpoint_id=emptied(other), no_dist=True)
        sync(other)
        resumes = {
            "relume": lambda: run.resume(state),
            "relume.restore": lambda: relume.restore(folder / "torch", state),
            "DCP": lambda: dcp.load(state, checkpoint_id=other, no_dist=True),
        }
        read = {name: [] for name in resumes}
        for _ in range(rounds):
            for name, resume in resumes.items():
                evict(folder)
                read[name].append(counted("rchar", partial(timings.time, RESUME, name, resume)))
    timings.show({"Orbax": "relume from JAX"})
    passes = median(read["relume"]) / sum(tensor.nbytes for tensor in state.values())
    for target, work, ratio in [
        (3, "CPU time of a save, in plain copies", timings.ratio(CPU, "relume", "a plain copy")),
        (1, "JAX's stall, over Orbax's", timings.ratio(STALL, "relume from JAX", "Orbax")),
        (1.5, "a cold resume, over a restore", timings.ratio(RESUME, "relume", "relume.restore")),
        (1, "passes of a resume over the storage", passes),
    ]:
        targets.at_most(target, work, ratio)
    return timings

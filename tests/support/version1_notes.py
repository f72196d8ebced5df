"""Models whose checkpoints note what is not restored, so that a restore can say if it differs.

Running this file writes any checkpoint that is not in tests/version1_extended yet; those that are
must never change.
"""

import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx, struct
from torch import nn

import relume
from version1_objects import EXTENDED
from version1_states import WEIGHT


class Tempered(nn.Module):
    def __init__(self, weight, temperature):
        super().__init__()
        self.weight, self.temperature = nn.Parameter(torch.tensor(weight)), temperature

    def forward(self, rows):
        return rows @ self.weight / self.temperature


def torch_state(trained, temperature=0.5, gain=2.0, shift=1.0):
    """A short value behind a function is noted as it is, and an array by its checksum."""
    model, shifts = Tempered(WEIGHT * trained, temperature), np.full(3, shift)
    model.register_forward_hook(lambda module, rows, output: output * gain + shifts[0])
    return {"model": model}


class Adapted(nnx.Module):
    def __init__(self, trained, alpha):
        self.base = nnx.Param(jnp.asarray(WEIGHT * trained))
        self.lora = nnx.LoRAParam(jnp.zeros(2))
        self.alpha = alpha


@struct.dataclass
class Average:
    total: jnp.ndarray
    decay: float = struct.field(pytree_node=False)


def nnx_state(trained, alpha=16, decay=0.5):
    """The base is a `Param`, which only the optimizer's `wrt` freezes."""
    model = Adapted(trained, alpha)
    optimizer = nnx.Optimizer(model, optax.sgd(0.25, momentum=0.5), wrt=nnx.LoRAParam)
    if trained:
        gradient = nnx.grad(lambda m: m.lora[...].sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
        optimizer.update(model, gradient(model))
    average = Average(jnp.full(2, 3.0 * trained), decay)
    return {"model": model, "optimizer": optimizer, "average": average}


def write_missing():
    for name, state in {"notes-torch": torch_state, "notes-nnx": nnx_state}.items():
        if not (EXTENDED / name).exists():
            relume.save(EXTENDED / name, state(True))


if __name__ == "__main__":
    # Under this module's own name, which the checkpoints store.
    from version1_notes import write_missing

    write_missing()

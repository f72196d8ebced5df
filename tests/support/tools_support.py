"""States and files that the tests of several commands share."""

import pickle
from pathlib import Path

import numpy as np

import relume


def state(step=7):
    embed = np.full((100, 20), step, np.float32)
    model = {"embed": embed, "blocks.0.w": np.ones(3), "blocks.1.w": np.ones(5), "head": embed}
    return {"model": model, "optimizer": {"mu": np.zeros(8)}, "step": step}


def data_file(path):
    return next(Path(path).glob("*.safetensors"))


def w(value):
    return np.full(2, value, np.float32)


def values(path):
    with relume.open(path) as checkpoint:
        found = checkpoint.record.leaves
        return {name: leaf.read().flat[0].item() for name, leaf in found.items()}


def training_state():
    tied = w(1)
    return {
        "model": {"a.w": tied, "b.w": tied, "ids": np.arange(2)},
        "opt_state": {"mu": {"a.w": w(2)}, "count": np.array(3.0)},
        "rng": np.array([0.5, 0.25]),
        "lr": np.array(0.1),
        "step": 5,
    }


def dump(state, path="weights/checkpoint.pkl"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(pickle.dumps(state))

"""The states that are timed, as NumPy arrays, and their forms in each framework."""

import os

import numpy as np

Arrays = dict[str, np.ndarray]

SHRINK = int(os.environ.get("RELUME_BENCH_SHRINK", "1"))
"""Divides the states, to try the benchmarks themselves quickly."""
_generator = np.random.default_rng(0)

_BLOCK = {
    "attention": (768, 2304), "attention_bias": (2304,), "projection": (768, 768),
    "projection_bias": (768,), "up": (768, 3072), "up_bias": (3072,), "down": (3072, 768),
    "down_bias": (768,), "norm1": (768,), "norm1_bias": (768,), "norm2": (768,),
    "norm2_bias": (768,),
}  # fmt: skip
GPT2_SHAPES = {"tokens": (50257, 768), "positions": (1024, 768)} | {
    f"block{index}_{name}": shape for index in range(12) for name, shape in _BLOCK.items()
}


def random(shape: int | tuple[int, ...]) -> np.ndarray:
    return _generator.random(shape, np.float32)


def large() -> Arrays:
    """GPT-2 small with two Adam moments: 438 leaves, 1.49 GB."""
    generator = np.random.default_rng(0)
    return {
        f"{part}_{name}": generator.random((shape[0] // SHRINK, *shape[1:]), np.float32)
        for part in ("weight", "mean", "variance")
        for name, shape in GPT2_SHAPES.items()
    }


def small(leaves: int = 10_000 // SHRINK) -> Arrays:
    """Leaves of 4 KiB each."""
    generator = np.random.default_rng(0)
    return {f"leaf{index}": generator.random(1024, np.float32) for index in range(leaves)}

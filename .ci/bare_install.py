"""Checks an installation of the wheel that has no framework. It writes to the current folder."""

import sys
from importlib.util import find_spec

import numpy as np

import relume

assert relume.__file__.startswith(sys.prefix), relume.__file__
assert not any(map(find_spec, ("torch", "jax", "tensorflow", "keras")))
assert {name: backend.error for name, backend in relume.backends().items()} == dict.fromkeys(
    ("integrations", "jax_orbax", "pickle", "safetensors", "tf", "torch_fsdp")
)

for path in ("checkpoint", "checkpoint.pkl", "checkpoint.safetensors"):
    relume.save(path, {"model": {"weight": np.arange(6.0).reshape(2, 3)}})
    assert relume.load(path)["model"]["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]

try:
    relume.save("other", {"weight": np.ones(1)}, format="orbax")
except relume.UnsupportedError as error:
    assert "relume[jax]" in str(error), error
else:
    raise AssertionError("Orbax was written without Orbax")
print("the wheel saves and loads with no framework")

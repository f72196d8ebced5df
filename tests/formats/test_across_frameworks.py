"""A tree saved from any framework restores into any other, in every format that can be written."""

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact

FORMATS = ["relume", "dcp", "orbax", "tf", "pickle", "safetensors", "torch"]
FRAMEWORKS = ["numpy", "torch", "jax", "tensorflow"]
VALUES = {
    "kernel": np.float32([[1.5, -0.0, np.nan], [1e-45, np.inf, 3]]),
    "half": np.array([0.1, -2], ml_dtypes.bfloat16),
    "count": np.array(7, np.int32),
    "mask": np.array([True, False]),
    "none": np.zeros((0, 2), np.float16),
}


def to_native(framework, values):
    module = pytest.importorskip(framework)
    if framework == "torch":
        tensor = module.empty(values.shape, dtype=getattr(module, values.dtype.name))
        tensor.reshape(-1).view(module.uint8).numpy()[:] = values.reshape(-1).view(np.uint8)
        return tensor
    if framework == "jax":
        return module.numpy.array(values)
    return module.Variable(values) if framework == "tensorflow" else values.copy()


def to_numpy(framework, array):
    if framework != "torch":
        return np.asarray(array)
    data = array.reshape(-1).view(pytest.importorskip("torch").uint8).numpy()
    return data.view(str(array.dtype).removeprefix("torch.")).reshape(array.shape)


def make_state(framework, change, step):
    arrays = {name: to_native(framework, change(values)) for name, values in VALUES.items()}
    return {"params": {"layers": [arrays.pop("kernel")], 0: arrays}, "step": step}


def test_every_writable_format_is_covered():
    specs = [spec for backend in relume.backends().values() for spec in backend.formats]
    assert {spec.name for spec in specs if "write" in spec.capabilities} >= set(FORMATS)


@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_framework_restores_it(path, format, source):
    relume.save(path, make_state(source, np.copy, (3, "warm")), format=format)
    assert relume.open(path).format == format
    for framework in FRAMEWORKS:
        state = relume.restore(path, make_state(framework, np.zeros_like, None))
        arrays = {"kernel": state["params"]["layers"][0], **state["params"][0]}
        assert {*map(type, arrays.values())} == {type(to_native(framework, VALUES["mask"]))}
        assert_exact({name: to_numpy(framework, array) for name, array in arrays.items()}, VALUES)
        assert state["step"] == (3, "warm")

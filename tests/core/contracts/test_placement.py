"""The target says where each leaf goes, and the checkpoint never does."""

from dataclasses import replace

import numpy as np
import pytest

import relume
from relume._contracts.placement import STAGED_BYTES
from relume.plugin import Array, Box
from toy_framework import Immutable, Stateful, Tensor, shard

VALUES = np.arange(6.0)


def test_each_leaf_goes_to_the_device_of_its_own_target(path):
    relume.save(path, [Immutable(VALUES, "saved on"), Immutable(VALUES, "saved on")])
    restored = relume.restore(path, [Immutable(0 * VALUES, device) for device in ("one", "two")])
    assert [(array.device, array.values[-1]) for array in restored] == [("one", 5), ("two", 5)]


def test_a_replaced_leaf_is_made_like_the_array_that_it_replaces(path):
    relume.save(path, Stateful({"w": VALUES}))
    made = relume.restore(path, Stateful({"w": Immutable([0], "two")})).state["w"]
    assert (made.device, made.values.tolist()) == ("two", VALUES.tolist())


@pytest.mark.parametrize(("framework", "kind"), [("toy", Tensor), ("not here", np.ndarray)])
def test_with_no_array_to_go_by_its_framework_makes_it_or_else_numpy(tmp_path, framework, kind):
    relume.save(tmp_path / "first", VALUES)
    with relume.open(tmp_path / "first") as first:
        relume.save(tmp_path / "second", {"w": replace(first.record.tree, framework=framework)})
    made = relume.restore(tmp_path / "second", {"w": None})["w"]
    assert type(made) is kind and getattr(made, "values", made).tolist() == VALUES.tolist()


def test_a_rank_gets_only_the_box_that_it_holds(path):
    relume.save(path, VALUES)
    assert relume.restore(path, shard(0 * VALUES, 1, 3)).values.tolist() == [2, 3]


class Device(Array):
    def __init__(self, size, dtype, staging):
        super().__init__((size,), np.dtype(dtype))
        self.staging, self.taken = staging, []

    def buffer(self, box):
        return np.empty(box.shape, self.dtype)

    def put(self, box, buffer):
        self.taken.append(box)


@pytest.mark.parametrize(
    ("staging", "dtype", "count"),
    [("none", "u1", 1), ("whole", "u1", 1), ("chunks", "u1", 2), ("whole", "i2", 4)],
)
def test_a_box_is_divided_only_for_chunks_or_for_a_cast(path, staging, dtype, count):
    size = STAGED_BYTES + 1
    relume.save(path, np.zeros(size, "u1"))
    relume.restore(path, device := Device(size, dtype, staging), cast=True)
    assert len(device.taken) == count and sum(map(Box.size.fget, device.taken)) == size


def test_donation_frees_what_is_replaced_unless_the_target_still_uses_it(path):
    relume.save(path, dict.fromkeys("abc", VALUES))
    alone, shared = Immutable(0 * VALUES), Immutable(0 * VALUES)
    relume.restore(path, {"a": alone, "b": shared, "c": shared}, keep=["c"], donate=True)
    assert (alone.freed, shared.freed) == (True, False)

import pickle

import numpy as np
import pytest

import relume
from format_support import Trap
from relume_pickle import Pickled


@pytest.mark.parametrize("name", ["folder", "file.pkl"])
def test_a_pickled_object_comes_back_in_place(tmp_path, name):
    relume.save(tmp_path / name, {"item": Pickled(slice(1, 5)), "list": [Pickled(...)]})
    target = {"item": (item := Pickled()), "list": [Pickled()]}
    relume.restore(tmp_path / name, target, trust=True)
    assert (item.value, target["list"][0].value) == (slice(1, 5), ...)


def test_a_pickled_object_runs_only_in_a_trusted_restore(path, tmp_path):
    sprung = tmp_path / "sprung"
    relume.save(path, {"item": Pickled(Trap(sprung)), "w": np.ones(2)})
    target = {"w": np.zeros(2), "item": Pickled()}
    with pytest.raises(relume.UntrustedError, match=r"item.*trust=True") as refusal:
        relume.restore(path, target)
    assert not refusal.value.modified and not target["w"].any()
    assert type(relume.load(path, trust=True)["item"]["pickle"]) is bytes
    assert relume.check(path, target, trust=True).ok
    relume.restore(path, target, keep=["item"])
    assert not sprung.exists()
    relume.restore(path, target, trust=True)
    assert sprung.exists()


def test_what_cannot_be_pickled_is_refused_by_path(path):
    with pytest.raises(relume.UnsupportedError, match="hooks/0"):
        relume.save(path, {"hooks": [Pickled(lambda: 0)]})


def test_a_pickled_target_refuses_a_plain_value(path):
    relume.save(path, {"item": 3})
    with pytest.raises(relume.ContractError, match="item"):
        relume.restore(path, {"item": Pickled()}, trust=True)


def test_checkpoints_and_pickles_name_the_class_as_they_always_have(path):
    relume.save(path, {"item": Pickled(1)})
    with relume.open(path) as checkpoint:
        assert checkpoint.record.tree["item"].kind == "relume_pickle._pickled:Pickled"
    assert pickle.loads(b"crelume_pickle._pickled\nPickled\n.") is Pickled


def test_a_large_pickle_stays_out_of_the_manifest(path):
    table = bytes(range(256)) * 8192
    relume.save(path, {"table": Pickled(table)})
    assert relume.open(path).leaves["table/pickle"].nbytes > len(table)
    assert relume.restore(path, {"table": Pickled()}, trust=True)["table"].value == table

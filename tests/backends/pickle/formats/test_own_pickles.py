import gzip
import pickle
from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from format_support import assert_damage_found, awkward_state, each_flip, run_without


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.pkl"


@pytest.mark.parametrize("unpickle", [pickle.loads, pickle._loads])
def test_pickle_itself_gives_the_plain_tree(file, unpickle):
    state = awkward_state() | {"large": np.arange(50_000.0), "long": ["x" * 100_000, 1]}
    relume.save(file, state, metadata={"note": 1})
    found = unpickle(file.read_bytes())
    assert_exact(found, state)
    assert found["embed"] is found["head"]
    assert found["embed"].flags.writeable


def test_it_opens_with_numpy_alone(file):
    relume.save(file, {"w": np.arange(3), "d": defaultdict(lambda: 1, a=2), "rng": relume.RNG()})
    code = "import pickle; t = pickle.load(open(sys.argv[1], 'rb')); print(t['w'], t['d']['a'])"
    assert run_without(["relume", "relume_pickle", "ml_dtypes"], code, file) == "[0 1 2] 2"


@pytest.mark.parametrize("dtype", [">f4", np.longdouble, ml_dtypes.int4, ml_dtypes.float8_e3m4])
def test_any_dtype_is_kept(file, dtype):
    relume.save(file, values := np.arange(3).astype(dtype))
    assert_exact(relume.load(file), values)
    assert_exact(pickle.loads(file.read_bytes()), values)


def test_the_contract_is_kept(file):
    state = {"base": np.ones(4), "lora": np.arange(2.0)}
    relume.save(file, state, trainable=["lora"], omit=["base"], metadata={"step": 3})
    assert relume.open(file).metadata == {"step": 3}
    assert pickle.loads(file.read_bytes())["base"] is None
    target = relume.restore(file, {"base": np.ones(4), "lora": np.zeros(2)}, trainable=["lora"])
    assert_exact(target, state)
    with pytest.raises(relume.ContractError, match="base"):
        relume.restore(file, {"base": np.zeros(4), "lora": np.zeros(2)})
    with pytest.raises(relume.ContractError, match="train"):
        relume.restore(file, state, trainable=["**"])


def test_it_may_be_gzipped_afterwards(file, path):
    relume.save(file, awkward_state(), metadata={"step": 3})
    path.write_bytes(gzip.compress(file.read_bytes()))
    assert_exact(relume.load(path), awkward_state())
    assert relume.open(path).metadata == {"step": 3}


def test_every_flipped_bit_and_every_cut_is_found(file):
    relume.save(file, {"w": np.arange(2.0), "none": np.zeros(0), "step": 7})
    for _ in each_flip(file):
        assert_damage_found(file)
    whole = file.read_bytes()
    for size in range(2, len(whole), 3):
        file.write_bytes(whole[:size])
        assert_damage_found(file)


def test_a_later_version_is_named(file):
    relume.save(file, {"step": 1})
    file.write_bytes(file.read_bytes().replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(relume.VersionError):
        relume.open(file)

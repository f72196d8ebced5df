import argparse
import copyreg
import dataclasses
import enum
import functools
import gzip
import pickle
import sys
from collections import namedtuple
from contextlib import contextmanager
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from format_support import Trap, awkward_state, run_without

PROTOCOLS = range(6)
Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Settings:
    rate: float
    weights: np.ndarray


@dataclasses.dataclass(slots=True)
class Slotted:
    width: int


class Mode(enum.Enum):
    FAST = "fast"


class Options(dict):
    pass


def dump(path, value, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_protocol_reads_exactly(path, protocol):
    cube = np.arange(240.0).reshape(4, 6, 10)
    state = awkward_state() | {
        "layouts": [cube, np.asfortranarray(cube), cube.transpose(1, 2, 0), cube[::2, 1:]],
        "dates": np.array(["2020-01-02"], "M8[D]"),
        "records": np.array([(1, [2.0, 3.0])], [("n", "i2"), ("v", "f4", (2,))]),
        "scalars": [np.bool_(True), np.int64(-3), ml_dtypes.bfloat16(2), np.str_("")],
        "bytes": bytes(range(256)) * 4,
    }
    found = relume.load(dump(path, state, protocol))
    assert_exact(found, pickle.loads(path.read_bytes()))
    assert found["embed"] is found["head"]


def test_a_record_array_is_a_structured_one(path):
    assert relume.load(dump(path, np.rec.array([(1, 2.5)]))).tolist() == [(1, 2.5)]


def test_big_endian_values_keep_their_meaning(path):
    assert relume.load(dump(path, np.array([1, 2], ">i4"))).tolist() == [1, 2]


def test_gzip_is_found_by_content_and_its_damage_too(path):
    data = gzip.compress(pickle.dumps(awkward_state()))
    path.write_bytes(data)
    assert_exact(relume.load(path), awkward_state())
    path.write_bytes(data[:-5])
    with pytest.raises(relume.CorruptError):
        relume.load(path)


def test_the_default_protocol_of_python_2(path):
    path.write_bytes(
        b"(dp0\nS'w'\np1\ncnumpy.core.multiarray\n_reconstruct\np2\n(cnumpy\nndarray\np3\n(I0\ntp4\n"
        b"S'b'\np5\ntp6\nRp7\n(I1\n(L1L\ntp8\ncnumpy\ndtype\np9\n(S'f4'\np10\nI0\nI1\ntp11\nRp12\n"
        b"(I3\nS'<'\np13\nNNNI-1\nI-1\nI0\ntp14\nbI00\nS'\\x00\\x00\\xc0?'\np15\ntp16\nbs"
        b"S'name'\nS'caf\\xc3\\xa9'\nsS'raw'\nS'\\xff'\ns."
    )
    assert_exact(relume.load(path), {"w": np.float32([1.5]), "name": "café", "raw": b"\xff"})


def test_opening_reads_no_array(path):
    dump(path, {"large": np.zeros(1 << 20), "small": np.arange(3)})
    with relume.open(path) as checkpoint:
        with path.open("r+b") as file:
            file.seek(-(1 << 20), 2)
            file.write(b"\xff" * 8)
        # The change shows, so opening had not read the array.
        assert checkpoint.read("large").any()


@pytest.mark.parametrize("protocol", PROTOCOLS[2:])
def test_an_unknown_class_is_its_fields_and_fills_a_live_one(path, protocol):
    state = {
        "settings": Settings(0.1, np.ones(2)),
        "slotted": Slotted(3),
        "point": Point(np.ones(1), 2),
        "args": argparse.Namespace(depth=4),
        "options": Options(a=1),
    }
    assert_exact(
        relume.load(dump(path, state, protocol)),
        {
            "settings": {"rate": 0.1, "weights": np.ones(2)},
            "slotted": {"width": 3},
            "point": (np.ones(1), 2),
            "args": {"depth": 4},
            "options": {"a": 1},
        },
    )
    target = {
        "settings": Settings(0, np.zeros(2)),
        "slotted": Slotted(0),
        "point": Point(np.zeros(1), 0),
        "args": None,
        "options": Options(),
    }
    assert_exact(relume.restore(path, target), state)


def test_the_default_protocol_of_python_2_with_binary_strings(path):
    path.write_bytes(b"(dp1\nS'\\xc3\\xa9'\np2\nS'\\xff'\np3\ns.")
    assert relume.load(path) == {"é": b"\xff"}


def test_a_random_state_from_before_numpy_1_17(path):
    state = pickle.dumps((saved := np.random.RandomState(1)).get_state(), 2)[2:-1]
    path.write_bytes(b"\x80\x02cnumpy.random\n__RandomState_ctor\n)R" + state + b"b.")
    assert relume.restore(path, np.random.RandomState(2)).random() == saved.random()


def test_an_enum_is_its_value_even_as_a_key(path):
    found = relume.load(dump(path, {"mode": Mode.FAST, "costs": {Mode.FAST: 1}}))
    assert found == {"mode": {"value": "fast"}, "costs": {(f"{__name__}:Mode", "fast"): 1}}


def test_odd_values_are_no_damage(path):
    options = argparse.Namespace(rate=1)
    options.defaults = options
    text = np.array(["a"], np.dtypes.StringDType())
    found = relume.load(dump(path, [options, text, {functools.partial(max, default={1}): 2}]))
    assert found[:2] == [{"rate": 1, "defaults": None}, ["a"]] and [*found[2].values()] == [2]


def test_an_array_of_objects_is_lists(path):
    ragged = np.array([[np.ones(1), "a"], [np.ones(2), None]], object)
    found = relume.load(dump(path, [ragged, np.array({"k": 1})]))
    assert_exact(found, [[[np.ones(1), "a"], [np.ones(2), None]], {"k": 1}])


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_a_generator_goes_on_where_it_was(path, make):
    dump(path, {"rng": (saved := make(1))})
    assert relume.restore(path, {"rng": make(2)})["rng"].random() == saved.random()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_nothing_that_the_file_names_runs_without_trust(path, tmp_path, protocol):
    sprung = tmp_path / "sprung"
    dump(path, {"w": np.ones(2), "trap": Trap(sprung)}, protocol)
    assert_exact(relume.restore(path, {"w": np.zeros(2)}), {"w": np.ones(2)})
    assert "sprung" in relume.load(path)["trap"]["value"]
    assert not sprung.exists()
    relume.load(path, trust=True)
    assert sprung.exists()


def test_a_named_module_is_not_imported(path):
    path.write_bytes(b"\x80\x02cthis\nThing\n)\x81}X\x01\x00\x00\x00aK\x01sb.")
    assert relume.load(path) == {"a": 1}
    assert "this" not in sys.modules


def test_trust_gives_real_objects_where_it_can(path):
    assert relume.load(dump(path, [Fraction(1, 3)]), trust=True) == [Fraction(1, 3)]
    path.write_bytes(path.read_bytes().replace(b"fractions", b"long_gone"))
    with pytest.warns(UserWarning, match="long_gone"):
        assert relume.load(path, trust=True) == relume.load(path)


def test_several_pickles_in_one_file_are_not_cut_to_the_first(path):
    path.write_bytes(pickle.dumps(1) + pickle.dumps(2))
    with pytest.raises(relume.UnsupportedError, match="several pickles"):
        relume.load(path)


def test_jax_flax_and_optax_read_without_them_and_restore_into_them(path):
    jax, flax, optax = map(pytest.importorskip, ("jax", "flax", "optax"))

    def make(seed):
        params = flax.core.freeze({"w": jax.numpy.full(3, seed, jax.numpy.bfloat16)})
        chain = optax.chain(optax.adamw(optax.constant_schedule(1)), optax.scale_by_rprop(1))
        state = jax.tree.map(lambda x: x + seed, optax.MultiSteps(chain, 2).init(params))
        return {"params": params, "opt": state, "key": jax.random.key(seed)}

    dump(path, saved := make(5))
    code = (
        "import relume; t = relume.load(sys.argv[1])\n"
        "print(t['params']['w'], t['opt']['inner_opt_state'][0][0]['count'], t['key'])"
    )
    assert run_without(["jax", "flax", "optax", "torch"], code, path) == "[5 5 5] 5 [0 5]"
    restored = relume.restore(path, make(1))
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), restored, saved))
    assert relume.restore(path, {"key": None})["key"] == saved["key"]


@pytest.mark.parametrize("name", ["PRNGKeyArray", "PRNGKeyArrayImpl"])
def test_a_key_of_an_older_jax_keeps_its_algorithm(path, name):
    jax = pytest.importorskip("jax")
    # As JAX 0.4.13 wrote it, with only a tag for the algorithm.
    state = {"impl": ((2,), None, None, None, None, "fry"), "_base_array": np.uint32([0, 5])}
    start = f"\x80\x02cjax._src.prng\n{name}\n)\x81".encode("latin-1")
    path.write_bytes(start + pickle.dumps(state, 2)[2:-1] + b"b.")
    assert relume.restore(path, jax.random.key(0)) == jax.random.key(5)


def test_the_names_of_optax_states_are_those_of_optax():
    pytest.importorskip("optax")
    from relume_pickle._formats.pickle.jax import _OPTAX_FIELDS, RULES

    found = {}
    for name, module in list(sys.modules.items()):
        for kind in vars(module).values() if name.startswith("optax.") else ():
            if isinstance(kind, type) and f"{kind.__module__}:{kind.__name__}" in RULES:
                found[kind.__name__] = " ".join(kind._fields)
    assert found == {k: v for k, v in _OPTAX_FIELDS.items() if k != "MultiTransformState"}


@pytest.mark.parametrize("protocol", [2, 5])
def test_torch_tensors_in_a_plain_pickle(path, protocol):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(30, 20)
    found = relume.load(dump(path, [model.state_dict(), model.weight.T[1:].detach()], protocol))
    weight = model.weight.detach().numpy()
    assert_exact([found[0]["weight"], found[1]], [weight, weight.T[1:]])


@pytest.mark.parametrize(
    ("saved", "prefix"),
    [
        ({"layer/mlp": np.ones(1), "layer/spare": np.ones(1)}, "layer"),
        ({"layer": {"mlp": np.ones(1), "spare": np.ones(1)}}, "layer/_parameters"),
    ],
)
def test_a_leftover_is_named_however_its_prefix_is_spelt(path, saved, prefix):
    report = relume.check(dump(path, saved), {"x": {"mlp": np.zeros(1)}}, sources={"x": prefix})
    (problem,) = report.problems
    assert "unexpected in the target" in problem and "spare" in problem


@contextmanager
def extension(kind, code):
    copyreg.add_extension(kind.__module__, kind.__name__, code)
    try:
        yield
    finally:
        copyreg.remove_extension(kind.__module__, kind.__name__, code)


@pytest.mark.parametrize("code", [240, 1 << 10, 1 << 20])
def test_an_object_whose_class_is_an_extension_code_is_its_attributes(path, code):
    with extension(Settings, code):
        path.write_bytes(pickle.dumps(Settings(0.5, np.ones(2))))
    assert_exact(dict(relume.load(path)), {"rate": 0.5, "weights": np.ones(2)})


def test_an_array_that_an_extension_code_makes_needs_that_code(path):
    make_array = np.ones(2).__reduce__()[0]
    with extension(make_array, 240):
        path.write_bytes(pickle.dumps(state := {"w": np.ones(2), "step": 3}, 4))
    assert relume.open(path).read("step") == 3
    with pytest.raises(relume.UnsupportedError, match=r"w is made.*240.*copyreg\.add_extension"):
        relume.load(path)
    with extension(make_array, 240):
        assert_exact(relume.load(path), state)


class Appending(np.ndarray):
    def __reduce__(self):
        make, args, state = super().__reduce__()
        return make, args, (*state, "note")


class Wrapping(np.ndarray):
    def __reduce__(self):
        make, args, state = super().__reduce__()
        return make, args, (state, {"note": 1})


@pytest.mark.parametrize("kind", [Appending, Wrapping, np.recarray])
def test_a_subclass_of_array_is_an_array(path, kind):
    path.write_bytes(pickle.dumps(np.arange(3.0).view(kind), 4))
    assert_exact(relume.load(path), np.arange(3.0))


def test_a_masked_array_is_its_data_and_its_mask(path):
    masked = np.ma.masked_greater(np.arange(6, dtype="f4").reshape(2, 3).T, 1)
    path.write_bytes(pickle.dumps(masked))
    assert_exact(dict(relume.load(path)), {"data": masked.data, "mask": masked.mask})


class Größe:
    def __reduce__(self):
        return Größe, (), {"w": np.ones(2)}, None, None, setattr


@pytest.mark.parametrize("protocol", [3, 5])
def test_an_object_with_a_setter_and_a_name_beyond_ascii(path, protocol):
    path.write_bytes(pickle.dumps(Größe(), protocol))
    assert_exact(dict(relume.load(path)), {"w": np.ones(2)})

"""A tree comes back exactly: its containers, keys, order and bits."""

import argparse
import dataclasses
import enum
import struct
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relume
from exact_trees import assert_exact, portrait
from toy_framework import Stateful

DTYPES = [
    *map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 >f4 >i8".split()),  # noqa: SIM905
    *(
        np.dtype(getattr(ml_dtypes, name))
        for name in dir(ml_dtypes)
        if name.startswith(("bfloat", "float", "int", "uint"))
    ),
]
NAN_WITH_PAYLOAD = struct.unpack("d", struct.pack("Q", 0xFFF8_0000_0000_BEEF))[0]
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Progress:
    weights: object
    step: object


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    weights: object
    step: object


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


def noise(dtype, shape, seed=0):
    count = int(np.prod(shape)) * dtype.itemsize
    raw = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, count, np.uint8)
    return raw.view(dtype).reshape(shape)


def blank(tree):
    """Give a target with the tree's arrays zeroed and its plain values forgotten."""
    if isinstance(tree, np.ndarray):
        return np.zeros(tree.shape, tree.dtype)
    if isinstance(tree, dict):
        return type(tree)({key: blank(value) for key, value in tree.items()})
    return type(tree)(map(blank, tree)) if isinstance(tree, list | tuple | deque) else None


tricky_text = st.text('ab01./*%"<> -\n\0é\ud800', max_size=4)
keys = st.one_of(
    tricky_text,
    st.integers(-2, 2),
    st.sampled_from([None, True, 1.5, b"a", (0, "a"), (), 2**70, frozenset({1})]),
)
plain = st.one_of(
    keys, st.integers(), st.floats(), st.complex_numbers(), st.text(), st.binary(), st.sets(keys)
)
arrays = st.builds(
    noise, st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3), st.integers(0, 99)
)
trees = st.recursive(
    st.one_of(arrays, plain),
    lambda inner: st.one_of(
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(keys, inner, max_size=3).map(OrderedDict),
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, deque)),
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(trees)
def test_any_tree_comes_back_exactly(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "any-tree"
    before = portrait(tree)
    relume.save(path, tree, overwrite=True)
    assert portrait(tree) == before
    assert_exact(relume.load(path), tree)
    assert_exact(relume.restore(path, blank(tree)), tree)
    assert_exact(relume.restore(path, None), tree)


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 0, 2**53 + 1, 2**100, -(2**64), pytest.param(10**5000, id="huge")),
        *(-0.0, 1.0, 1e308, 5e-324, float("inf"), NAN_WITH_PAYLOAD, complex(-0.0, np.inf)),
        *("", "é\0\udc80", b"", b"\xff\x00", bytearray(b"ab"), range(1, 9, 2), Path("a/b")),
        *({}, [], (), set(), frozenset(), [[], {}, ()], [None], ["list", []], {"dtype": "float32"}),
        *({1: "a", 0: "b", "0": "c"}, {"b": 1, "a": 2}, {(1, 2): {None: 1.5}}),
        *(Counter({30: 2, 10: 1}), OrderedDict(b=1, a=2), deque([1, 2], maxlen=3)),
        *(defaultdict(list, a=[1]), defaultdict(None, a=1)),
        *(np.float32(0.1), np.float64(-0.0), np.int8(-3), np.bool_(True), ml_dtypes.bfloat16(1.5)),
        *(np.str_("a"), np.str_(""), np.bytes_(b""), np.datetime64("2020-01-02")),
        *(
            np.array(["a", "bc"]),
            np.array([1, 2], "m8[s]"),
            np.zeros(2, [("a", "i4"), ("b", "f8")]),
        ),
    ],
    ids=ascii,
)
def test_a_plain_value_keeps_its_type_and_bits(path, value):
    relume.save(path, {"value": value})
    assert portrait(relume.load(path)["value"]) == portrait(value)
    with warnings.catch_warnings():
        # A defaultdict with no factory is stored as one that has lost it.
        warnings.filterwarnings("ignore", ".*come back with no factory")
        assert portrait(relume.restore(path, {"value": None})["value"]) == portrait(value)


def test_keys_that_look_alike_stay_apart(path):
    alike = ["a.b", "a/b", "a%2Fb", 0, "0", '"0"', None, "None", "<None>", "", "*", "__metadata__"]
    state = {key: np.full(2, i) for i, key in enumerate(alike)}
    state |= {"a": {"b": np.full(2, -1), "": np.full(2, -2)}}
    relume.save(path, state)
    assert len(relume.open(path).leaves) == len(alike) + 2
    assert_exact(relume.load(path), state)
    assert_exact(relume.restore(path, blank(state)), state)


def test_every_dtype_keeps_every_bit(path):
    shapes = [(), (0,), (3, 0, 2), (257,), (2, 3, 5)]
    state = {str(dtype): [noise(dtype, shape) for shape in shapes] for dtype in DTYPES}
    relume.save(path, state)
    assert_exact(relume.load(path), state)
    assert_exact(relume.restore(path, blank(state)), state)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::2, 1::3],
        lambda a: a[::-1, ::-1],
        lambda a: a[:, 3],
        lambda a: a[2, 3, ...],
        lambda a: a.view(np.uint8)[:, 1:9].view(np.float32),
    ],
)
def test_a_strided_view_is_saved_and_filled_through_its_strides(path, view):
    source, base = noise(np.dtype("f4"), (6, 8)), np.zeros((6, 8), "f4")
    relume.save(path, {"view": view(source)})
    relume.restore(path, {"view": view(base)})
    expected = np.zeros_like(base)
    view(expected)[...] = view(source)
    assert_exact(base, expected)


def test_a_read_only_or_broadcast_target_is_replaced_and_not_written(path):
    state = {"fixed": np.arange(3.0), "spread": np.arange(3.0) + 1}
    relume.save(path, state)
    fixed, one = np.zeros(3), np.zeros(1)
    fixed.flags.writeable = False
    spread = np.lib.stride_tricks.as_strided(one, (3,), (0,))
    assert_exact(relume.restore(path, {"fixed": fixed, "spread": spread}), state)
    assert not fixed.any() and not one.any()


def test_a_memory_mapped_array_is_filled_in_place(path, tmp_path):
    mapped = np.memmap(tmp_path / "replay", "f4", "w+", shape=(4,))
    relume.save(path, {"replay": np.arange(4, dtype="f4")})
    assert relume.restore(path, {"replay": mapped})["replay"] is mapped
    assert mapped.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [Progress, Sealed, Pair])
def test_a_class_is_restored_as_itself_and_loaded_as_a_dict(path, kind):
    relume.save(path, {"item": kind(np.arange(3), 7)})
    target = kind(np.zeros(3, int), 0)
    restored = relume.restore(path, {"item": target})["item"]
    assert_exact(restored, kind(np.arange(3), 7))
    assert (restored is target) == (kind is Progress)
    names = Pair._fields if kind is Pair else ("weights", "step")
    assert_exact(relume.load(path)["item"], dict(zip(names, (np.arange(3), 7), strict=True)))


def test_a_frozen_target_is_not_changed(path):
    relume.save(path, Sealed(1, 2))
    target = Sealed(0, 0)
    assert relume.restore(path, target) == Sealed(1, 2)
    assert target == Sealed(0, 0)


@pytest.mark.parametrize("kind", [argparse.Namespace, SimpleNamespace])
def test_a_namespace_is_filled_in_place(path, kind):
    relume.save(path, {"args": kind(rate=0.1, layers=[1, 2])})
    args = kind(rate=0.5, layers=[])
    assert relume.restore(path, {"args": args})["args"] is args
    assert args == kind(rate=0.1, layers=[1, 2])


def test_an_enum_comes_back_as_its_member(path):
    relume.save(path, {"phase": Phase.DECAY, "history": [Phase.WARMUP, Phase.DECAY]})
    state = relume.restore(path, {"phase": Phase.WARMUP, "history": []})
    assert state == {"phase": Phase.DECAY, "history": [Phase.WARMUP, Phase.DECAY]}


def test_a_subclass_of_a_container_survives_in_the_target(path):
    class Config(dict):
        pass

    relume.save(path, {"config": Config(rate=1), "arrays": Config(w=np.ones(2))})
    state = relume.restore(path, {"config": Config(), "arrays": Config(w=np.zeros(2))})
    assert_exact(state, {"config": Config(rate=1), "arrays": Config(w=np.ones(2))})
    assert type(relume.load(path)["config"]) is dict


def test_a_defaultdict_keeps_the_factory_of_its_target(path):
    def factory():
        return 7

    relume.save(path, {"seen": defaultdict(factory, a=1)})
    seen = relume.restore(path, {"seen": defaultdict(factory)})["seen"]
    assert (seen["a"], seen["new"]) == (1, 7)


@pytest.mark.parametrize("empty", [None, {}, []])
@pytest.mark.parametrize("wrap", [lambda seen: seen, lambda seen: [seen]])
def test_a_factory_that_neither_side_has_is_named(path, empty, wrap):
    relume.save(path, {"seen": wrap(defaultdict(lambda: 7, a=1)), "lists": defaultdict(list)})
    with pytest.warns(relume.InexactWarning, match=r"defaultdicts seen(/0)? come back with no"):
        relume.restore(path, {"seen": type(empty)(), "lists": None})
    target = {"seen": wrap(defaultdict(lambda: 7))}
    assert not relume.check(path, target).warnings
    seen = relume.restore(path, target)["seen"]
    assert (seen[0] if isinstance(seen, list) else seen)["new"] == 7


class Split(enum.StrEnum):
    TRAIN = "train"


class Table(dict):
    pass


@pytest.mark.parametrize("kind", [dict, Table, lambda items: defaultdict(list, items)])
@pytest.mark.parametrize("present", [{}, {Phase.DECAY: 0}, None])
def test_members_of_an_enum_come_back_as_keys(path, kind, present):
    saved = {Phase.WARMUP: 1, "train": 2, Phase.DECAY: {Split.TRAIN: 3}}
    relume.save(path, {"best": kind(saved), "own": Stateful(kind(saved))})
    empty = None if present is None else kind(present)
    state = relume.restore(path, {"best": empty, "own": Stateful(kind(present or {}))})
    for found in (state["best"], state["own"].state):
        assert list(found.items()) == list(saved.items())
        assert next(iter(found[Phase.DECAY])) is Split.TRAIN
    assert empty is None or state["best"] is empty


def test_arrays_under_members_are_matched_by_name(path):
    relume.save(path, {Phase.WARMUP: np.ones(2), Phase.DECAY: np.full(2, 2.0)})
    decay = np.zeros(2)
    state = relume.restore(path, {Phase.DECAY: decay, Phase.WARMUP: np.zeros(2)})
    assert state[Phase.DECAY] is decay and decay[0] == 2
    assert "Phase.WARMUP" in str(relume.check(path, {Phase.DECAY: decay}).problems)
    with pytest.raises(relume.UnsupportedError, match="both be stored as"):
        relume.save(path, {Phase.DECAY: 1, "Phase.DECAY": 2}, overwrite=True)


class Opaque:
    pass


@pytest.mark.parametrize(
    "value",
    [
        *(Opaque(), Opaque, print, lambda: 0, iter([]), {Opaque()}, {Opaque(): 1}),
        *(np.array([Opaque()]), np.ma.masked_array([1.0], [True]), relume.Build(print)),
        Stateful({"inner": Opaque()}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_path_before_anything_is_written(path, value):
    with pytest.raises(relume.UnsupportedError, match="trainer/parts/1"):
        relume.save(path, {"w": np.ones(2), "trainer": {"parts": [0, value]}})
    assert not path.exists()


def test_the_refusal_names_the_type_and_the_remedy(path):
    with pytest.raises(relume.UnsupportedError, match=r"Opaque.*state_dict.*Pickled"):
        relume.save(path, {"thing": Opaque()})


def test_attributes_of_a_container_subclass_are_not_silently_dropped(path):
    class Window(list):
        def __init__(self, cursor):
            self.cursor = cursor

    relume.save(path, {"window": Window(3)})
    assert relume.restore(path, {"window": Window(0)})["window"].cursor == 3


def test_a_nan_key_or_two_are_stored_or_refused_but_never_merged(path):
    state = {"by_loss": {float("nan"): np.zeros(1), float("nan"): np.ones(1)}}
    try:
        relume.save(path, state)
    except relume.Error:
        assert not path.exists()
    else:
        assert_exact(relume.load(path), state)

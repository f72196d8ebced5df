"""`relume.Source`: arrays that are made of saved leaves on their way to the target."""

import random
import tracemalloc
from math import prod

import numpy as np
import pytest

import relume
from exact_trees import flip_bit
from relume import ContractError, Source
from relume.plugin import Box
from relume_safetensors._formats.relume.disk import DiskSource
from thread_ranks import Job
from toy_framework import Immutable, Model, Optimizer, Stateful, Tensor, parameter, shard

MB = 1 << 20


def numbers(*shape, start=0, dtype=np.float32):
    return np.arange(start, start + prod(shape)).reshape(shape).astype(dtype)


def refusal(path, target, **options):
    report = relume.check(path, target, **options)
    with pytest.raises(ContractError) as caught:
        relume.restore(path, target, **options)
    assert not report.ok and not caught.value.modified
    return str(caught.value)


def random_index(rng, shape):
    def item(size):
        if size and rng.random() < 0.15:
            return rng.randrange(-size, size)
        if rng.random() < 0.5:
            return slice(None, None, rng.choice([None, -1, 2, -3, max(size // 2, 1)]))
        start, stop = rng.randint(-size - 1, size // 3), rng.randint(size // 2, size + 1)
        step = rng.choice([1, 1, 2, -1, -2])
        return slice(start, stop, step) if step > 0 else slice(stop, start, step)

    items = [item(size) for size in shape]
    start = rng.randint(0, len(items))
    items[start : rng.randint(start, len(items))] = [...]
    if rng.random() < 0.3:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def random_shape(rng, size):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, 50) if size % n == 0]))
        size //= shape[-1]
    shape.insert(rng.randint(0, len(shape)), rng.choice([size, -1]))
    return shape


def random_expression(rng, saved, depth):
    """Give a Source, and what NumPy makes of the same steps."""
    if not depth:
        name = rng.choice(sorted(saved))
        return Source(name), saved[name]
    source, values = random_expression(rng, saved, depth - 1)
    step = rng.choice(["T", "transpose", "reshape", "reshape", "index", "index", "stack", "join"])
    if step == "T":
        return source.T, values.T
    if step == "transpose":
        axes = [rng.choice([axis, axis - values.ndim]) for axis in range(values.ndim)]
        rng.shuffle(axes)
        return source.transpose(*axes), values.transpose(axes)
    if step == "reshape":
        shape = random_shape(rng, values.size)
        return source.reshape(*shape), values.reshape(shape)
    if step == "index" or not values.ndim:
        key = random_index(rng, values.shape)
        return source[key], values[key]
    axis = rng.randrange(-values.ndim, values.ndim)
    if step == "stack":
        return Source.stack([source, source[::-1]], axis), np.stack([values, values[::-1]], axis)
    key = (*[slice(None)] * (axis % values.ndim), slice(1, None, 2))
    joined = Source.concatenate([source[key], source], axis=axis)
    return joined, np.concatenate([values[key], values], axis)


def random_part(rng, whole, dtype):
    """Give any box of an array as a target, in any order in memory, and what it is to hold."""
    spans = [sorted(rng.sample(range(n + 1), 2)) if n else (0, 0) for n in whole.shape]
    spans = [rng.choice([span, (0, n)]) for span, n in zip(spans, whole.shape, strict=True)]
    box = Box(tuple(low for low, _ in spans), tuple(high - low for low, high in spans))
    memory = np.full(box.shape, -1, dtype, order=rng.choice("CF"))
    return Tensor(memory, box=box, shape=whole.shape), whole[box.slices()]


@pytest.mark.parametrize("layout", ["relume", "sharded", "safetensors", "pickle"])
def test_random_expressions_and_layouts_agree_with_numpy(path, layout):
    # The last is large enough for gaps to be skipped, and for scratch memory to run out.
    saved = {"a": numbers(4, 6), "b": numbers(2, 3, 4), "c": numbers(), "d": numbers(12, 30, 96)}

    def save_a_part(rank, group):
        parts = {k: shard(v, rank, 3, v.ndim - 2) if v.ndim else v for k, v in saved.items()}
        relume.save(path, parts, group=group)

    if layout == "sharded":
        Job(3).run(save_a_part)
    else:
        relume.save(path, saved, format=layout)
    rng = random.Random(layout)
    with relume.open(path) as checkpoint:
        for _ in range(150):
            source, whole = random_expression(rng, saved, rng.randint(1, 5))
            np.testing.assert_array_equal(checkpoint.read(source), whole, repr(source), strict=True)
            part, expected = random_part(rng, whole, rng.choice([np.float32, np.int64]))
            relume.restore(path, {"x": part}, sources={"x": source}, cast=True)
            np.testing.assert_array_equal(part.values, expected, repr(source))


@pytest.fixture
def layers(path):
    saved = {f"h.{i}.w": numbers(2, 3, start=6 * i) for i in range(3)}
    relume.save(path, {"model": saved, "step": 4})
    source = Source.stack([Source(f"model/{name}").T for name in saved])
    return source, np.stack([values.T for values in saved.values()])


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("empty", [np.zeros((3, 3, 2), np.float32), None])
def test_a_source_fills_one_leaf_and_uses_what_it_reads(path, layers, as_function, empty):
    source, expected = layers
    table = {"model/w": source}
    sources = (lambda target, saved: table.get(target)) if as_function else table
    target = {"model": {"w": empty}, "step": 0}
    assert relume.check(path, target, sources=sources).redirected == {"model/w": repr(source)}
    state = relume.restore(path, target, sources=sources)
    np.testing.assert_array_equal(state["model"]["w"], expected, strict=True)
    assert state["step"] == 4


def test_a_leaf_that_no_source_reads_is_unexpected(path, layers):
    source = Source.stack([Source("model/h.0.w"), Source("model/h.1.w")])
    target = {"model": {"w": np.zeros((2, 2, 3), np.float32)}}
    assert "unexpected in the target: model/h.2.w;" in refusal(
        path, target, sources={"model/w": source}
    )


def test_a_source_with_no_steps_is_its_path(path, layers):
    assert relume.restore(path, {"n": 0}, sources={"n": Source("step")}) == {"n": 4}


def test_a_build_takes_a_source(path, layers):
    source, expected = layers
    build = relume.Build(lambda state, saved: {"w": np.zeros((3, 3, 2), np.float32)})
    state = relume.restore(path, {"model": build}, sources={"model/w": source})
    np.testing.assert_array_equal(state["model"]["w"], expected)


W = Source("w")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (W.T, r"Source('w').T has the shape (3, 2), and the target's is (2, 3)"),
        (W.reshape(4, -1), "the shape (2, 3) cannot become (4, -1)"),
        (W.reshape(-2, -3), "cannot become (-2, -3)"),
        (W.transpose(0, 0), "does not name each axis"),
        (W.transpose(0, 2), "the axis 2 is out of range"),
        (W[2], "the index 2 is out of range for the shape (2, 3)"),
        (W[0, 0, 0], "too many indices"),
        (Source.stack([W, W.T]), "Source('w').T has the shape (3, 2), and the first has (2, 3)"),
        (Source.concatenate([W, W[0]]), "has the shape (3,)"),
        (Source.concatenate([W], axis=2), "the axis 2 is out of range"),
        (Source("step")[None], "has a int at 'step'"),
        (Source("tree").T, "has a dict at 'tree'"),
        (Source("base")[:], "base was omitted"),
        (Source.stack([W[0], Source("tree/typo")]), "missing from the checkpoint at 'tree/typo'"),
        (Source.stack([W[0], Source("wide")[0]]), "the saved dtype is float64"),
    ],
)
def test_a_misfit_is_refused_before_anything_changes(path, source, message):
    w, wide = numbers(2, 3), numbers(2, 3, dtype=np.float64)
    saved = {"w": w, "wide": wide, "step": 1, "tree": {"v": w + 1}, "base": w + 2}
    relume.save(path, saved, trainable=["w"], omit=["base"])
    target = {"w": np.zeros_like(w), "x": np.zeros_like(w)}
    assert message in refusal(path, target, sources={"x": source})
    assert not target["w"].any()


def test_a_source_is_for_one_array(path):
    relume.save(path, {"w": numbers(2, 2)})
    assert "for a prefix" in refusal(path, {"x": {"y": numbers(2, 2)}}, sources={"x": W.T})
    assert "makes an array" in refusal(path, {"x": {"lr": 0.1}}, sources={"x": W.T})


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Source(3),
        lambda: W[[0, 1]],
        lambda: W[np.arange(2)],
        lambda: W[True],
        lambda: W[::0],
        lambda: W[..., ...],
        lambda: W.reshape(2.0),
        lambda: list(W),
        lambda: Source.stack([]),
        lambda: Source.stack(["w"]),
    ],
)
def test_what_can_never_work_fails_where_it_is_written(mistake):
    with pytest.raises((TypeError, ValueError, IndexError)):
        mistake()


def test_parts_are_cast_and_only_values_that_are_taken_must_fit(path):
    relume.save(path, {"a": np.int64([1, 1000, 3]), "b": np.float32([4, 5])})
    target = {"x": np.zeros(4, np.int8)}
    joined = Source.concatenate([Source("a")[:2], Source("b")])
    assert "do not fit int8" in refusal(path, target, sources={"x": joined}, cast=True)
    joined = Source.concatenate([Source("a")[::2], Source("b")])
    relume.restore(path, target, sources={"x": joined}, cast=True)
    assert target["x"].tolist() == [1, 3, 4, 5]
    for empty, cast in [(None, True), (Immutable(np.zeros(4)), "saved")]:
        assert "and b has float32" in refusal(path, {"x": empty}, sources={"x": joined}, cast=cast)


def test_an_immutable_target_takes_the_saved_dtype(path, layers):
    source, expected = layers
    target = {"w": Immutable(np.zeros((3, 3, 2), np.float16))}
    state = relume.restore(path, target, sources={"w": source}, cast="saved")
    np.testing.assert_array_equal(state["w"].values, expected, strict=True)


def test_ties_hold_on_both_sides(path):
    w = numbers(2, 2)
    relume.save(path, {"w": w, "twin": w})
    tied = np.zeros_like(w)
    target = {"a": tied, "b": tied}
    assert "values differ" in refusal(path, target, sources={"a": W.T, "b": W[::-1]})
    relume.restore(path, target, sources={"a": W.T, "b": Source("twin").T})
    np.testing.assert_array_equal(tied, w.T)


def test_views_of_one_memory_must_agree(path):
    relume.save(path, {"w": numbers(2, 2)})
    memory = np.zeros((2, 2), np.float32)
    target = {"a": memory, "b": memory.T}
    assert "shares memory" in refusal(path, target, sources={"a": W, "b": W[:]})
    assert relume.check(path, target, sources={"a": W, "b": W.T})


def test_each_part_must_train_as_the_target_does(path):
    relume.save(path, {"on": parameter([1.0]), "off": parameter([2.0], trainable=False)})
    target = {"x": parameter([0.0, 0.0])}
    on, off = Source("on"), Source("off")
    assert relume.check(path, target, sources={"x": Source.concatenate([on, on])})
    for parts in ([on, off], [off, on], [off, off]):
        sources = {"x": Source.concatenate(parts)}
        assert "trainable now, but frozen when saved: x" in refusal(path, target, sources=sources)
        assert relume.check(path, target, sources=sources, check_trainable=False)


def test_each_rank_reads_its_own_per_rank_leaf(path):
    sources = {"x": Source.concatenate([Source("same"), Source("own")])}

    def work(rank, group):
        relume.save(path, {"same": np.int64([7]), "own": np.int64([rank])}, group=group)
        return relume.restore(path, {"x": np.int64([0, 0])}, sources=sources, group=group)["x"]

    assert np.stack(Job(2).run(work)).tolist() == [[7, 0], [7, 1]]
    target = {"x": np.int64([9, 9])}
    assert "number of ranks changed" in refusal(path, target, sources=sources)
    assert "kept" not in refusal(path, {"own": np.int64([9])})
    assert relume.restore(path, target, sources=sources, on_resize="first")["x"].tolist() == [7, 0]


def test_reads_stay_verified(path):
    relume.save(path, {"w": numbers(64, 64)})
    (data,) = path.glob("*.safetensors")
    flip_bit(data, data.stat().st_size - 5)
    with pytest.raises(relume.CorruptError, match="the data of w"):
        relume.restore(path, {"x": None}, sources={"x": W.T[::2]})


def trained(**weights):
    model = Model(**{name: parameter(values) for name, values in weights.items()})
    return {"model": model, "optimizer": Optimizer(vars(model).values())}


def test_slots_go_through_the_steps_of_their_parameter(path):
    before = trained(w=numbers(2, 2), v=numbers(2, 2))
    for slot in before["optimizer"].slots.values():
        slot.values[...] = numbers(2, 2, start=10)
    relume.save(path, before)
    after = trained(w=numbers(2, 2), v=numbers(2, 2))
    relume.restore(path, after, sources={"model/w": Source("model/w").T})
    w, v = (slot.values for slot in after["optimizer"].slots.values())
    assert w.tolist() == [[10, 12], [11, 13]] and v.tolist() == [[10, 11], [12, 13]]


def test_slots_cannot_follow_parameters_that_are_joined_or_divided(path):
    relume.save(path, trained(q=numbers(2), k=numbers(2, start=2)))
    q, k = Source("model/q"), Source("model/k")
    joined = trained(qk=numbers(4)), {"model/qk": Source.concatenate([k, q])}
    divided = (
        trained(a=numbers(1), b=numbers(1), k=numbers(2)),
        {"model/a": q[1:], "model/b": q[:1]},
    )
    for target, sources in (joined, divided):
        assert "joined or divided" in refusal(path, target, sources=sources)
        relume.restore(path, target, sources=sources, keep=["optimizer"])
    assert joined[0]["model"].qk.values.tolist() == [2, 3, 0, 1]


def test_an_object_that_loads_itself_is_told_of_a_weight_that_changes(path):
    relume.save(path, {"average": Stateful([numbers(2, 2), numbers(3)]), "w": numbers(2, 2)})
    target = {"average": Stateful(), "w": numbers(2, 2)}
    (warning,) = relume.check(path, target, sources={"w": W.T}).warnings
    assert warning.startswith("average/0 is loaded as it was saved; if it goes with w,")
    assert not relume.check(path, target, sources={"w": W.T}, keep=["average"]).warnings


def test_slots_cannot_follow_a_weight_that_is_built_after_them(path):
    def slots():
        return {"w": Tensor(numbers(2, 2), role="slot")}

    relume.save(path, {"model": {"w": numbers(2, 2)}, "mu": slots()})
    model = relume.Build(lambda state, saved: {"w": numbers(2, 2)})
    sources = {"model/w": Source("model/w").T}
    with pytest.raises(ContractError, match="make the optimizer a Build too"):
        relume.restore(path, {"model": model, "mu": slots()}, sources=sources)
    target = {"model": model, "mu": relume.Build(lambda state, saved: slots())}
    assert relume.restore(path, target, sources=sources)["mu"]["w"].values[0].tolist() == [0, 2]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Four leaves of 16 MB, each of which has at least four checksums."""
    path = tmp_path_factory.mktemp("large") / "checkpoint"
    relume.save(path, [np.full((2048, 2048), i, np.float32) for i in range(4)])
    return path


LEAVES = [Source(str(i)) for i in range(4)]


@pytest.mark.parametrize(
    ("source", "shape", "axis", "most_mb"),
    [
        (Source.stack([leaf.T for leaf in LEAVES]), (4, 2048, 2048), 0, 16),
        (Source.concatenate(LEAVES).T, (2048, 8192), 1, 16),
        (Source.concatenate(LEAVES).reshape(16, 512, 2048)[::-1], (16, 512, 2048), 0, 16),
        (LEAVES[0].T.reshape(32, 64, 2048), (32, 64, 2048), 2, 4),
        (LEAVES[0].reshape(-1), (2048 * 2048,), 0, 4),
        (Source.stack(LEAVES)[::3, ::2], (2, 1024, 2048), 1, 12),
        (Source.stack(LEAVES)[::3], (2, 2048, 2048), 1, 12),
    ],
)
def test_a_rank_reads_only_what_it_needs(large, monkeypatch, source, shape, axis, most_mb):
    counts, read = [], DiskSource.read

    def counting(self, start, stop, *rest, **options):
        counts.append(stop - start)
        return read(self, start, stop, *rest, **options)

    monkeypatch.setattr(DiskSource, "read", counting)
    part = shard(np.empty(shape, np.float32), 1, 4, axis)
    relume.restore(large, {"x": part}, sources={"x": source})
    # A part may end inside a block of 4 MB, which is verified whole.
    assert part.values.nbytes <= sum(counts) <= (most_mb + 4.1) * MB


@pytest.mark.parametrize(
    ("source", "shape", "dtype"),
    [
        (Source.stack([leaf.T for leaf in LEAVES]), (4, 2048, 2048), np.float32),
        (Source.stack(LEAVES, axis=1), (2048, 4, 2048), np.float16),
        (Source.concatenate(LEAVES)[:, ::2], (8192, 1024), np.float64),
        (Source.stack(LEAVES).reshape(4, 1024, -1)[..., ::2].T, (2048, 1024, 4), np.float32),
    ],
)
def test_extra_memory_stays_within_the_largest_leaf(large, source, shape, dtype):
    target = np.empty(shape, dtype)
    assert peak_memory(large, target, source) <= 16 * MB and target.max() == 3


def peak_memory(path, target, source):
    """This leaves out the buffers that a reader maps, with or without a Source."""
    assert relume.check(path, {"x": target}, sources={"x": source}, cast=True)
    tracemalloc.start()
    try:
        relume.restore(path, {"x": target}, sources={"x": source}, cast=True)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_lazy_view_reads_a_slice(path):
    relume.save(path, {"model": {"w": numbers(4, 3)}, "n": 1})
    with relume.open(path) as checkpoint:
        assert checkpoint.read(Source("model.w")[-1, 1:]).tolist() == [10, 11]
        with pytest.raises(relume.NotFoundError):
            checkpoint.read(Source("model/v")[0])
    build = relume.Build(lambda state, saved: {"w": np.tile(saved.read(W[:1]), (4, 1))})
    assert relume.restore(path, {"model": build})["model"]["w"].shape == (4, 3)

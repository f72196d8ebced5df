"""Clauses on a framework's arrays as real use meets them: large, in parts, as views, on threads."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import relume
from relume.plugin import Array, Box, capture
from relume_conformance._clauses.arrays import (
    Stateful,
    checkpoint_of,
    described,
    kit_dtypes,
    read,
)
from relume_conformance._clauses.models import weights_of
from relume_conformance._clauses.training import MID_WINDOW, begin, finish, other
from relume_conformance._harness.compare import difference, refused, require, same
from relume_conformance._harness.threads import on_another_thread, orders
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import (
    HUGE,
    LARGE,
    ROUND,
    STRIDES,
    many_axes,
    near_twins,
    noise,
    unlike,
)
from relume_conformance._inputs.sharded import Sharded, inner_boxes

_VIEWS: dict[str, Callable[[Any], Any]] = {
    "x.T": lambda x: x.T,
    "x[1:]": lambda x: x[1:],
    "x[:3]": lambda x: x[:3],
    "x[:, ::2]": lambda x: x[:, ::2],
    "x[::-1]": lambda x: x[::-1],
}


def large_arrays(trial: Trial) -> None:
    def check(arrays: list[NDArray[Any]]) -> None:
        place = kit.places - 1
        path = checkpoint_of(trial, [kit.array(array, place) for array in arrays])
        same(arrays, relume.load(path), "the saved arrays")
        restored = relume.restore(path, [kit.array(unlike(array), place) for array in arrays])
        same(arrays, read(kit, restored), "the restored arrays")

    def made(arrays: list[NDArray[Any]]) -> None:
        path = checkpoint_of(trial, [Stateful([kit.array(array, 0) for array in arrays])])
        [restored] = relume.restore(path, [Stateful([])])
        same(arrays, read(kit, restored.arrays), "the arrays that the restore made")

    def in_a_model(shape: tuple[int, ...]) -> None:
        weights = {"first": noise(0, shape)}
        path = checkpoint_of(trial, [kit.model(weights, ())])
        [restored] = relume.restore(path, [kit.model(unlike(weights), ())])
        same(weights, weights_of(kit, restored), "the restored weights")

    def converted(shape: tuple[int, ...]) -> None:
        # Only an array of this size is converted in parts.
        values = noise(0, shape, "int8")
        target = kit.array(np.zeros(shape, np.int32), 0)
        restored = relume.restore(checkpoint_of(trial, [values]), [target], cast=True)
        same([values.astype(np.int32)], read(kit, restored), "the cast array")

    kit = trial.subject.kit
    dtypes = {dtype.name: dtype for dtype in kit_dtypes(trial.subject)}
    large = [
        noise(0, LARGE[0], dtypes.get("bfloat16", dtypes["float16"])),
        STRIDES["Fortran"](noise(1, LARGE[1])),
        noise(2, LARGE[2], "int32"),
        noise(3, ROUND, dtypes.get("float64", dtypes["float32"])),
    ]
    trial.each([many_axes(), near_twins(), large, [noise(0, HUGE)]], check)
    trial.each([[*many_axes(), large[1]]], made)
    trial.each([LARGE[1]], in_a_model)
    trial.each([(2, 3_400_001)], converted)
    trial.note = "up to 6 axes and 34 MiB"


def _ready(trial: Trial, natives: list[Any]) -> list[Array]:
    return _start_reading([described(trial.subject, native) for native in natives])


def _ready_inside(state: object) -> dict[str, Array]:
    """Give the arrays of models and optimizers by name. They are often of classes of their own."""
    arrays = {leaf.name: leaf.array for leaf in capture(state).record.stored if leaf.array}
    _start_reading([*arrays.values()])
    return arrays


def _start_reading(arrays: list[Array]) -> list[Array]:
    """Do what a save does before it reads any array."""
    for wait in filter(None, [array.start_reading() for array in arrays]):
        wait()
    return arrays


def _some_boxes(shape: tuple[int, ...]) -> list[Box]:
    """Give boxes of which several have one shape, and the last is a tail."""
    whole = Box.whole(shape)
    return [*inner_boxes(shape), *whole.split(whole.size // 3 + 1), *[*whole.split(3)][-4:]]


def in_parts(trial: Trial) -> None:
    def gives(values: NDArray[Any], place: int) -> None:
        twins = [values, unlike(values)]
        arrays = _ready(trial, [kit.array(twin, place) for twin in twins])
        boxes = _some_boxes(values.shape)
        # Each result must stay valid while the others are asked for.
        held = [[array.get(box) for box in boxes] for array in arrays]
        for twin, parts in zip(twins, held, strict=True):
            for box, part in zip(boxes, parts, strict=True):
                same(twin[box.slices()], np.asarray(part), f"what get gives for {box}")
        for box in boxes:
            out = unlike(values[box.slices()])
            if wait := arrays[0].start_copy(box, out):
                wait()
                same(values[box.slices()], out, f"what start_copy gives for {box}")

    def gives_in_training() -> None:
        for name, array in _ready_inside(begin(kit, MID_WINDOW)).items():
            whole = Box.whole(array.shape)
            if array.shape and whole.size and [*array.boxes] == [whole]:
                values, boxes = np.array(array.get(whole)), _some_boxes(array.shape)
                for box, part in zip(boxes, [*map(array.get, boxes)], strict=True):
                    same(values[box.slices()], np.asarray(part), f"what {name} gives for {box}")

    def copies_to_a_pinned_block(place: int) -> None:
        values = noise(0, (5, 7))
        one, twin = _ready(trial, [kit.array(values, place) for _ in range(2)])
        if not one.pin_block:
            return
        require(
            len({one.pin_block, twin.pin_block}) == 1,
            "two arrays in one place have unequal pin_block, so each would register the block anew",
        )
        block = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
        out = block[64 : 64 + values.nbytes].view(values.dtype).reshape(values.shape)
        for turn in ("first", "second"):
            out[...] = unlike(values)
            unpin = one.pin_block(block)
            same(unlike(values), out, f"a block that is pinned a {turn} time")
            if wait := one.start_copy(Box.whole(values.shape), out):
                wait()
                same(values, out, f"what start_copy gives in a block that is pinned a {turn} time")
            require(callable(unpin), f"pin_block must give what undoes it, and gave {unpin!r}")
            unpin()
        trial.note = "with pin_block"

    def takes(values: NDArray[Any], place: int) -> None:
        [array] = _ready(trial, [kit.array(unlike(values), place)])
        require(array.staging in ("none", "whole", "chunks"), f"its staging is {array.staging!r}")
        boxes = [*Box.whole(values.shape).split(max(2, values[0].size - 1))]
        if array.staging == "whole":
            boxes = [*array.boxes]
        buffers = [array.buffer(box) for box in boxes]
        for box, buffer in zip(boxes, buffers, strict=True):
            require(buffer.shape == box.shape, f"the buffer for {box} has the shape {buffer.shape}")
            buffer[...] = values[box.slices()]
        for box, buffer in zip(boxes, buffers, strict=True):
            array.put(box, buffer)
        same([values], read(kit, [array.finish()]), f"an array filled in {len(boxes)} parts")

    def fingerprints(place: int) -> None:
        values = noise(0, (5, 7))
        path = trial.path()
        array = described(trial.subject, kit.array(values, place))
        array.trainable = None
        relume.save(path, {"base": array}, trainable=[], omit=["base"])
        report = relume.check(path, {"base": Sharded(values)})
        require(report.ok, f"its fingerprint is not that of its values: {report.problems}")

    kit = trial.subject.kit
    cases = [(noise(0, (5, 7), dtype), 0) for dtype in kit_dtypes(trial.subject)]
    for place in range(kit.places):
        cases += [(values, place) for values in (noise(1, (11,)), noise(2, (4, 3, 5)))]
    cases += [(many_axes()[0], 0), (STRIDES["Fortran"](noise(3, (5, 7))), 0)]
    trial.each(cases, lambda case: gives(*case))
    trial.once(gives_in_training)
    trial.each(range(kit.places), copies_to_a_pinned_block)
    trial.each(cases, lambda case: takes(*case))
    trial.each(range(kit.places), fingerprints)


def _views(kit: Any, dtype: str = "float32") -> dict[str, Callable[[Any], Any]]:
    """Give the views that the library's arrays offer as NumPy's do, without the kit's help."""
    values, offered = noise(0, (4, 4), dtype), {}
    for name, view in _VIEWS.items():
        with suppress(Exception):
            native = kit.array(values, 0)
            is_alike = type(view(native)) is type(native)
            if is_alike and not difference([view(values)], read(kit, [view(native)])):
                offered[name] = view
    return offered


def views(trial: Trial) -> None:
    def check(case: tuple[str, str]) -> None:
        name, values = case[0], noise(0, (4, 4), case[1])
        view, native = _VIEWS[name], kit.array(values, 0)
        path = checkpoint_of(trial, [native, view(native)])
        same([values, view(values)], relume.load(path), f"the saved x and {name}")
        [array] = _ready(trial, [view(native)])
        for box in inner_boxes(array.shape):
            same(view(values)[box.slices()], np.asarray(array.get(box)), f"{box} of {name}")
        targets = [kit.array(unlike(values), 0), view(kit.array(unlike(values), 0))]
        restored = relume.restore(path, targets)
        same([values, view(values)], read(kit, restored), f"the restored x and {name}")

    def overlapping(name: str) -> None:
        saved = [values, offered[name](unlike(values))]
        path, native = checkpoint_of(trial, saved), kit.array(noise(1, values.shape), 0)
        target = [native, offered[name](native)]
        if described(trial.subject, native).address() is None:
            return
        if relume.check(path, target).ok:
            same(saved, read(kit, relume.restore(path, target)), f"x and {name} in one target")
        else:
            with refused(relume.ContractError, "restoring into views that overlap"):
                relume.restore(path, target)

    kit, values = trial.subject.kit, noise(0, (4, 4))
    offered = _views(kit)
    # A dtype that NumPy lacks often takes another way out of the library.
    narrow = "bfloat16" if "bfloat16" in map(str, kit_dtypes(trial.subject)) else "float16"
    cases = [(name, dtype) for dtype in ("float32", narrow) for name in _views(kit, dtype)]
    trial.each(cases, check)
    trial.each(offered, overlapping)
    trial.note = ", ".join(offered)
    if not offered:
        trial.not_shown.append("views, since its arrays have neither .T nor slices")


def _get_at_once(
    trial: Trial, values: list[NDArray[Any]], describe: Callable[[], list[Array]]
) -> None:
    """Have two threads meet in one array and in two. The last calls show a spoiled cache."""

    def get(arrays: list[Array], parts: list[tuple[int, Box]]) -> list[NDArray[Any]]:
        found = []
        for index, box in parts:
            found.append(np.asarray(arrays[index].get(box)))
            same(values[index][box.slices()], found[-1], f"{order}, what get gives for {box}")
        return found

    top, bottom = Box((0, 0), (2, 5)), Box((4, 0), (2, 5))
    first, second, last = [(0, top)] * 2, [(0, bottom), (-1, bottom)], [(-1, bottom), (0, top)]
    expected = [
        [values[index][box.slices()] for index, box in parts] for parts in (first, second, last)
    ]
    for order in orders(*describe(), trial.subject.implementation):
        call = partial(get, describe())
        found = [*order.run(partial(call, first), partial(call, second)), call(last)]
        same(expected, found, f"{order}, what get gave, once both are done")


def threads(trial: Trial) -> None:
    def natives(shape: tuple[int, ...]) -> tuple[list[NDArray[Any]], list[Any]]:
        """A view is made last, so that a lazy library has not evaluated it."""
        makers = [lambda x: x, lambda x: x, *[*offered.values()][:2]]
        values = [noise(seed, shape) for seed in range(len(makers))]
        pairs = list(zip(makers, values, strict=True))
        return [make(x) for make, x in pairs], [make(kit.array(x, 0)) for make, x in pairs]

    def at_once() -> None:
        values, made = natives((9, 9))
        for pair in (slice(0, 2), slice(-2, None)):
            _get_at_once(trial, values[pair], partial(_ready, trial, made[pair]))

    def parameters_at_once() -> None:
        def parameters() -> list[Array]:
            return [array for array in _ready_inside(model).values() if array.shape == (9, 9)]

        model = kit.model({"first": noise(0, (9, 9)), "second": noise(1, (9, 9))}, ())
        if values := [np.array(array.get(Box.whole((9, 9)))) for array in parameters()]:
            _get_at_once(trial, values, parameters)

    def after_a_step() -> None:
        def read_all() -> dict[str, list[NDArray[Any]]]:
            return {
                name: [np.array(array.get(box)) for box in array.boxes if box.size]
                for name, array in arrays.items()
            }

        arrays = _ready_inside(begin(kit, MID_WINDOW))
        found = on_another_thread(read_all)
        same(read_all(), found, "a training state, read on another thread")

    def promises() -> None:
        state = begin(kit, MID_WINDOW)
        state["array"] = kit.array(noise(0, (3,)), 0)
        leaves = capture(state).record.stored
        before = {leaf.name: np.array(leaf.read()) for leaf in leaves}
        arrays = {leaf.name: leaf.array for leaf in leaves if leaf.array}
        sources = {name: array.constant_source for name, array in arrays.items()}
        lent = {leaf.name: leaf.read() for leaf in leaves if arrays[leaf.name].lends_memory}
        finish(kit, state)
        path = checkpoint_of(trial, state | {"array": noise(1, (3,))})
        state = relume.restore(path, state, donate=trial.subject.declares("donate"))
        for name, values in lent.items():
            same(before[name], np.array(values), f"after training, {name}, which lends its memory")
        for leaf in capture(state).record.stored:
            source = leaf.array.constant_source if leaf.array else None
            if source is not None and source is sources.get(leaf.name):
                what = f"{leaf.name}, which has the same constant_source as before"
                same(before[leaf.name], np.array(leaf.read()), what)

    def in_the_background() -> None:
        state = begin(kit, MID_WINDOW)
        values, state["large"] = natives((300, 301))
        with relume.Run(trial.path()) as run:
            run.save(1, state)
            expected = finish(kit, state)
            target = other(kit, MID_WINDOW) | {"large": unlike(values)}
            _, resumed = run.resume(target)
        same(values, resumed["large"], "the arrays of a background save")
        same(expected, finish(kit, resumed), "the weights two windows after a background save")

    kit = trial.subject.kit
    offered = _views(kit)
    for check in (at_once, parameters_at_once, after_a_step, promises, in_the_background):
        trial.once(check)

"""Clauses on a format at the size of real use: large arrays, many names, threads, repetition."""

import gc
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
from numpy.typing import NDArray

import relume
from relume.plugin import Box, Location, Reader
from relume_conformance._clauses.storage import (
    Stored,
    duplicate,
    files,
    holds,
    promised_dtypes,
    save,
    saved,
    saved_unless_refused,
    store,
)
from relume_conformance._harness import leaks
from relume_conformance._harness.compare import require, same
from relume_conformance._harness.processes import elsewhere
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.threads import InTurns, on_another_thread, orders
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import (
    HUGE,
    LARGE,
    ROUND,
    STRIDES,
    hard_names,
    many_axes,
    near_twins,
    noise,
    small_state,
    unlike,
)
from relume_conformance._inputs.sharded import Sharded, fail_at, inner_boxes, watched

_TAKEN_NAMES = (
    "file allow_pickle args manifest manifest.json manifest.npy arr_0 arr_1 0 1 00 x x.npy x/ x\\y "
    "\u00e9 e\u0301 a:b a_b a-b a__b a--b a::b a|b a~b ab"
)
"""Names that a container or its library may have a use for, or may take for one another."""
_SECONDS_TO_CLOSE = 2


def large_arrays(trial: Trial) -> None:
    def check(arrays: list[NDArray[Any]]) -> None:
        stored = store(trial, arrays)
        same(stored.arrays, stored.read(), "the arrays read")
        targets = unlike(arrays)
        parts = [inner_boxes(array.shape) for array in arrays]
        stored.restore([*map(Sharded, targets, parts)])
        for array, target, boxes in zip(arrays, targets, parts, strict=True):
            for box in boxes:
                same(array[box.slices()], target[box.slices()], f"the part {box} of {array.shape}")

    promised = {dtype.name: dtype for dtype in promised_dtypes(trial.subject)}
    narrow, wide = (promised.get(name, "float32") for name in ("bfloat16", "float64"))
    large = [noise(0, LARGE[0], narrow), STRIDES["Fortran"](noise(1, LARGE[1])), noise(2, LARGE[2])]
    large += [np.zeros(LARGE[2], np.float32), noise(3, ROUND, wide)]
    trial.each([many_axes(), near_twins(), large, [noise(0, HUGE)]], check)
    trial.note = "up to 6 axes and 34 MiB"


def many_names(trial: Trial) -> None:
    def by_number(count: int) -> None:
        stored = store(trial, [noise(seed, (2,)) for seed in range(count)])
        same([*stored.arrays.values()], stored.restore(unlike([*stored.arrays.values()])), "leaf")

    def by_name(state: dict[str, Any]) -> None:
        is_free_to_refuse = not trial.subject.declares("contract")
        if path := (saved_unless_refused if is_free_to_refuse else saved)(trial, state):
            same(state, relume.restore(path, unlike(state)), "the restored state")

    def named(names: list[str]) -> dict[str, Any]:
        return {name: noise(seed, (2,)) for seed, name in enumerate(names)}

    # A leaf costs far more in a format that gives it files of its own.
    is_one_file = trial.subject.declares("write") and saved(trial, small_state(0)).is_file()
    count = trial.examples * (55 if is_one_file else 14)
    trial.each([count], by_number)
    trial.note = f"{count} leaves"
    if trial.subject.declares("write"):
        deep = named(["a", "b"])
        for _ in range(20):
            deep = {"encoder_layer": deep}
        layers = {"layers": [named(["weight"])["weight"] + number for number in range(12)]}
        taken = named(_TAKEN_NAMES.split()) | {"a": {"b": noise(99, (2,))}}
        trial.each([named(hard_names(12)), taken, deep, layers], by_name)


def threads(trial: Trial) -> None:
    def reads() -> None:
        def opened() -> closing[Reader]:
            return closing(subject.implementation.open(Location(stored.path), trust=False))

        stored = store(trial, [noise(seed, (3000,)) for seed in range(2)])
        one, other = stored.arrays
        whole, start, end = Box.whole((3000,)), Box((0,), (1000,)), Box((2000,), (1000,))
        # The threads meet in one leaf and in two. The last reads show a cache that they spoiled.
        first, second = [(one, start), (one, whole)], [(one, end), (other, whole)]
        last = [(other, whole), (one, whole)]
        expected = [
            [stored.arrays[name][box.slices()] for name, box in parts]
            for parts in (first, second, last)
        ]
        with opened() as reader:
            found = on_another_thread(partial(_read_parts, reader, last))
            same(expected[-1], found, "what another thread reads")
        if not reader.concurrent:
            return
        trial.note = "the reader is concurrent"
        for order in orders(reader, subject.implementation):
            with opened() as reader:
                read = partial(_read_parts, reader)
                results = [*order.run(partial(read, first), partial(read, second)), read(last)]
            same(expected, results, f"{order}, what is read")

    def two_readers() -> None:
        one, other = (store(trial, [noise(seed, (5,))]) for seed in range(2))
        with relume.open(one.path) as first, relume.open(other.path) as second:
            for stored, checkpoint in ((one, first), (other, second)):
                found = {name: checkpoint.read(name) for name in stored.arrays}
                same(stored.arrays, found, "one of two open checkpoints")
        order = InTurns([subject.implementation])
        found_at_once = order.run(one.read, other.read)
        same([one.arrays, other.arrays], found_at_once, f"{order}, each with a checkpoint")

    def two_saves() -> None:
        folder, seeds = trial.path().parent, (0, 6)
        saves = [partial(save, subject, folder / f"{seed}", small_state(seed)) for seed in seeds]
        InTurns([subject.implementation]).run(*saves)
        for seed in seeds:
            holds(folder / f"{seed}", small_state(seed), "one of two saves at once")

    subject = trial.subject
    trial.once(reads)
    trial.once(two_readers)
    if subject.declares("write"):
        trial.once(two_saves)


def _read_parts(reader: Reader, parts: list[tuple[str, Box]]) -> list[NDArray[Any]]:
    found = []
    for name, box in parts:
        leaf = reader.record.leaves[name]
        found.append(np.zeros(box.shape, leaf.dtype))
        reader.read([(leaf, box, found[-1])])
    return found


def repetition(trial: Trial) -> None:
    def closes_its_files() -> None:
        stored = store(trial, [noise(0, (3000,))])
        stored.read()
        _require_closed(stored.path, "close()")
        _cut_in_half(stored.path)
        with suppress(relume.Error):
            relume.load(stored.path)
        gc.collect(0)  # An error's traceback often holds the reader that was being made.
        _require_closed(stored.path, "a load that failed")

    def leaves_no_debris() -> None:
        reads, path = mock.Mock(), trial.path()
        saved(trial, watched(small_state(0), reads))
        with suppress(OSError):
            save(subject, path, watched(small_state(0), fail_at(reads.call_count - 1)))
        save(subject, path, small_state(1))
        left = [file.name for file in files(path.parent) if not file.is_relative_to(path)]
        require(not left, f"a failed save and a good one leave {left} behind")

    def never_mixes() -> None:
        old, new = ({"a": noise(seed, (9,)), "b": noise(seed + 1, (9,))} for seed in (0, 2))
        path = saved(trial, old)
        with relume.open(path) as checkpoint:
            checkpoint.read("a")
            save(subject, path, new, overwrite=True)
            with suppress(relume.Error, OSError):
                same(old["b"], checkpoint.read("b"), "a leaf that is read after an overwrite")
        same(new, relume.load(path), "the checkpoint that took its place")

    def sees_changes() -> None:
        state, path = small_state(0), trial.path()
        for turn in range(1, 4):
            state["big"][1234] = turn
            path = path if subject.declares("overwrite") else trial.path()
            save(subject, path, state, overwrite=True)
            holds(path, state, f"save {turn} of arrays that change in place")

    def leaks_nothing() -> None:
        elsewhere(_save_and_load_often, subject, store(trial, [noise(0, leaks.SHAPE)]))

    subject = trial.subject
    gc.disable()  # A reader is often in a cycle, and the collector may not come for hours.
    try:
        trial.once(closes_its_files)
    finally:
        gc.enable()
    trial.once(leaks_nothing)
    if subject.declares("write"):
        trial.once(leaves_no_debris)
        trial.once(sees_changes)
    if subject.declares("overwrite"):
        trial.once(never_mixes)


def _cut_in_half(path: Path) -> None:
    file, data = max(files(path).items(), key=lambda entry: len(entry[1]))
    file.write_bytes(data[: len(data) // 2])


def _require_closed(path: Path, what: str) -> None:
    # A library's own thread, such as TensorStore's, may close a file just after it gave the data.
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    while (own := _open_files_in(path.parent)) and time.monotonic() < deadline:
        time.sleep(0.01)
    require(not own, f"after {what}, the files {own} are still open")


def _open_files_in(folder: Path) -> list[str]:
    opened = [Path(file.path) for file in psutil.Process().open_files()]
    return [file.name for file in opened if file.is_relative_to(folder)]


def _save_and_load_often(subject: Subject, stored: Stored) -> None:
    def work(number: int) -> None:
        path = stored.path
        if subject.declares("write"):
            path = path.with_name(f"round {number}")
            state = {"big": noise(number, leaks.SHAPE)}
            with suppress(OSError):
                failing = watched(state, fail_at(reads.call_count - 1))
                save(subject, path.with_name(f"failure {number}"), failing)
            save(subject, path, state)
        relume.load(path)
        with suppress(relume.Error):
            relume.load(damaged)

    reads, damaged = mock.Mock(), duplicate(stored.path, stored.path.with_name("damaged"))
    _cut_in_half(damaged)
    if subject.declares("write"):
        counted = watched({"big": noise(0, leaks.SHAPE)}, reads)
        save(subject, stored.path.with_name("counted"), counted)

    leaks.require_no_leak(work, "saving and loading, with and without success,")

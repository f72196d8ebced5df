"""Clauses on arrays that are held in parts."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Barrier
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

import relume
from relume.plugin import Box
from relume_conformance import strategies
from relume_conformance._clauses.arrays import described, kit_dtypes
from relume_conformance._clauses.storage import promised_dtypes, save, store
from relume_conformance._harness.compare import refused, require, same
from relume_conformance._harness.jobs import job
from relume_conformance._harness.shrinking import SHRINKS_IN_A_JOB
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import noise, unlike
from relume_conformance._inputs.sharded import Sharded, fail_at

_MEETING_SECONDS = 60
_SIDES = (3, 1100)
"""The second makes an array of over 4 MiB."""


class Reshard(NamedTuple):
    """An array that is saved in one layout, and restored into another."""

    values: NDArray[Any]
    saved: list[list[Box]]
    """The boxes of each rank."""
    wanted: list[list[Box]]


@st.composite
def _reshards(draw: st.DrawFn, subject: Subject, ranks: st.SearchStrategy[int]) -> Reshard:
    dtypes = st.sampled_from(promised_dtypes(subject))
    values = draw(strategies.arrays(dtypes, strategies.shapes(min_dims=1, min_side=2)))
    saved = draw(strategies.layouts(values.shape, draw(ranks)))
    wanted = draw(strategies.layouts(values.shape, draw(ranks)))
    return Reshard(values, saved, wanted)


def _crossed(side: int) -> Reshard:
    """Give a square that is saved in uneven rows, and wanted in uneven columns."""
    rows = [Box((0, 0), (1, side)), Box((1, 0), (side - 1, side))]
    columns = [[Box(box.offset[::-1], box.shape[::-1])] for box in rows]
    return Reshard(noise(side, (side, side)), [[box] for box in rows], columns)


def _each_part_is_restored(case: Reshard, restore: Callable[[Sharded], object]) -> None:
    for boxes in case.wanted:
        target, expected = unlike(case.values), unlike(case.values)
        restore(Sharded(target, boxes))
        for box in boxes:
            expected[box.slices()] = case.values[box.slices()]
        same(expected, target, f"the target that holds {boxes}")


def any_layout(trial: Trial) -> None:
    def check(case: Reshard) -> None:
        boxes = sorted({box for held in case.saved for box in held})
        writes = trial.subject.declares("write")
        array: Any = Sharded(case.values, boxes) if writes else case.values
        stored = store(trial, [array])
        _each_part_is_restored(case, lambda target: stored.restore([target]))

    cases = _reshards(trial.subject, st.integers(1, 2))
    trial.for_all(cases, check, always=map(_crossed, _SIDES), cost=2)


@dataclass
class ThreadRank:
    """One rank of a group whose ranks are threads. They share `slots`, and each writes its own."""

    rank: int
    size: int
    slots: list[bytes]
    barrier: Barrier

    def all_gather(self, tag: str, data: bytes) -> Sequence[bytes]:
        self.slots[self.rank] = data
        self.barrier.wait()
        gathered = list(self.slots)
        self.barrier.wait()
        return gathered


def on_threads(size: int, body: Callable[[ThreadRank], object]) -> None:
    slots, barrier = [b""] * size, Barrier(size, timeout=_MEETING_SECONDS)
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(body, (ThreadRank(rank, size, slots, barrier) for rank in range(size))))


def several_writers(trial: Trial) -> None:
    def check(case: Reshard) -> None:
        def rank(group: ThreadRank) -> None:
            own = noise(group.rank, (2,))
            array = Sharded(case.values, case.saved[group.rank])
            failing = Sharded(own, on_read=fail_at(0) if group.rank == 1 else None)
            with refused(OSError, "a save in which one rank fails"):
                save(subject, path, {"array": array, f"own_{group.rank}": failing}, group=group)
            # That the ranks' copies of `nearly` differ shows only once they are compared in full.
            nearly = noise(0, (5000,))
            nearly[2345] = group.rank
            state = {"array": array, "own": relume.PerRank(own), "nearly": nearly}
            save(subject, path, state, group=group)
            target: Any = {"own": relume.PerRank(unlike(own)), "nearly": unlike(nearly)}
            relume.restore(path, target, group=group)
            found = [target["own"].value, target["nearly"]]
            same([own, nearly], found, f"the values of rank {group.rank}")

        subject, path = trial.subject, trial.path()
        on_threads(len(case.saved), rank)
        _each_part_is_restored(case, lambda target: relume.restore(path, {"array": target}))

    def withheld(path: Path, group: ThreadRank) -> None:
        with refused(relume.UnsupportedError, "a save by two ranks"):
            save(trial.subject, path, {"array": noise(0, (2,))}, group=group)

    if not trial.subject.declares("sharded"):
        trial.undeclared = "sharded"
        trial.once(lambda: on_threads(2, partial(withheld, trial.path())))
        return
    cases = _reshards(trial.subject, st.integers(2, 3))
    trial.for_all(cases, check, always=map(_crossed, _SIDES), cost=2)


class Move(NamedTuple):
    """A native array that is split on one axis, and restored on another. None is replicated."""

    values: NDArray[Any]
    saved_axis: int | None
    wanted_axis: int | None


def resharding(trial: Trial) -> None:
    def withheld() -> None:
        values = noise(0, (4, 4))
        if hasattr(subject.kit, "shard"):
            job(subject).call(_refuses_shards, subject, trial.path())
        for place in range(subject.kit.places):
            boxes = [*described(subject, subject.kit.array(values, place)).boxes]
            require(boxes == [Box.whole(values.shape)], f"it gives an array as the parts {boxes}")

    def reshard(move: Move) -> int:
        """Check one move, and give the number of shards that were saved."""
        path = trial.path()
        job(subject).call(_move, subject, path, move)
        with relume.open(path) as checkpoint:
            same({"array": move.values}, checkpoint.read(), "the shards, read as a whole")
            return checkpoint.leaves["array"].shards

    def is_saved_in_parts(move: Move) -> None:
        shards = reshard(move)
        require(shards > 1, "it was saved as one shard")

    subject = trial.subject
    if not subject.declares("sharding"):
        trial.undeclared = "sharding"
        trial.once(withheld)
        return
    trial.each([Move(noise(0, (4, 8)), saved_axis=0, wanted_axis=1)], is_saved_in_parts)
    uneven = [Move(noise(0, (5, 2)), 0, 1), Move(noise(0, (1, 4)), 0, None)]
    sides, axes = st.sampled_from([4, 8, 2, 1, 5]), st.sampled_from([0, 1, None])
    values = strategies.arrays(st.sampled_from(kit_dtypes(subject)), st.tuples(sides, sides))
    moves = st.builds(Move, values, axes, axes)
    trial.for_all(moves, reshard, always=uneven, shrinks=SHRINKS_IN_A_JOB)
    trial.note = f"in {job(subject).size} processes"


def _refuses_shards(rank: int, subject: Subject, path: Path) -> None:
    with refused(relume.UnsupportedError, "saving a sharded array"):
        relume.save(path, {"array": subject.kit.shard(noise(0, (4, 4)), 0)})


def _move(rank: int, subject: Subject, path: Path, move: Move) -> None:
    kit, values = subject.kit, move.values
    relume.save(path, {"array": kit.shard(values.copy(), move.saved_axis)})
    target = kit.shard(unlike(values), move.wanted_axis)
    place, boxes = kit.place(target), _boxes(kit.shards(target))
    restored = relume.restore(path, {"array": target})["array"]
    require(kit.place(restored) == place, f"{place} came back as {kit.place(restored)}")
    parts = kit.shards(restored)
    require(_boxes(parts) == boxes, f"the shards {boxes} came back as {_boxes(parts)}")
    for box, (_, part) in zip(boxes, parts, strict=True):
        same(values[box.slices()], np.asarray(part), f"the shard {box}")


def _boxes(parts: Sequence[tuple[Sequence[int], NDArray[Any]]]) -> list[Box]:
    return [Box(tuple(offset), part.shape) for offset, part in parts]

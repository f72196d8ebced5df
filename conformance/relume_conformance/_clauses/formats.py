"""Clauses on what a format gives back."""

import os
import random
import uuid
from copy import deepcopy
from typing import Any
from unittest import mock

import fsspec
import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

import relume
from relume.plugin import encode_manifest
from relume_conformance import strategies
from relume_conformance._clauses.storage import (
    Stored,
    files,
    holds,
    needs_write,
    promised_dtypes,
    refuses_save,
    save,
    saved,
    saved_unless_refused,
    store,
)
from relume_conformance._harness.compare import refused, require, same
from relume_conformance._harness.processes import elsewhere
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import (
    DTYPES,
    STRIDES,
    extremes,
    hard_arrays,
    hard_trees,
    noise,
    small_state,
    unlike,
)
from relume_conformance._inputs.sharded import fail_at, watched

Arrays = list[NDArray[Any]]
_LARGE = (1025, 1027)
"""Just over 4 MiB of float32, in rows that end on no round number of bytes."""


@needs_write
def writing(trial: Trial) -> None:
    def check(name: str) -> None:
        path, state = trial.path().parent / "new folder" / name, small_state(0)
        save(trial.subject, path, state)
        beside = os.listdir(path.parent)
        require(beside == [name], f"the save must make {name!r} alone, and made {beside}")
        with relume.open(path) as checkpoint:
            same(trial.subject.name, checkpoint.format, "the format that was detected")
        holds(path, state, "the checkpoint")

    def chosen_by(suffix: str) -> None:
        path = trial.path().with_name(f"model{suffix}")
        relume.save(path, small_state(0))
        with relume.open(path) as checkpoint:
            same(trial.subject.name, checkpoint.format, f"the format that {path.name} is saved in")

    trial.each(["checkpoint", "step [1] é*.data"], check)
    specs = [spec for backend in relume.backends().values() for spec in backend.formats]
    shared = {
        suffix for spec in specs if spec is not trial.subject.spec for suffix in spec.suffixes
    }
    trial.each([one for one in trial.subject.spec.suffixes if one not in shared], chosen_by)


@needs_write
def structure(trial: Trial) -> None:
    def exactly(state: dict[Any, Any]) -> None:
        metadata = {"note": ("é", 2**100), "empty": {}}
        path = saved(trial, state, metadata=metadata)
        with relume.open(path) as checkpoint:
            same(state, checkpoint.read(), "the loaded state")
            same(metadata, checkpoint.metadata, "the metadata")
        same(state, relume.restore(path, unlike(state)), "the restored state")

    def exactly_or_not_at_all(state: dict[Any, Any]) -> None:
        path = saved_unless_refused(trial, state)
        if path is not None:
            same(state, relume.restore(path, unlike(state)), "the restored state")

    check = exactly if trial.subject.declares("contract") else exactly_or_not_at_all
    trial.for_all(strategies.trees(), check, always=hard_trees())


def _some_arrays(trial: Trial) -> st.SearchStrategy[Arrays]:
    dtypes = st.sampled_from(promised_dtypes(trial.subject))
    return st.lists(strategies.arrays(dtypes), min_size=1, max_size=3)


def bits(trial: Trial) -> None:
    def check(arrays: Arrays) -> None:
        stored = store(trial, arrays)
        same(stored.arrays, stored.read(), "the arrays read")

    def exactly_or_not_at_all(state: dict[str, Any]) -> None:
        path = saved_unless_refused(trial, state)
        if path is not None:
            same(state, relume.load(path), "the loaded state")

    promised = promised_dtypes(trial.subject)
    trial.for_all(_some_arrays(trial), check, always=[hard_arrays(promised), [noise(0, _LARGE)]])
    if trial.subject.declares("write"):
        others = [dtype for dtype in DTYPES if dtype not in promised]
        trial.each(({"array": extremes(dtype)} for dtype in others), exactly_or_not_at_all)


def fills_target(trial: Trial) -> None:
    def check(case: tuple[Arrays, str]) -> None:
        arrays, strides = case
        targets = [STRIDES[strides](unlike(array)) for array in arrays]
        same(arrays, store(trial, arrays).restore(targets), "the restored arrays")
        same(arrays, targets, "the target's own arrays")

    cases = st.tuples(_some_arrays(trial), st.sampled_from(list(STRIDES)))
    plain = [noise(0, (3, 4)), np.zeros(3, np.float32), noise(1, ())]
    trial.for_all(cases, check, always=[(plain, strides) for strides in STRIDES], cost=2)


def travels(trial: Trial) -> None:
    def check() -> None:
        arrays = [noise(trial.seed % 2**32, (1 << 15,)), noise(1, (2, 3)), noise(2, ())]
        stored = store(trial, arrays)
        moved = stored._replace(path=stored.path.rename(trial.path().with_name("moved")))
        before = files(moved.path.parent)
        size = sum(map(len, before.values()))
        require(size > arrays[0].nbytes * 0.9, f"{size} bytes are too few to hold the data")
        found, restored = elsewhere(_read_and_restore, moved)
        same(stored.arrays, found, "the arrays read in a new process")
        same(arrays, restored, "the arrays restored in a new process")
        require(files(moved.path.parent) == before, "reading changed the files")

    trial.once(check)


def _read_and_restore(stored: Stored) -> tuple[dict[str, Any], list[Any]]:
    return stored.read(), stored.restore(unlike([*stored.arrays.values()]))


def version_check(trial: Trial) -> None:
    def check(version: int) -> None:
        state = small_state(0)
        with mock.patch(f"{encode_manifest.__module__}.version_to_write", return_value=version):
            path = saved(trial, state)
        with refused(relume.VersionError, "opening another version", str(version)):
            relume.open(path)
        target = unlike(state)
        with refused(relume.VersionError, "restoring another version"):
            relume.restore(path, target)
        same(unlike(state), target, "the target of a refused restore")

    def is_foreign() -> None:
        with relume.open(store(trial, [noise(0, (2,))]).path) as checkpoint:
            require(checkpoint.record.foreign, "it has a manifest, and does not declare contract")

    if not trial.subject.declares("contract"):
        trial.undeclared = "contract"
        trial.once(is_foreign)
    else:
        trial.each([2, 1000], check)


def keeps_contract(trial: Trial) -> None:
    def check(case: tuple[dict[str, NDArray[Any]], dict[str, bool]]) -> None:
        tied, mask = case
        weights = {name: noise(seed, (2,)) for seed, name in enumerate(["base", *mask])}
        state = {"tied": tied, "weights": weights}
        training = [f"weights/{name}" for name in mask if mask[name]]
        path = saved(trial, state, trainable=training, omit=["weights/base"])
        with relume.open(path) as checkpoint:
            leaves, found = checkpoint.leaves, checkpoint.read("tied")
        same(mask, {name: leaves[f"weights/{name}"].trainable for name in mask}, "what trains")
        same(tied, found, "the tied arrays")
        same(_sharing(tied), _sharing(found), "which arrays are tied")

        target = unlike(state)
        with refused(relume.ContractError, "restoring onto another base", "weights/base"):
            relume.restore(path, target, trainable=training)
        target["weights"]["base"] = weights["base"].copy()
        with refused(relume.ContractError, "a change in what trains", "weights/base"):
            relume.restore(path, target, trainable=[*training, "weights/base"])
        same(state, relume.restore(path, target, trainable=training), "the restored state")

    if not trial.subject.declares("contract"):
        trial.undeclared = "contract"
        refuses_save(trial, "a save with omit", trainable=[], omit=["big"])
        return
    cases = st.tuples(strategies.ties("abc"), strategies.masks("xy"))
    mixed = dict.fromkeys("ab", noise(0, (2,))), {"x": True, "y": False}
    trial.for_all(cases, check, always=[mixed], cost=4)


def _sharing(arrays: dict[str, Any]) -> list[list[bool]]:
    """Say, for each pair of arrays, whether they are one object."""
    return [[one is other for one in arrays.values()] for other in arrays.values()]


def lazy_view(trial: Trial) -> None:
    def check(order: list[int]) -> None:
        stored = store(trial, [noise(seed, (2, seed + 1)) for seed in range(3)])
        names = [list(stored.arrays)[index] for index in order]
        with relume.open(stored.path) as checkpoint:
            for name in names:
                require(name in checkpoint.leaves, f"{name} is not among {[*checkpoint.leaves]}")
                leaf, array = checkpoint.leaves[name], stored.arrays[name]
                same([array.shape, str(array.dtype)], [leaf.shape, str(leaf.dtype)], f"{leaf}")
                found = checkpoint.read(name)
                same(array, found, f"{name}, read on demand")
                # The next read of this leaf must not see this change.
                found[...] = 0

        def build(state: object, view: relume.Checkpoint) -> object:
            seen = view.read()
            same(last, seen, "what a Build reads")
            return unlike(seen)

        last = stored.arrays[names[-1]]
        one = stored._replace(arrays={names[-1]: last})
        same([last], one.restore([relume.Build(build)]), "the built array")

    trial.for_all(st.lists(st.integers(0, 2), min_size=1), check, always=[[2, 2, 0, 1, 2]], cost=5)


@needs_write
def no_side_effect(trial: Trial) -> None:
    def observe(arrays: Arrays) -> object:
        facts = [(array.strides, array.flags.writeable) for array in arrays]
        generators = random.getstate(), np.random.get_state()
        return deepcopy([arrays, facts, generators, os.getcwd(), np.geterr()])

    def check(arrays: Arrays) -> None:
        before, values = observe(arrays), deepcopy(arrays)
        stored = store(trial, arrays)
        same(before, observe(arrays), "the arrays, flags and generators after a save")
        for array in arrays:
            array[...] = unlike(array)
        same(values, [*stored.read().values()], "what was saved before the arrays changed")

    trial.for_all(_some_arrays(trial), check, always=[hard_arrays([])], cost=5)


def remote(trial: Trial) -> None:
    def fails_to_save(url: str, *, overwrite: bool = False) -> None:
        saved(trial, watched(small_state(2), reads := mock.Mock()))
        state = watched(small_state(2), fail_at(reads.call_count - 1))
        with refused(OSError, "a save to a URL whose array cannot be read"):
            save(trial.subject, url, state, overwrite=overwrite)

    def check() -> None:
        memory, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
        stored = store(trial, [noise(0, (3, 4)), noise(1, (5000,))])
        memory.put(str(stored.path), f"{url}/copied", recursive=True)
        copied = Stored(f"{url}/copied", stored.arrays)  # type: ignore[arg-type]
        if not trial.subject.declares("remote"):
            if trial.subject.declares("remote_read"):
                same(stored.arrays, copied.read(), "the arrays copied to an object store")
            else:
                trial.undeclared = "remote"
                with refused(relume.UnsupportedError, "reading a URL"):
                    copied.read()
            with refused(relume.UnsupportedError, "saving to a URL"):
                save(trial.subject, f"{url}/new", small_state(0))
            return
        same(stored.arrays, copied.read(), "the arrays copied to an object store")
        if trial.subject.declares("write"):
            fails_to_save(f"{url}/new")
            with refused(relume.NotFoundError, "loading what a failed save left at a URL"):
                relume.load(f"{url}/new")
            save(trial.subject, f"{url}/new", small_state(0))
            with refused(relume.ExistsError, "a second save to a URL"):
                save(trial.subject, f"{url}/new", small_state(1))
            holds(f"{url}/new", small_state(0), "the checkpoint at a URL")
        if trial.subject.declares("overwrite"):
            save(trial.subject, f"{url}/new", small_state(1), overwrite=True)
            holds(f"{url}/new", small_state(1), "the checkpoint overwritten at a URL")
            fails_to_save(f"{url}/new", overwrite=True)
            holds(f"{url}/new", small_state(1), "the checkpoint at a URL, after a failed save")

    trial.once(check)

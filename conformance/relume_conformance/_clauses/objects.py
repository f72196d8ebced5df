"""The clause on a framework's other objects, which is all there is to one that has no arrays."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

import relume
from relume.plugin import Fields
from relume_conformance._clauses.arrays import Stateful, checkpoint_of
from relume_conformance._harness.compare import difference, refused, require, same, unless_told
from relume_conformance._harness.processes import elsewhere
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Check, Trial


def come_back(trial: Trial) -> None:
    def check(seed: int) -> tuple[Path, list[object]]:
        expected = [*map(kit.observe, kit.objects(seed))]
        require(expected, "the kit makes no objects")
        for own, other in zip(expected, map(kit.observe, kit.objects(seed + 1)), strict=True):
            require(difference(own, other), f"the kit observes {own!r} whatever the seed")
        objects = kit.objects(seed)
        path = checkpoint_of(trial, list(objects))
        same(expected, [*map(kit.observe, objects)], "the objects after a save")
        same(expected, _restored(subject, path, seed), "the restored objects")
        return path, expected

    def in_new_process(seed: int) -> None:
        path, expected = check(seed)
        same(expected, elsewhere(_restored, subject, path, seed), "the objects in a new process")

    subject, kit = trial.subject, trial.subject.kit
    trial.for_all(st.integers(0, 2**20), check, cost=5)
    trial.each([1], in_new_process)


def _restored(subject: Subject, path: Path, seed: int) -> list[object]:
    restored = relume.restore(path, [*subject.kit.objects(seed + 1)], trust=True)
    return [*map(subject.kit.observe, restored)]


def are_made_and_wrapped(trial: Trial) -> None:
    def made(index: int) -> None:
        path = checkpoint_of(trial, [Stateful([kit.objects(1)[index]])])
        if restored := unless_told(lambda: relume.restore(path, [Stateful([])], trust=True)):
            [found], original = restored[0].arrays, kit.objects(1)[index]
            # An object whose state is a bare value or array comes back as that.
            if type(found) is type(original):
                same(kit.observe(original), kit.observe(found), "the object that was made")

    def passes_on() -> None:
        with refused(relume.UnsupportedError, "saving an object of no library"):
            checkpoint_of(trial, [object()])
        if trial.subject.spec.wrappers:
            stranger = SimpleNamespace(value=1)
            require(
                framework.describe_wrapper(stranger) is None, "it takes any object for a wrapper"
            )

    def knows_its_classes() -> None:
        saved = Fields(value=1)
        saved.kind = "fractions:Fraction"
        require(framework.create_object(saved) is None, "it makes another library's object")

    kit, framework = trial.subject.kit, trial.subject.implementation
    trial.once(passes_on)
    if hasattr(framework, "create_object"):
        trial.once(knows_its_classes)
        trial.each(range(len(kit.objects(1))), made)
        trial.note = "with create_object"


def needs_arrays(check: Check) -> Check:
    """Mark a clause on arrays. A framework whose kit makes none must show that it has none."""
    return partial(_check_or_absence, check)


def _check_or_absence(check: Check, trial: Trial) -> None:
    def has_none() -> None:
        leaf = relume.Leaf(
            keys=(),
            path="",
            name="",
            shape=(2,),
            dtype=np.dtype(np.float32),
            framework=subject.name,
        )
        with refused(relume.UnsupportedError, "making an array that the kit cannot make"):
            subject.implementation.create(leaf)
        with relume.open(checkpoint_of(trial, [*subject.kit.objects(0)])) as checkpoint:
            own = [leaf for leaf in checkpoint.leaves.values() if leaf.framework == subject.name]
        require(not own, f"it saves {own}, and its kit makes no arrays")
        require(subject.implementation.random_state() is None, "it has global generators")

    subject = trial.subject
    if hasattr(subject.kit, "array"):
        check(trial)
    else:
        trial.undeclared = "arrays"
        trial.once(has_none)

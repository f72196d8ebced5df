"""Clauses on a framework's arrays and generators. They use the default format."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

import relume
from relume.plugin import Array
from relume_conformance import strategies
from relume_conformance._harness.compare import difference, refused, require, same, unless_told
from relume_conformance._harness.errors import Failure
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import (
    COMMON_DTYPES,
    DTYPES,
    extremes,
    hard_arrays,
    noise,
    unlike,
)
from relume_conformance._inputs.sharded import Sharded

_USUAL_DTYPES = [dtype for dtype in DTYPES if dtype in COMMON_DTYPES or dtype.name == "bfloat16"]


class Held(NamedTuple):
    """The values of one array, and the number of the kit's place that is to hold them."""

    values: NDArray[Any]
    place: int


def kit_dtypes(subject: Subject) -> list[np.dtype[Any]]:
    return [np.dtype(dtype) for dtype in subject.kit.dtypes]


def _unlisted_dtypes(subject: Subject) -> list[np.dtype[Any]]:
    """Give the dtypes that the kit does not list, and whose bits its arrays hold all the same."""
    found = []
    for dtype in (dtype for dtype in DTYPES if dtype not in kit_dtypes(subject)):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            values = extremes(dtype)
            if not difference([values], read(subject.kit, [subject.kit.array(values, 0)])):
                found.append(dtype)
    return found


def _made_by_the_library(kit: Any, dtype: np.dtype[Any]) -> Any:
    """Give some array of a dtype, if the library has it and follows the array API standard."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        array = kit.array(np.ones(1, np.float32), 0)
        wanted = getattr(array.__array_namespace__(), "bool_" if dtype.kind == "b" else dtype.name)
        if (made := array.astype(wanted)).dtype == wanted:
            return made
    return None


def _keeps_strides(subject: Subject) -> bool:
    """Say whether the kit makes an array that is not in C order, as far as `get` shows."""
    array = described(subject, subject.kit.array(noise(0, (3, 4)).copy(order="F"), 0))
    return not array.get(array.boxes[0]).flags.c_contiguous


def described(subject: Subject, native: object) -> Array:
    array = subject.implementation.describe(native)
    if not isinstance(array, Array):
        raise Failure(f"describe gave {array!r} for the kit's array")
    return array


def checkpoint_of(trial: Trial, state: object) -> Path:
    path = trial.path()
    relume.save(path, state)
    return path


def read(kit: Any, arrays: list[Any]) -> list[NDArray[Any]]:
    return [np.array(kit.values(array)) for array in arrays]


def _natives(kit: Any, case: list[Held], *, stale: bool = False) -> list[Any]:
    return [kit.array(unlike(values) if stale else values, place) for values, place in case]


def _values(case: list[Held]) -> list[NDArray[Any]]:
    return [held.values for held in case]


def _over_arrays(trial: Trial, check: Callable[[list[Held]], None], *, cost: int = 1) -> None:
    places, dtypes = trial.subject.kit.places, kit_dtypes(trial.subject)
    held = st.builds(Held, strategies.arrays(st.sampled_from(dtypes)), st.integers(0, places - 1))
    hard = [[Held(values, place) for values in hard_arrays(dtypes)] for place in range(places)]
    trial.for_all(st.lists(held, min_size=1, max_size=3), check, always=hard, cost=cost)


def bits(trial: Trial) -> None:
    def check(case: list[Held]) -> None:
        natives = _natives(kit, case)
        same(_values(case), read(kit, natives), "the kit's own arrays")
        with relume.open(checkpoint_of(trial, {"arrays": natives})) as checkpoint:
            same(_values(case), checkpoint.read("arrays"), "the saved arrays")
            for leaf in checkpoint.leaves.values():
                same(trial.subject.name, leaf.framework, f"the framework of {leaf}")

    def exactly_or_refused(dtype: np.dtype[Any]) -> None:
        values = extremes(dtype)
        with suppress(relume.UnsupportedError):
            path = checkpoint_of(trial, [kit.array(values, 0)])
            same([values], relume.load(path), "the saved array, of a dtype that the kit omits")
            restored = relume.restore(path, [kit.array(unlike(values), 0)])
            same([values], read(kit, restored), "the restored array, of a dtype that the kit omits")

    def without_the_kit(dtype: np.dtype[Any]) -> None:
        """Have a restore make the array, and a save read it."""

        def there_and_back() -> Path:
            return checkpoint_of(trial, relume.restore(path, [Stateful([])])[0].arrays)

        # What a save refuses, a restore need never make.
        if not unless_told(lambda: checkpoint_of(trial, [beyond[dtype]])):
            return
        array = Sharded(values := extremes(dtype))
        array.framework, array.distributed = trial.subject.name, False
        path = checkpoint_of(trial, [Stateful([array])])
        if again := unless_told(there_and_back):
            same([values], relume.load(again), "an array that the kit cannot make, saved again")

    kit = trial.subject.kit
    _over_arrays(trial, check)
    trial.each(unlisted := _unlisted_dtypes(trial.subject), exactly_or_refused)
    covered = [*kit_dtypes(trial.subject), *unlisted]
    made = {dtype: _made_by_the_library(kit, dtype) for dtype in DTYPES if dtype not in covered}
    beyond = {dtype: array for dtype, array in made.items() if array is not None}
    trial.each(beyond, without_the_kit)
    trial.note = " ".join(map(str, covered))
    if beyond:
        trial.note += f"; without the kit: {' '.join(map(str, beyond))}"
    if lacking := [str(dtype) for dtype in _USUAL_DTYPES if dtype not in covered]:
        trial.not_shown.append(f"{', '.join(lacking)}, of which the kit makes no arrays")
    if not _keeps_strides(trial.subject):
        trial.not_shown.append("other strides than C's, except in the views of 3.21")


def fills_target(trial: Trial) -> None:
    def check(case: list[Held]) -> None:
        path, targets = checkpoint_of(trial, _values(case)), _natives(kit, case, stale=True)
        types = [*map(type, targets)]
        restored = relume.restore(path, targets)
        same(types, [*map(type, restored)], "the types of the restored arrays")
        # A later restore must not reach what an earlier one gave.
        relume.restore(checkpoint_of(trial, unlike(_values(case))), _natives(kit, case))
        same(_values(case), read(kit, restored), "the restored arrays")

    def one_array_twice(place: int) -> None:
        values, target = [noise(0, (3,)), noise(1, (3,))], kit.array(noise(2, (3,)), place)
        if described(trial.subject, target).replaces is None and not trial.subject.declares("ties"):
            return
        path = checkpoint_of(trial, values)
        if restored := unless_told(lambda: relume.restore(path, [target, target])):
            same(values, read(kit, restored), "what a target that holds one array twice gets")

    kit = trial.subject.kit
    _over_arrays(trial, check)
    trial.each(range(kit.places), one_array_twice)


class Stateful:
    """Takes whatever arrays a restore hands it, so the framework has to create them."""

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays

    def state_dict(self) -> dict[str, Any]:
        return {"arrays": self.arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.arrays = state["arrays"]


def creates(trial: Trial) -> None:
    def check(case: list[Held]) -> None:
        path = checkpoint_of(trial, {"object": Stateful(_natives(kit, case))})
        others = [kit.array(noise(0, (7,)), place) for _, place in case]
        for target in (Stateful([]), Stateful(others)):
            relume.restore(path, {"object": target})
            for array in target.arrays:
                require(not isinstance(array, np.ndarray), "an array came back as NumPy's")
            same(_values(case), read(kit, target.arrays), "the arrays that the restore made")

    kit = trial.subject.kit
    _over_arrays(trial, check, cost=2)


def placement(trial: Trial) -> None:
    def check(moves: list[tuple[int, int]]) -> None:
        values = [noise(seed, (2, 2)) for seed in range(len(moves))]
        origins, destinations = zip(*moves, strict=True)
        path = checkpoint_of(trial, [*map(kit.array, values, origins)])
        targets = [*map(kit.array, unlike(values), destinations)]
        wanted = [*map(kit.place, targets)]
        restored = relume.restore(path, targets)
        for index, found in enumerate(map(kit.place, restored)):
            require(found == wanted[index], f"leaf {index} was {wanted[index]} and is now {found}")
        same(values, read(kit, restored), "the restored arrays")

    def told_apart() -> None:
        found = [kit.place(kit.array(noise(0, (2,)), place)) for place in places]
        require(all(found.count(one) == 1 for one in found), f"the kit's places repeat: {found}")

    kit = trial.subject.kit
    places = range(kit.places)
    trial.once(told_apart)
    moves = [(old, new) for old in places for new in places]
    trial.for_all(st.lists(st.sampled_from(moves), min_size=1), check, always=[moves], cost=5)
    trial.note = f"among {kit.places} places" if kit.places > 1 else "this machine has one place"


def keeps_and_casts(trial: Trial) -> None:
    def check(place: int) -> None:
        values, own = np.linspace(-2, 2, 6, dtype=np.float32), noise(0, (6,))
        path = checkpoint_of(trial, {"kept": values, "cast": values.copy()})
        narrow = np.zeros(6, np.float16)
        target = {"kept": kit.array(own, place), "cast": kit.array(narrow, place)}
        with refused(relume.ContractError, "restoring into another dtype", "cast"):
            relume.restore(path, target)
        restored = relume.restore(path, target, keep=["kept"], cast=True)
        expected = [own, values.astype(np.float16)]
        same(expected, read(kit, [*restored.values()]), "the kept and the cast array")

    kit = trial.subject.kit
    trial.each(range(kit.places), check)


def abstract_targets(trial: Trial) -> None:
    def check(case: list[Held]) -> None:
        targets = [*map(kit.abstract, _natives(kit, case, stale=True))]
        with refused(relume.UnsupportedError, "saving an array that has no values"):
            checkpoint_of(trial, targets)
        restored = relume.restore(checkpoint_of(trial, _values(case)), targets)
        same(_values(case), read(kit, restored), "the restored arrays")

    def withheld() -> None:
        values = noise(0, (2,))
        array = kit.array(values, 0)
        require(not described(trial.subject, array).abstract, "an ordinary array is abstract")
        if hasattr(kit, "abstract"):
            with refused(relume.UnsupportedError, "restoring into an abstract target"):
                relume.restore(checkpoint_of(trial, [values]), [kit.abstract(array)])

    kit = trial.subject.kit
    if not trial.subject.declares("abstract"):
        trial.undeclared = "abstract"
        trial.once(withheld)
    else:
        _over_arrays(trial, check, cost=4)


def donation(trial: Trial) -> None:
    def restore(place: int, **options: Any) -> tuple[list[Any], list[Any]]:
        values = [noise(0, (4, 4)), noise(1, (4, 4))]
        targets = [kit.array(unlike(values[0]), place), kit.array(values[1], place)]
        restored = relume.restore(checkpoint_of(trial, values), [*targets], keep=["1"], **options)
        same(values, read(kit, restored), "the restored and the kept array")
        return targets, restored

    def check(place: int) -> None:
        targets, _ = restore(place)
        require(not any(map(kit.freed, targets)), "an array was freed without donate")
        targets, restored = restore(place, donate=True)
        require(restored[0] is targets[0] or kit.freed(targets[0]), "a donated array lives on")

    def withheld(place: int) -> None:
        with suppress(relume.UnsupportedError):
            targets, restored = restore(place, donate=True)
            require(restored[0] is targets[0], "donate=True was neither refused nor needless")

    kit = trial.subject.kit
    if not trial.subject.declares("donate"):
        trial.undeclared = "donate"
        trial.each(range(kit.places), withheld)
    else:
        trial.each(range(kit.places), check)


def global_generators(trial: Trial) -> None:
    def draw(state: object, saved: object) -> int:
        kit.draw()
        return 0

    def check(case: tuple[int, int]) -> None:
        seed, draws = case
        kit.seed(seed)
        for _ in range(draws):
            kit.draw()
        path = checkpoint_of(trial, {"rng": relume.RNG(), "built": 0})
        expected = [np.array(kit.draw()) for _ in range(2)]
        require(expected[0].tobytes() != expected[1].tobytes(), "the kit's draws are all alike")
        kit.seed(seed + 1)
        # Making a model draws numbers, and a Build comes before the generators are set.
        relume.restore(path, {"rng": relume.RNG(), "built": relume.Build(draw)})
        same(expected, [np.array(kit.draw()) for _ in range(2)], "the draws after a restore")

    def withheld() -> None:
        state = trial.subject.implementation.random_state()
        require(state is None, "random_state gives a state, and random is not declared")

    kit = trial.subject.kit
    if not trial.subject.declares("random"):
        trial.undeclared = "random"
        trial.once(withheld)
    else:
        cases = st.tuples(st.integers(0, 2**30), st.integers(0, 3))
        trial.for_all(cases, check, always=[(1, 1)], cost=4)

"""Clauses on files that are not what was written."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hypothesis import strategies as st

import relume
from relume_conformance._clauses.storage import (
    Stored,
    duplicate,
    files,
    promised_dtypes,
    store_to_last,
)
from relume_conformance._harness.compare import refused, require, same
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.planted import with_code
from relume_conformance._inputs.samples import noise, unlike


class Harm(NamedTuple):
    """What is done to one file of a checkpoint."""

    kind: str
    """`flip` a bit, `cut` the file short, or `delete` it."""
    file: int
    """Counted from the largest."""
    thousandths: int = 500
    """How far into the file."""
    bit: int = 0


def _copies_of_one_checkpoint(trial: Trial) -> Callable[[], Stored]:
    """Write one checkpoint, and give a way to make copies of it."""
    # A dtype that NumPy lacks is the one that a format may have left to pickle.
    dtype = "bfloat16" if "bfloat16" in map(str, promised_dtypes(trial.subject)) else "float32"
    stored = store_to_last(trial, [noise(0, (1 << 15,)), noise(1, (2, 3), dtype)])
    return lambda: stored._replace(path=duplicate(stored.path, trial.path()))


def _inflict(harm: Harm, path: Path) -> str:
    by_size = sorted(files(path).items(), key=lambda entry: len(entry[1]), reverse=True)
    file, data = by_size[harm.file % len(by_size)]
    at = len(data) * harm.thousandths // 1000
    file.unlink()
    if harm.kind == "cut":
        file.write_bytes(data[:at])
    elif harm.kind == "flip":
        flipped = bytearray(data)
        if flipped:
            flipped[at] ^= 1 << harm.bit
        file.write_bytes(flipped)
    return f"{harm.kind} at byte {at} of {file.relative_to(path.parent)}"


def is_detected(trial: Trial) -> None:
    fresh = _copies_of_one_checkpoint(trial)
    sound = fresh().path
    with relume.open(sound) as checkpoint:
        whole, count = checkpoint.read(), len(files(sound))
        verified = checkpoint.verify()
    if trial.subject.declares("checksums"):
        require(verified, "verify() says that there are no checksums")
        always_noticed, kinds = ["cut", "flip"], ["cut", "delete", "flip"]
    else:
        trial.undeclared = "checksums"
        require(not verified, "verify() vouches for checksums that are not declared")
        always_noticed, kinds = ["cut"], ["cut", "delete"]

    def never_wrong(harm: Harm) -> None:
        stored = fresh()
        where, arrays = _inflict(harm, stored.path), [*stored.arrays.values()]
        with suppress(relume.Error):
            same(whole, relume.load(stored.path), f"what loads after a {where}")
        with suppress(relume.Error):
            same(arrays, stored.restore(unlike(arrays)), f"what is restored after a {where}")

    def corrupt(harm: Harm) -> None:
        stored = fresh()
        where = _inflict(harm, stored.path)
        with refused(relume.CorruptError, f"restoring after a {where}"):
            stored.restore(unlike([*stored.arrays.values()]))
        request = f"verifying after a {where}"
        with refused(relume.CorruptError, request), relume.open(stored.path) as damaged:
            damaged.verify()

    # The middle of the largest file is inside the largest array.
    trial.each([Harm(kind, file=0) for kind in always_noticed], corrupt)
    trial.each([Harm(kind, file) for kind in kinds for file in range(count)], never_wrong)
    places = st.integers(0, 999) | st.integers(0, 15) | st.integers(985, 999)
    harms = st.builds(
        Harm, st.sampled_from(kinds), st.integers(0, count), places, st.integers(0, 7)
    )
    trial.for_all(harms, never_wrong)


def runs_no_code(trial: Trial) -> None:
    def check(case: tuple[Path, str]) -> None:
        name, where = case
        path = fresh().path
        (path.parent / name).write_bytes(planted[case])
        with suppress(Exception):
            relume.load(path)
        with suppress(Exception), relume.open(path) as checkpoint:
            checkpoint.verify()
        require(not marker.exists(), f"without trust=True it ran code from {name.name}, {where}")

    fresh, marker = _copies_of_one_checkpoint(trial), trial.lasting_path()
    sound = fresh().path
    relume.load(sound, trust=True)  # Trust in one file must not pass to the next.
    planted = {
        (file.relative_to(sound.parent), where): content
        for file, data in files(sound).items()
        for where, content in with_code(data, marker)
    }
    trial.each(planted, check)

"""Clauses on files that are not what was written."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hypothesis import strategies as st

import relume
from relume_conformance._checks.storage import Stored, duplicate, files, store
from relume_conformance._compare import refused, require, same
from relume_conformance._samples import noise, unlike
from relume_conformance._trial import Trial


class Harm(NamedTuple):
    kind: str
    """`flip` a bit, `cut` the file short, or `delete` it."""
    file: int
    """Counted from the largest."""
    thousandths: int = 500
    """How far into the file."""
    bit: int = 0


def _original(trial: Trial) -> Callable[[], Stored]:
    """Write one checkpoint, and give a way to make copies of it."""
    stored = store(trial, [noise(0, (1 << 15,)), noise(1, (2, 3))])
    stored = stored._replace(path=stored.path.rename(trial.lasting_path()))
    return lambda: stored._replace(path=duplicate(stored.path, trial.path()))


def _inflict(harm: Harm, path: Path) -> str:
    by_size = sorted(files(path).items(), key=lambda entry: -len(entry[1]))
    file, data = by_size[harm.file % len(by_size)]
    at = len(data) * harm.thousandths // 1000
    flipped = bytes(byte ^ 1 << harm.bit for byte in data[at : at + 1])
    file.unlink()
    if harm.kind != "delete":
        file.write_bytes(data[:at] + (flipped + data[at + 1 :] if harm.kind == "flip" else b""))
    return f"{harm.kind} at byte {at} of {file.relative_to(path.parent)}"


def is_detected(trial: Trial) -> None:
    fresh, unchecked = _original(trial), trial.lacks("checksums")
    with relume.open(sound := fresh().path) as checkpoint:
        whole, count = checkpoint.read(), len(files(sound))
        verified = checkpoint.verify()
    require(unchecked or verified, "verify() says that there are no checksums")
    require(not (unchecked and verified), "verify() vouches for checksums that are not declared")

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
    trial.each([Harm("cut", 0), *([] if unchecked else [Harm("flip", 0)])], corrupt)
    kinds = ["cut", "delete", *([] if unchecked else ["flip"])]
    trial.each([Harm(kind, file) for kind in kinds for file in range(count)], never_wrong)
    places = st.integers(0, 999) | st.integers(0, 15) | st.integers(985, 999)
    harms = st.builds(
        Harm, st.sampled_from(kinds), st.integers(0, count), places, st.integers(0, 7)
    )
    trial.for_all(harms, never_wrong)


class _Marker(NamedTuple):
    """Unpickling this makes a folder."""

    folder: Path

    def __reduce__(self) -> Any:
        return Path.mkdir, (self.folder,)


def runs_no_code(trial: Trial) -> None:
    def check(case: tuple[int, str]) -> None:
        path, marker = fresh().path, _Marker(trial.path())
        file, data = [*files(path).items()][case[0]]
        planted, start = pickle.dumps(marker), data.find(b"\x80")
        file.write_bytes(planted if case[1] == "whole" else data[:start] + planted + data[start:])
        with suppress(Exception):
            relume.load(path)
        require(not marker.folder.exists(), f"loading ran code from {file.name} without trust=True")

    fresh = _original(trial)
    count = len(files(fresh().path))
    trial.each([(file, part) for file in range(count) for part in ("whole", "inside")], check)

"""What the clauses on formats share: ways to make a checkpoint, and to look at its files."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import relume
from relume_conformance._harness.compare import refused, require, same
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Check, Trial
from relume_conformance._inputs.samples import COMMON_DTYPES, DTYPES, small_state, unlike


def save(subject: Subject, path: Path | str, state: object, **options: Any) -> None:
    relume.save(path, state, format=subject.name, **options)


def saved(trial: Trial, state: object, **options: Any) -> Path:
    path = trial.path()
    save(trial.subject, path, state, **options)
    return path


def saved_unless_refused(trial: Trial, state: object) -> Path | None:
    """Save a state that the format is free to refuse, and give its path if it did not."""
    path = trial.path()
    try:
        save(trial.subject, path, state)
    except relume.UnsupportedError:
        require(not files(path.parent), "a refused save left files behind")
        return None
    return path


def holds(path: Path | str, state: dict[str, Any], what: str) -> None:
    """Require that a checkpoint has exactly these arrays."""
    same(state, relume.restore(path, unlike(state)), what)
    with relume.open(path) as checkpoint:
        count = sum(len(item) if isinstance(item, dict) else 1 for item in state.values())
        require(len(checkpoint.leaves) == count, f"{what} has the leaves {[*checkpoint.leaves]}")


def needs_write(check: Check) -> Check:
    """Mark a clause on saving. A format that has no `write` must refuse a save instead."""

    def check_or_refusal(trial: Trial) -> None:
        if trial.subject.declares("write"):
            check(trial)
        else:
            trial.undeclared = "write"
            refuses_save(trial, "a save")

    return check_or_refusal


def refuses_save(trial: Trial, request: str, **options: Any) -> None:
    def check() -> None:
        path = trial.path()
        with refused(relume.UnsupportedError, request):
            save(trial.subject, path, small_state(0), **options)
        require(not files(path.parent), f"{request} was refused, and left files behind")

    trial.once(check)


def promised_dtypes(subject: Subject) -> list[np.dtype[Any]]:
    if subject.declares("write"):
        return list(DTYPES if subject.declares("contract") else COMMON_DTYPES)
    return [np.dtype(dtype) for dtype in subject.kit.dtypes]


class Stored(NamedTuple):
    """Arrays in a checkpoint, by leaf path."""

    path: Path
    arrays: dict[str, NDArray[Any]]

    def read(self) -> dict[str, Any]:
        with relume.open(self.path) as checkpoint:
            return {name: checkpoint.read(name) for name in self.arrays}

    def restore(self, targets: Sequence[object]) -> list[Any]:
        sources = {f"target_{index}": name for index, name in enumerate(self.arrays)}
        target = dict(zip(sources, targets, strict=True))
        return list(relume.restore(self.path, target, sources=sources).values())


def store(trial: Trial, arrays: Sequence[NDArray[Any]]) -> Stored:
    """Write arrays through the format, or through its kit if it only reads."""
    if trial.subject.declares("write"):
        state = {f"array_{index}": array for index, array in enumerate(arrays)}
        return Stored(saved(trial, state), state)
    path, names = trial.subject.kit.write(trial.path().parent, [array.copy() for array in arrays])
    require(len(set(names)) == len(arrays), "the kit must name one leaf for each array")
    trial.note = "written by its own library"
    return Stored(Path(path), dict(zip(names, arrays, strict=True)))


def store_to_last(trial: Trial, arrays: Sequence[NDArray[Any]]) -> Stored:
    """Write arrays that several examples use."""
    stored = store(trial, arrays)
    return stored._replace(path=stored.path.rename(trial.lasting_path()))


def files(path: Path) -> dict[Path, bytes]:
    found = [path] if path.is_file() else sorted(path.rglob("*"))
    return {file: file.read_bytes() for file in found if file.is_file()}


def duplicate(source: Path, destination: Path) -> Path:
    if source.is_dir():
        return shutil.copytree(source, destination, dirs_exist_ok=True)
    return shutil.copyfile(source, destination)

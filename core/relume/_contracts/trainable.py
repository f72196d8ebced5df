"""Trainable-ID validation.

The rule: a checkpoint records which of a model's leaves train, and a restore refuses a target in
which others do, unless `check_trainable=False`. A leaf's ID is its path. Its framework says whether
it trains. Where the framework does not know, the `trainable=` patterns say, and without those it
stays unknown. A leaf that is unknown on either side is not compared. Nor is one that was frozen
only by its optimizer, as `"frozen_by"` in its notes says: a model alone cannot know of that.

With `check_trainable="saved"` the target is frozen and unfrozen as it was saved, before any `Build`
is called. That is refused for a leaf whose framework cannot change whether it trains.
"""

from collections.abc import Callable, Iterable, Set
from typing import Literal, NamedTuple

from relume._data.errors import listing
from relume._data.leaf import Array, Leaf
from relume._data.patterns import Patterns

Check = bool | Literal["saved"]

_IDS_SHOWN = 200


class Change(NamedTuple):
    """A leaf that trains now and did not when it was saved, or the reverse."""

    path: str
    trains_now: bool
    set_trainable: Callable[[bool], object] | None
    """None if the change cannot be undone."""


class Trainable:
    """The `trainable=` option of one save or restore. An empty list says that nothing trains."""

    def __init__(self, patterns: Iterable[str] | None) -> None:
        self._is_given = patterns is not None
        self.patterns = Patterns("trainable", () if patterns is None else patterns)

    def of(self, path: str, by_framework: bool | None, *, in_model: bool = True) -> bool | None:
        """Say whether a leaf trains, or give None if nobody knows.

        Outside the models, as in an optimizer's state, the patterns say nothing.
        """
        if not self._is_given:
            return by_framework
        # Matching comes first, so that a pattern that agrees with the framework is no typo.
        is_named = self.patterns.match(path) is not None
        return is_named if by_framework is None and in_model else by_framework


def saved_flag(leaf: Leaf) -> bool | None:
    """Give what a target's flag is compared with."""
    return None if leaf.notes and "frozen_by" in leaf.notes else leaf.trainable


def compare(path: str, saved: bool | None, now: bool | None, array: Array) -> Change | None:
    if saved is None or now is None or saved == now:
        return None
    # Where only the patterns know, there is no flag to set.
    return Change(path, now, None if array.trainable is None else array.set_trainable)


def compare_parts(
    path: str, saved: Set[bool | None], now: bool | None, array: Array
) -> Change | None:
    """Compare a leaf that is joined from several. If only some trained, no flag can say so."""
    if now is not None and saved >= {True, False}:
        return Change(path, now, None)
    return compare(path, next((flag for flag in saved if flag is not None), None), now, array)


def undo(changes: Iterable[Change]) -> None:
    """Make the target train as it did. Only under "saved" does a restore get here with changes."""
    for change in changes:
        assert change.set_trainable
        change.set_trainable(not change.trains_now)


def problems(changes: Iterable[Change], check: Check) -> list[str]:
    """Word the changes that are refused: all that went one way in one line."""
    refused = [change for change in changes if check != "saved" or not change.set_trainable]
    headings = {
        True: "trainable now, but frozen when saved",
        False: "frozen now, but trainable when saved",
    }
    if check == "saved":
        to_resume = "check_trainable='saved' cannot change these, so freeze the same ones as before"
    elif all(change.set_trainable for change in refused):
        to_resume = "pass check_trainable='saved' to resume with the same parameters frozen"
    else:
        to_resume = "freeze the same parameters as before"
    remedy = f"{to_resume}, or pass check_trainable=False to fine-tune"
    lines = []
    for trains_now, heading in headings.items():
        if paths := [change.path for change in refused if change.trains_now == trains_now]:
            lines.append(f"{heading}: {listing(paths, _IDS_SHOWN)}; {remedy}")
    return lines

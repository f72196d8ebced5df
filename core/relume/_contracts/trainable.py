"""Trainable-ID validation.

The rule: a checkpoint records which of a model's leaves train, and a restore refuses a target in
which others do, unless `check_trainable=False`. A leaf's ID is its path. Its framework says whether
it trains. Where the framework does not know, the `trainable=` patterns say, and without those it
stays unknown. A leaf that is unknown on either side is not compared.
"""

from collections.abc import Iterable
from typing import NamedTuple

from relume._data.errors import listing
from relume._data.patterns import Patterns

_IDS_SHOWN = 200


class Change(NamedTuple):
    """A leaf that trains now and did not when it was saved, or the reverse."""

    path: str
    trains_now: bool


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


def compare(path: str, saved: bool | None, now: bool | None) -> Change | None:
    if saved is None or now is None or saved == now:
        return None
    return Change(path, now)


def problems(changes: Iterable[Change]) -> list[str]:
    """Word the changes: all that went one way in one line."""
    paths: dict[bool, list[str]] = {True: [], False: []}
    for change in changes:
        paths[change.trains_now].append(change.path)
    headings = {
        True: "trainable now, but frozen when saved",
        False: "frozen now, but trainable when saved",
    }
    remedy = "freeze the same parameters as before, or pass check_trainable=False to fine-tune"
    return [
        f"{heading}: {listing(paths[trains_now], _IDS_SHOWN)}; {remedy}"
        for trains_now, heading in headings.items()
        if paths[trains_now]
    ]

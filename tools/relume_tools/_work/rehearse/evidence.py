"""Decides which differences between surveys are lost state, and which say nothing of the run.

Two unbroken runs are the control. What differs between them, such as an ID or a time, cannot
show a bad resume. What training never changes is not its state.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TypeVar

from relume_tools._state.wording import plural
from relume_tools._work.rehearse.contents import Label
from relume_tools._work.rehearse.survey import Node, Path, differences, is_register, spell
from relume_tools._work.rehearse.values import Value, plain_value

STATE = Label("item", "")
GENERATORS = Label("item", "RNG()")
STEP = Label("item", "step()")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TIMER = re.compile(r"timers?|timings?|stopwatch|profiler|clock|elapsed|durations?|seconds|secs")
_VARIES = re.compile(
    rf"{_TIMER.pattern}|(wall|run)?times?|timestamps?|t|dt|tic|ms|sec|eta|start(ed)?|began|created"
    r"|date|at|throughput|speed|id|uuid|uid|pid|host(name)?"
)
_CACHE = re.compile(r"cache[ds]?|memo")
_T = TypeVar("_T")


@dataclass
class Take:
    """One run, as it was surveyed on its way."""

    live: dict[int, Node] = field(default_factory=dict)
    """The live objects after so many steps."""
    saved: Node = field(default_factory=Node)
    """What a save would hold at the end."""

    def values_at(self, path: Path) -> list[Value | None]:
        return [survey.value_at(path) for survey in self.live.values()]


def is_incidental(name: str, value: Value | None) -> bool:
    """Say whether a saved value that two unbroken runs have otherwise is a time or an ID."""
    kind = value.kind if value else "plain"
    return kind == "clock" or (kind == "plain" and _has_word(name, _VARIES))


def is_gradient(path: Path) -> bool:
    return path[-1].name == "grad"


def _has_word(name: str, words: re.Pattern[str]) -> bool:
    return any(words.fullmatch(word.lower()) for word in _WORD.findall(name))


@dataclass(frozen=True)
class Control:
    """Two unbroken runs, against which any other is judged."""

    first: Take
    second: Take

    def disagreement(self) -> tuple[int, dict[str, str]] | None:
        """Give the first step after which the two differ in what training works on, and how."""
        saved = [
            path
            for path in differences(self.first.saved, self.second.saved)
            if not is_incidental(spell(path), self.first.saved.value_at(path))
        ]
        for step, survey in self.first.live.items():
            other = self.second.live[step]
            paths = [
                path
                for path in differences(survey, other)
                if path[0] == STATE and self._is_trained(path, survey, other)
            ]
            if paths:
                return step, summarise(paths, survey, other, "in the other")
        if saved:
            last = max(self.first.live)
            return last, summarise(saved, self.first.saved, self.second.saved, "in the other")
        return None

    def _is_trained(self, path: Path, first: Node, second: Node) -> bool:
        value = first.value_at(path)
        if value is None or value.kind in ("plain", "clock") or second.value_at(path) is None:
            return False
        name = spell(path)
        return self._changes(path) and not (_has_word(name, _VARIES) or _has_word(name, _CACHE))

    def carried_over(self) -> list[str]:
        """Name what `step` itself holds, and so takes from one run into the next."""
        paths = differences(self.first.live[0], self.second.live[0])
        held = [path for path in paths if path[0] == STEP and self._changes(path)]
        return list(dict.fromkeys(spell(path[:2]) for path in held))

    def differing(self, take: Take, step: int) -> list[Path]:
        """Give all that a run has otherwise than the unbroken ones, which agree on it."""
        paths = differences(self.first.live[step], take.live[step])
        return [path for path in paths if self.first.values_at(path) == self.second.values_at(path)]

    def lost(self, take: Take, step: int) -> list[Path]:
        """Give those of the differences that count, even if nothing else has come of them."""
        unbroken, survey = self.first.live[step], take.live[step]
        paths = self.differing(take, step)
        if step < max(take.live):
            # What one side lacks may be made on first use. The end of the run will tell.
            paths = [path for path in paths if _is_set(path, unbroken) and _is_set(path, survey)]
        return [p for p in paths if self._changes(p) and not self._is_scratch(p, survey, step)]

    def not_restored(self, take: Take, restored_at: int) -> list[Path]:
        """Give what changed in training and did not come back, apart from a framework's own."""
        return [
            path
            for path in self.differing(take, restored_at)
            if self._changes(path)
            and not is_gradient(path)
            and all(label.kind != "internal" or is_register(label) for label in path)
        ]

    def suspects(self, take: Take, restored_at: int) -> list[Path]:
        """Give what a restore left otherwise, to explain why the run then went another way.

        The weaker kinds of evidence are given only if there is none of a stronger kind.
        """
        paths = self.differing(take, restored_at)
        unbroken, survey = self.first.live[restored_at], take.live[restored_at]
        trained = [path for path in paths if self._changes(path)]
        sure = [path for path in trained if not self._is_scratch(path, survey, restored_at)]
        lasting = [path for path in sure if self._lasts(path, take)]
        drawn = [path for path in paths if _is_set(path, unbroken) and _is_set(path, survey)]
        drawn = [path for path in drawn if path[0] != GENERATORS]
        return lasting or [*dict.fromkeys([*drawn, *sure])] or trained

    def _lasts(self, path: Path, take: Take) -> bool:
        if is_gradient(path):
            # A loop that clears them after its update has gradients only while they are pending.
            return None in self.first.values_at(path)[1:]
        end = max(take.live)
        return self.first.live[end].value_at(path) != take.live[end].value_at(path)

    def lost_from_save(self, take: Take) -> list[Path]:
        first, second = self.first.saved, self.second.saved
        return [
            path
            for path in differences(first, take.saved)
            if first.value_at(path) == second.value_at(path)
            and not is_time(spell(path), first.value_at(path))
        ]

    def _changes(self, path: Path) -> bool:
        values = set(self.first.values_at(path))
        if any(label.kind == "local" for label in path):
            # An iterator that is made anew may start from other arguments, and give the same.
            values.discard(None)
        return len(values) > 1

    def _is_scratch(self, path: Path, survey: Node, step: int) -> bool:
        ours, theirs = self.first.live[step].value_at(path), survey.value_at(path)
        is_plain = all(value is None or value.kind == "plain" for value in (ours, theirs))
        is_internal = any(label.kind == "internal" for label in path[-2:])
        # It starts again with a resumed pass. A wrong position shows in the data that follows.
        is_bookkeeping = any(label.kind == "bookkeeping" for label in path)
        return (
            (is_plain and (is_internal or is_bookkeeping))
            or is_time(spell(path), ours)
            or _has_word(spell(path), _CACHE)
        )


def is_time(name: str, value: Value | None) -> bool:
    """Two runs may read a coarse clock alike by chance, and so pass it for state."""
    kind = value.kind if value else "plain"
    return kind == "clock" or (kind == "plain" and _has_word(name, _TIMER))


def _is_set(path: Path, survey: Node) -> bool:
    return survey.value_at(path) not in (None, plain_value(None))


def summarise(paths: Iterable[Path], first: Node, second: Node, there: str) -> dict[str, str]:
    """Give a line for each attribute under which paths differ. `there` names the second survey."""
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        groups.setdefault(attribute_of(path), []).append(path)
    by_item: dict[Path, list[Path]] = {}
    for attribute in groups:
        by_item.setdefault(attribute[:2], []).append(attribute)
    lines = {}
    for attribute in in_turn(by_item.values()):
        example, *others = groups[attribute]
        how = contrast(first.value_at(example), second.value_at(example), there)
        if others:
            how = f"{plural(len(others) + 1, 'value')}, such as {spell(example)}: {how}"
        lines[spell(attribute if others else example) or "the state"] = how
    return lines


def attribute_of(path: Path) -> Path:
    """Cut a path after its last attribute, and before the inside of an iterator or a framework."""
    end = 2
    for index, label in enumerate(path):
        if label.kind in ("local", "bookkeeping", "internal") and not is_register(label):
            return path[:index]
        if label.kind != "item":
            end = index + (2 if is_register(label) else 1)
    return path[:end]


def in_turn(groups: Iterable[list[_T]]) -> Iterator[_T]:
    """Take from each group in turn, so that a large model does not fill a short list alone."""
    for turn in zip_longest(*groups):
        yield from filter(None, turn)


def contrast(first: Value | None, second: Value | None, there: str) -> str:
    if first and second and first.text == second.text:
        return f"{first.text}, with other values {there}"
    return f"{first.text if first else 'absent'}, but {second.text if second else 'absent'} {there}"

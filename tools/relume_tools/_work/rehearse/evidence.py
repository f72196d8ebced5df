"""Decides which differences between surveys are lost state, and which say nothing of the run.

Two unbroken runs are the control. What differs between them, such as an ID or a time, cannot
show a bad resume. What training never changes is not its state.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from relume_tools._state.wording import plural
from relume_tools._work.rehearse.contents import Label
from relume_tools._work.rehearse.survey import Node, Path, differences, spell
from relume_tools._work.rehearse.values import Value, plain_value

STATE = Label("item", "")
GENERATORS = Label("item", "RNG()")
STEP = Label("item", "step()")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CLOCK_OR_ID = re.compile(
    r"(wall|run)?time[rs]?|timings?|timestamps?|clock|elapsed|durations?|seconds|secs?|ms|eta"
    r"|started|began|created|date|at|throughput|speed|id|uuid|uid|pid|host(name)?"
)
_CACHE = re.compile(r"cache[ds]?|memo")


@dataclass
class Take:
    """One run, as it was surveyed on its way."""

    live: dict[int, Node] = field(default_factory=dict)
    """The live objects after so many steps."""
    saved: Node = field(default_factory=Node)
    """What a save would hold at the end."""

    def values_at(self, path: Path) -> list[Value | None]:
        return [survey.value_at(path) for survey in self.live.values()]


def is_clock_or_id(name: str) -> bool:
    """Say whether a name is that of something which no two runs have alike."""
    return any(_CLOCK_OR_ID.fullmatch(word.lower()) for word in _WORD.findall(name))


def _is_cache(name: str) -> bool:
    return any(_CACHE.fullmatch(word.lower()) for word in _WORD.findall(name))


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
            if not self._is_incidental(path, self.first.saved)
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

    def _is_incidental(self, path: Path, survey: Node) -> bool:
        value = survey.value_at(path)
        is_plain = value is None or value.kind == "plain"
        return is_plain and is_clock_or_id(spell(path))

    def _is_trained(self, path: Path, first: Node, second: Node) -> bool:
        value = first.value_at(path)
        if value is None or value.kind == "plain" or second.value_at(path) is None:
            return False
        name = spell(path)
        return self._changes(path) and not (is_clock_or_id(name) or _is_cache(name))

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

    def suspects(self, take: Take, restored_at: int) -> list[Path]:
        """Give what a restore left otherwise, to explain why the run then went another way.

        The weaker kinds of evidence are given only if there is none of a stronger kind.
        """
        paths = self.differing(take, restored_at)
        survey, end = take.live[restored_at], max(take.live)
        trained = [path for path in paths if self._changes(path)]
        sure = [path for path in trained if not self._is_scratch(path, survey, restored_at)]
        # A step overwrites the gradients of the one before, unless it accumulates them.
        lasting = [
            path
            for path in sure
            if path[-1].name != "grad"
            and self.first.live[end].value_at(path) != take.live[end].value_at(path)
        ]
        drawn = [path for path in paths if path[0] != GENERATORS and survey.value_at(path)]
        drawn = [path for path in drawn if self.first.live[restored_at].value_at(path)]
        return lasting or [*dict.fromkeys([*drawn, *sure])] or trained

    def lost_from_save(self, take: Take) -> list[Path]:
        first, second = self.first.saved, self.second.saved
        return [
            path
            for path in differences(first, take.saved)
            if first.value_at(path) == second.value_at(path)
            and not self._is_incidental(path, first)
        ]

    def _changes(self, path: Path) -> bool:
        values = set(self.first.values_at(path))
        if any(label.kind == "local" for label in path):
            # An iterator that is made anew may start from other arguments, and give the same.
            values.discard(None)
        return len(values) > 1

    def _is_scratch(self, path: Path, survey: Node, step: int) -> bool:
        ours, theirs = self.first.live[step].value_at(path), survey.value_at(path)
        if _is_cache(spell(path)):
            return True
        is_plain = all(value is None or value.kind == "plain" for value in (ours, theirs))
        is_internal = any(label.kind == "internal" for label in path[-2:])
        return is_plain and (is_internal or is_clock_or_id(path[-1].name))


def _is_set(path: Path, survey: Node) -> bool:
    return survey.value_at(path) not in (None, plain_value(None))


def summarise(paths: Iterable[Path], first: Node, second: Node, there: str) -> dict[str, str]:
    """Give a line for each attribute under which paths differ. `there` names the second survey."""
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        groups.setdefault(_attribute_of(path), []).append(path)
    lines = {}
    for attribute in _items_in_turn(groups):
        example, *others = groups[attribute]
        how = _contrast(first.value_at(example), second.value_at(example), there)
        if others:
            how = f"{plural(len(others) + 1, 'value')}, such as {spell(example)}: {how}"
        lines[spell(attribute if others else example) or "the state"] = how
    return lines


def _attribute_of(path: Path) -> Path:
    """Cut a path after its last attribute, or at the iterator or the item that it leads into."""
    kinds = [label.kind for label in path]
    if "local" in kinds:
        return path[: kinds.index("local")]
    ends = [index + 1 for index, kind in enumerate(kinds) if kind != "item"]
    return path[: max([2, *ends])]


def _items_in_turn(paths: Iterable[Path]) -> Iterator[Path]:
    """Order paths so that a large model does not push the other items out of a short list."""
    by_item: dict[Path, list[Path]] = {}
    for path in paths:
        by_item.setdefault(path[:2], []).append(path)
    for turn in zip_longest(*by_item.values()):
        yield from filter(None, turn)


def _contrast(first: Value | None, second: Value | None, there: str) -> str:
    if first and second and first.text == second.text:
        return f"{first.text}, with other values {there}"
    return f"{first.text if first else 'absent'}, but {second.text if second else 'absent'} {there}"

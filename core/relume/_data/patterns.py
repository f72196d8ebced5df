"""The globs that options take, and how they match paths."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby

from relume._data.paths import loosen, prefixes_of

_BOUNDARY = "[/.]"
_TRIED_IN_TURN = 8
"""For so few patterns, an index costs more than it saves."""

_Run = tuple[str, ...]


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a glob to an expression that matches the start of each path it covers."""
    pattern = pattern.strip("/")
    expression, has_name = "", False
    for segment in re.split(_BOUNDARY, pattern):
        if segment == "**":
            expression += f"(?:{_BOUNDARY}.*?)??" if has_name else f"(?:.*?{_BOUNDARY})??"
            continue
        name = re.escape(segment).replace(r"\*\*", ".*").replace(r"\*", "[^/.]*")
        expression += f'{_BOUNDARY}"?{name}"?' if has_name else f'"?{name}"?'
        has_name = True
    covers_all = not pattern or not has_name
    return re.compile("" if covers_all else f"{expression}(?={_BOUNDARY}|$)")


class Patterns:
    """The globs of one option. It remembers what each matched, so that a typo is an error."""

    def __init__(self, option: str, patterns: str | Iterable[str]) -> None:
        texts = [patterns] if isinstance(patterns, str) else list(dict.fromkeys(patterns))
        self.option = option
        texts.sort(key=lambda text: -len(text.replace("*", "")))
        self._compiled = {text: compile_pattern(text) for text in texts}
        self._index = _Index(texts) if len(texts) > _TRIED_IN_TURN else None
        self._matched: defaultdict[str, set[str]] = defaultdict(set)
        """The prefixes that each pattern has named. A glob may name many, so they count as one."""

    def __bool__(self) -> bool:
        return bool(self._compiled)

    def match(self, path: str) -> str | None:
        """Give the longest pattern that covers the path."""
        longest = None
        for text in self._index.candidates(path) if self._index else self._compiled:
            if found := self._compiled[text].match(path):
                self._matched[text].add("" if "*" in text else found[0])
                longest = text if longest is None else longest
        return longest

    def tail(self, pattern: str, path: str) -> str:
        """Give what follows the part of a path that one of the patterns covers."""
        found = self._compiled[pattern].match(path)
        return path[found.end() + 1 :] if found and found.end() else path

    def used(self) -> list[str]:
        return [f"{self.option}={text}" for text in self._matched]

    def problems(self, used: Iterable[str], unseen: Iterable[str] = ()) -> list[str]:
        """Name each faulty pattern, given all ranks' `used` and the subtrees still to be built."""
        if not self._compiled:
            return []
        used, problems = set(used), []
        unseen = set(map(loosen, unseen))
        above_unseen = {prefix for path in unseen for prefix in prefixes_of(path)}
        for text in self._compiled:
            stem = loosen(_fixed_prefix(text))
            may_yet_match = stem in above_unseen or not unseen.isdisjoint(prefixes_of(stem))
            if len(found := self._matched.get(text, ())) > 1:
                names = " and ".join(sorted(found))
                problems.append(f"{text!r} in {self.option}= is ambiguous: it names {names}")
            elif f"{self.option}={text}" not in used and not may_yet_match:
                problems.append(f"{text!r} in {self.option}= matches nothing; correct or remove it")
        return problems


class _Index:
    """Finds, among thousands of patterns, the few that may cover a path.

    Each is filed under a run of its segments that has no `*`, since a path that it covers must
    hold that run. So `**/layers.7.mlp.*` is tried only on paths that hold `layers`, `7`, `mlp`.
    """

    def __init__(self, texts: list[str]) -> None:
        self._texts = texts
        runs = [_plain_runs(text) for text in texts]
        frequency = Counter(run for own in runs for run in own)
        self._filed: defaultdict[_Run, list[int]] = defaultdict(list)
        for number, own in enumerate(runs):
            self._filed[min(own, key=frequency.__getitem__, default=())].append(number)
        self._lengths = {len(run) for run in self._filed}

    def candidates(self, path: str) -> list[str]:
        """Give them in the order of the texts."""
        segments = _segments(path)
        numbers = {
            number
            for length in self._lengths
            for start in range(len(segments) - length + 1)
            for number in self._filed.get(segments[start : start + length], ())
        }
        return [self._texts[number] for number in sorted(numbers)]


def _segments(path: str) -> _Run:
    return tuple(path.replace('"', "").replace(".", "/").split("/"))


def _plain_runs(pattern: str) -> list[_Run]:
    segments = _segments(pattern.strip("/")) if pattern.strip("/") else ()
    groups = groupby(segments, key=lambda segment: "*" in segment)
    return [tuple(run) for is_glob, run in groups if not is_glob]


def _fixed_prefix(pattern: str) -> str:
    """Give the whole segments that come before a pattern's first `*`."""
    if "*" not in pattern:
        return pattern
    return loosen(pattern[: pattern.index("*") + 1]).rpartition("/")[0]

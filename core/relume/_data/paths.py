"""How paths are spelt, and how patterns and prefixes match them."""

import re
from collections.abc import Hashable, Iterable

Keys = tuple[Hashable, ...]

_ORDINARY = re.compile(r"[A-Za-z_][\w.-]*|\d+\.[\w.]+", re.ASCII)
_LOOKS_LIKE_ANOTHER_TYPE = re.compile(r"|-?\d+|<.*", re.DOTALL)
_BOUNDARY = "[/.]"


def spell(keys: Iterable[Hashable]) -> str:
    """Give the text of a path. No two paths share one, and it is always safe to print.

    >>> spell(["model", "blocks.0.w", 0, "0", "a/b", None])
    'model/blocks.0.w/0/"0"/a%2Fb/<None>'
    """
    return "/".join(map(_spell_key, keys))


def join(path: str, key: Hashable) -> str:
    return f"{path}/{_spell_key(key)}" if path else _spell_key(key)


def _spell_key(key: Hashable) -> str:
    if type(key) is str:
        if _ORDINARY.fullmatch(key):
            return key
        return f'"{_escape(key)}"' if _LOOKS_LIKE_ANOTHER_TYPE.fullmatch(key) else _escape(key)
    return str(key) if type(key) is int else f"<{_escape(repr(key))}>"


def _escape(text: str) -> str:
    return "".join(
        char
        if char.isprintable() and char not in '%/*"'
        else "".join(f"%{byte:02X}" for byte in char.encode(errors="surrogatepass"))
        for char in text
    )


def loosen(path: str) -> str:
    """Drop the differences between `.` and `/`, and between the keys 0 and "0"."""
    return path.replace(".", "/").replace('"', "").strip("/")


def is_under(path: str, prefix: str) -> bool:
    """Say whether a path is the prefix or is inside it, however either is spelt."""
    return not prefix or f"{loosen(path)}/".startswith(f"{loosen(prefix)}/")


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
        texts = [patterns] if isinstance(patterns, str) else list(patterns)
        self.option = option
        texts.sort(key=lambda text: -len(text.replace("*", "")))
        self._compiled = {text: compile_pattern(text) for text in texts}
        self._matched: dict[str, set[str]] = {text: set() for text in texts}
        """The prefixes that each pattern has named. A glob may name many, so they count as one."""

    def __bool__(self) -> bool:
        return bool(self._compiled)

    def match(self, path: str) -> str | None:
        """Give the longest pattern that covers the path."""
        longest = None
        for text, expression in self._compiled.items():
            if found := expression.match(path):
                self._matched[text].add("" if "*" in text else found[0])
                longest = text if longest is None else longest
        return longest

    def used(self) -> list[str]:
        return [f"{self.option}={text}" for text, found in self._matched.items() if found]

    def problems(self, used: Iterable[str], unseen: Iterable[str] = ()) -> list[str]:
        """Name each faulty pattern, given all ranks' `used` and the subtrees still to be built."""
        used, unseen, problems = set(used), list(unseen), []
        for text, found in self._matched.items():
            stem = _fixed_prefix(text)
            if len(found) > 1:
                names = " and ".join(sorted(found))
                problems.append(f"{text!r} in {self.option}= is ambiguous: it names {names}")
            elif f"{self.option}={text}" not in used and not any(
                is_under(stem, path) or is_under(path, stem) for path in unseen
            ):
                problems.append(f"{text!r} in {self.option}= matches nothing; correct or remove it")
        return problems


def _fixed_prefix(pattern: str) -> str:
    """Give the whole segments that come before a pattern's first `*`."""
    if "*" not in pattern:
        return pattern
    return loosen(pattern[: pattern.index("*") + 1]).rpartition("/")[0]

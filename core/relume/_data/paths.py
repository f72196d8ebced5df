"""How paths are spelt, and how prefixes match them."""

import re
from collections.abc import Hashable, Iterable, Iterator

Keys = tuple[Hashable, ...]

_ORDINARY = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*|[0-9]+\.[A-Za-z0-9_.]+")
_LOOKS_LIKE_ANOTHER_TYPE = re.compile(r"|-?\d+|<.*", re.DOTALL)


def spell(keys: Iterable[Hashable]) -> str:
    """Give the text of a path. No two paths share one, and it is always safe to print.

    >>> spell(["model", "blocks.0.w", 0, "0", "a/b", None])
    'model/blocks.0.w/0/"0"/a%2Fb/<None>'
    """
    return "/".join(map(_spell_key, keys))


def join(path: str, key: Hashable) -> str:
    is_ordinary = type(key) is str and (
        (key.isidentifier() and key.isascii()) or _ORDINARY.fullmatch(key)
    )
    text = key if is_ordinary else _spell_key(key)
    return f"{path}/{text}" if path else f"{text}"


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


def prefixes_of(path: str) -> Iterator[str]:
    """Give a path and each that it is inside, down to the root's, which is empty."""
    while path:
        yield path
        path = path.rpartition("/")[0]
    yield ""

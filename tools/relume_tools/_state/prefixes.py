"""Takes the part of a tree that a user names by a prefix of its paths."""

from difflib import get_close_matches
from typing import Any

from relume import ContractError, NotFoundError
from relume.plugin import Keys, spell
from relume_tools._state.names import Segments, segments, split_name
from relume_tools._state.trees import DROP, children, flatten, rewrite


def _printed_segments(path: str) -> Segments:
    """Give the segments of a path as it is printed, where some keys are in quotes."""
    path = path.replace('"', "").strip("/")
    return segments([path]) if path else ()


def is_under(keys: Keys, prefix: str) -> bool:
    """Say whether a prefix covers a path, given as its keys are or as it is printed."""
    wanted = _printed_segments(prefix)
    depth = len(wanted)
    return wanted in (segments(keys)[:depth], _printed_segments(spell(keys))[:depth])


def only(tree: Any, prefixes: list[str]) -> Any:
    """Keep what is under these prefixes, at the paths that it has."""
    paths = [keys for keys, _ in flatten(tree)]
    for prefix in prefixes:
        if not any(is_under(keys, prefix) for keys in paths):
            raise _nothing_under(prefix, paths)

    def keep(keys: Keys, value: Any) -> Any:
        return value if any(is_under(keys, prefix) for prefix in prefixes) else DROP

    return rewrite(tree, keep)


def _nothing_under(prefix: str, paths: list[Keys]) -> NotFoundError:
    depth = len(_printed_segments(prefix))
    known = {"/".join(segments(keys)[:depth]) for keys in paths}
    nearest = get_close_matches(prefix, known, n=1)
    hint = f" (nearest: {nearest[0]!r})" if nearest else ""
    return NotFoundError(f"the checkpoint holds nothing under {prefix!r}{hint}")


def subtree(tree: Any, prefix: str) -> Any:
    """Give what is under a prefix, without the prefix.

    It may end inside a dotted key: under `net`, `{"net.w": x}` holds `{"w": x}`.
    """
    node = only(tree, [prefix])
    remaining = len(_printed_segments(prefix))
    while remaining > 0:
        parts = children(node)
        key = next(iter(parts))
        if len(parts) > 1 or len(segments([key])) > remaining:
            if any(len(segments([name])) <= remaining for name in parts):
                raise ContractError(
                    f"{prefix!r} is ambiguous: it names {', '.join(map(str, parts))}"
                )
            return {split_name(name, maxsplit=remaining)[-1]: part for name, part in parts.items()}
        node = parts[key]
        remaining -= len(segments([key]))
    return node

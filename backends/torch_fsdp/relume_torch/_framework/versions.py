"""The `_version` of each module, by which its loading code converts what an older one saved.

Each leaf notes the versions of the modules that lead to it, without the leading ones that are 1.
So they follow it into a part of the model, and from any stage of a pipeline.
"""

from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from typing import Any

from relume.plugin import Array, Fields, Leaf

Versions = Mapping[str, int]
"""By each module's prefix, which is empty or ends with a dot."""


def _prefixes(name: str) -> list[str]:
    return list(accumulate((f"{segment}." for segment in name.split(".")[:-1]), initial=""))


def note_versions(fields: Fields, versions: Versions) -> None:
    @cache
    def chain(owner: str) -> list[int]:
        """`owner` is a module's path, which is empty for the root."""
        if not owner:
            return [versions.get("", 1)]
        outer = chain(owner.rpartition(".")[0])
        return [*([] if outer == [1] else outer), versions.get(f"{owner}.", 1)]

    for name, array in fields.items():
        if isinstance(array, Array):
            array.notes = {**(array.notes or {}), "versions": chain(name.rpartition(".")[0])}


def saved_versions(saved: Mapping[Any, object]) -> Versions:
    """Give the versions that a saved model knows. Many files know none."""
    versions = {}
    for name, leaf in saved.items():
        chain = leaf.notes.get("versions") if isinstance(leaf, Leaf) and leaf.notes else None
        if isinstance(chain, list):
            for depth, prefix in enumerate(reversed(_prefixes(str(name))), start=1):
                versions[prefix] = chain[-depth] if depth <= len(chain) else 1
    return versions

"""How a library's own files hold its models, where that is not as the live model is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from relume._data.paths import Keys
from relume._formats.reshaping.source import Source
from relume._plugins.roles import Branch


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a `LayoutSpec`'s role says of one model and one file. The user's `sources` win."""

    sources: Mapping[str, Source] | Mapping[Keys, Source]
    """By the model's own names, or by the keys that lead to nested parts. Each names a `path`."""
    needless: Collection[str] = ()
    """The paths of the saved leaves that the library passes over."""
    branch: Branch | None = None
    """Stands in for the framework's description of the model, to make what no file holds."""
    warning: str | None = None
    """Given if any of the sources is used, and not overridden by the user's `sources` or `keep`."""
    objection: str | None = None
    """Refuses the restore in that same case."""

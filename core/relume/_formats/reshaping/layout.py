"""How a library's own files hold its models, where that is not as the live model is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from relume._formats.reshaping.source import Source
from relume._plugins.roles import Branch


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a `LayoutSpec`'s role says of one model and one file. The user's `sources` win."""

    sources: Mapping[str, Source]
    """By the model's own names. Each reads leaves by their `path`."""
    needless: Collection[str] = ()
    """The paths of the saved leaves that the library passes over."""
    branch: Branch | None = None
    """Stands in for the framework's description of the model, to make what no file holds."""

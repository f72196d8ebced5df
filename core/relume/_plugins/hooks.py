"""The hooks that a plugin may implement. It may leave out any hook, and any argument."""

import pluggy

from relume._data.report import Report
from relume._plugins.specs import Backend

hookimpl = pluggy.HookimplMarker("relume")
_hookspec = pluggy.HookspecMarker("relume")


@_hookspec
def relume_backend() -> Backend | None:
    """Declare the roles that this plugin offers."""


@_hookspec
def relume_save_started(path: str, rank: int) -> None:
    """A save has begun."""


@_hookspec
def relume_save_committed(path: str, rank: int, nbytes: int, seconds: float) -> None:
    """A checkpoint with so many bytes of arrays is durably in place."""


@_hookspec
def relume_save_failed(path: str, rank: int, error: BaseException) -> None:
    """A save is about to raise this error."""


@_hookspec
def relume_restore_starting(path: str, rank: int) -> None:
    """A restore is about to begin."""


@_hookspec
def relume_restore_finished(path: str, rank: int, report: Report) -> None:
    """A restore has succeeded."""

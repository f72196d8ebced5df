"""The ways in which a clause ends without a pass."""

import traceback


class Failure(Exception):
    """A backend broke a clause."""


class Difference(Failure):
    """Two things that must be equal are not."""


class CannotRun(Exception):
    """There can be no verdict, because of the request or the machine and not of the backend."""


def explain(error: BaseException) -> str:
    """Give a Failure's own words. Any other error also needs its type and its last frames."""
    if isinstance(error, Failure):
        return _for_an_author(str(error))
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-4))
    notes = "".join(f"{note}\n" for note in getattr(error, "__notes__", ()))
    return _for_an_author(f"{type(error).__name__}: {error}\n{notes}{frames}".rstrip())


def _for_an_author(text: str) -> str:
    """Reword what relume tells a user of a damaged file. Here the backend is at fault."""
    return text.replace("; use another copy", "").replace(" is damaged", " does not read back")

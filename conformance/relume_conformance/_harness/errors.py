"""The two ways in which a clause ends without a pass."""

import traceback


class Failure(Exception):
    """A backend broke a clause."""


class CannotRun(Exception):
    """There can be no verdict, because of the request or the machine and not of the backend."""


def explain(error: BaseException) -> str:
    """Give a Failure's own words. Any other error also needs its type and its last frames."""
    if isinstance(error, Failure):
        return str(error)
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-4))
    return f"{type(error).__name__}: {error}\n{frames}".rstrip()

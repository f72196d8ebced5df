"""Warnings that point at the user's own line, however deep in relume they arise."""

import inspect
import warnings

from relume._data.errors import InexactWarning


def warn(message: str, category: type[Warning] = InexactWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and _is_ours(str(frame.f_globals.get("__name__"))):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _is_ours(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("relume", "contextlib") or package.startswith("relume_")

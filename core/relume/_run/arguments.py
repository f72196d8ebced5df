"""Checks what a save is given, and copies it, so that nothing fails or changes later."""

import operator
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, SupportsIndex

from relume import _api as relume
from relume._data.values import is_plain
from relume._formats.codec import encode
from relume._formats.steps import NOTES_KEY
from relume._live.limits import Sizes
from relume._run.folder import FORMAT


def step_number(step: SupportsIndex) -> int:
    if (number := operator.index(step)) < 0:
        raise ValueError(f"a step is 0 or more, not {number}")
    return number


def require_own_format(format: str | None) -> None:
    if format not in (None, FORMAT):
        raise relume.UnsupportedError(
            f"a run can verify and prune only the default format, not {format!r}; "
            "convert the checkpoint afterwards, or use relume.save"
        )


def plain_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    own = {key: value for key, value in dict(metadata or {}).items() if key != NOTES_KEY}
    # A cycle would keep `is_plain` from ending.
    Sizes().check(own, 0, "")
    if not is_plain(own):
        raise relume.UnsupportedError(
            "metadata may hold only plain values; put arrays and other objects in the state"
        )
    encode(own)
    return deepcopy(own)


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, int | float]:
    given = {name: value for name, value in (metrics or {}).items() if value is not None}
    return {name: _metric(name, value) for name, value in given.items()}


def _metric(name: object, value: Any) -> int | float:
    try:
        if not isinstance(name, str) or isinstance(value, str | bytes):
            raise TypeError
        number = value.item() if hasattr(value, "item") else value
        return int(number) if isinstance(number, int) else float(number)
    except (TypeError, ValueError, RuntimeError) as error:
        raise relume.UnsupportedError(
            f"a metric is one number with a name, and {name!r} is a {type(value).__name__}; "
            "put anything else in metadata= or in the state"
        ) from error

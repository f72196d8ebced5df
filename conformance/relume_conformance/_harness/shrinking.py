"""The search for a smaller failing case: how long it goes on, and the steps for a fixed case."""

import time
from collections.abc import Iterator
from typing import Any

SHRINKS = 400
"""How many cases a cheap clause may try after its first failure."""
SHRINKS_IN_A_JOB = 10
"""The same where each failure ends a job, whose ranks must then start again."""
_LAST_RESORT_SECONDS = 120


class StopShrinking(BaseException):
    """Ends the search. It is no Exception, so that it passes through Hypothesis."""

    def __init__(self, remark: str = "") -> None:
        self.remark = remark
        """What the report must add to the problem."""


class Allowance:
    """How much further one search may go. It is made at the first failure, and spent case by case.

    It counts cases and not seconds, so that a busy machine reports the same case as an idle one.
    The clock is only for a backend that fails by waiting, and the report says when it stepped in.
    """

    def __init__(self, cases: int) -> None:
        self._cases_left = cases
        self._deadline = time.monotonic() + _LAST_RESORT_SECONDS

    def spend_one(self) -> None:
        self._cases_left -= 1

    def stop_if_spent(self) -> None:
        if self._cases_left < 0:
            raise StopShrinking
        if time.monotonic() > self._deadline:
            raise StopShrinking(
                f"\nshrinking was stopped after {_LAST_RESORT_SECONDS} s, "
                "so a repeat may end on another case"
            )


def smaller_cases(case: Any) -> Iterator[Any]:
    """Give a dict or a list with less in it, at any depth, but never with nothing."""
    if type(case) not in (dict, list):
        return

    def made_of(items: list[tuple[Any, Any]]) -> Any:
        return dict(items) if type(case) is dict else [value for _, value in items]

    items = list(case.items() if type(case) is dict else enumerate(case))
    if len(items) > 1:
        half = len(items) // 2
        yield made_of(items[:half])
        yield made_of(items[half:])
        for at in range(len(items)):
            yield made_of(items[:at] + items[at + 1 :])
    for at, (key, value) in enumerate(items):
        for smaller in smaller_cases(value):
            yield made_of([*items[:at], (key, smaller), *items[at + 1 :]])

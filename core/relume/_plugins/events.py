"""Keeps a faulty listener from costing a checkpoint, or from hanging a job.

pluggy calls the listeners, and stops at the first that raises. So none is allowed to raise.
"""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import pluggy

_log = logging.getLogger("relume")


def contain_failures(listener: pluggy.HookImpl, hook: str) -> None:
    """Have a listener log its errors, so that the other listeners and the operation go on."""
    function: Callable[..., Any] = listener.function

    @contextmanager
    def logging_failure() -> Iterator[None]:
        try:
            yield
        except Exception:
            _log.exception("the plugin %r failed in %s", listener.plugin_name, hook)

    def call(*arguments: object) -> None:
        with logging_failure():
            function(*arguments)

    def wrap(*arguments: object) -> Generator[None, object, object]:
        with closing(steps := _steps(function, arguments)):
            with logging_failure():
                next(steps)
            result = yield
            with logging_failure(), suppress(StopIteration):
                steps.send(result)
        return result

    is_wrapper = listener.wrapper or listener.hookwrapper
    listener.function = wrap if is_wrapper else call  # type: ignore[misc]


def _steps(
    wrapper: Callable[..., Any], arguments: tuple[object, ...]
) -> Generator[None, object, None]:
    """Put off calling a wrapper until its first step, in case it is no generator and raises."""
    yield from wrapper(*arguments)

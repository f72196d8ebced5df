"""When to save and when to stop. Both answers come from one exchange, so all ranks agree."""

import time
from numbers import Real

from relume._run.retention import require_count
from relume._run.signals import Listener
from relume.plugin import Team

_HEARD, _TIME_IS_UP = 1, 2
_SAVES_UNASKED = 2
"""A loop may save once between a signal and its first question. One that saves twice never asks."""
_questions = 0
"""How often this process has called `stop_requested`. With two runs, it need ask only one."""


class Schedule:
    """One run's clock and its ear for signals, and what it has last answered."""

    def __init__(self, every: int | None, every_seconds: float | None) -> None:
        require_count("every", every)
        is_number = isinstance(every_seconds, Real) and not isinstance(every_seconds, bool)
        if every_seconds is not None and not (is_number and every_seconds > 0):
            raise ValueError(f"every_seconds must be None or above 0, not {every_seconds!r}")
        self._every, self._every_seconds = every, every_seconds
        self.listener = Listener()
        self._questions_at_start = _questions
        self._saves_unasked = 0
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()
        self.holds_off = False
        """True after `due` has said no. A stop must wait for the next step, which will be due."""

    def due(self, step: int, team: Team) -> bool:
        has_news = self._poll(team) != 0
        is_multiple = self._every is not None and step % self._every == 0
        is_due = bool(is_multiple or has_news)
        self.holds_off = not is_due
        return is_due

    def stop_requested(self, team: Team) -> bool:
        global _questions
        _questions += 1
        return not self.holds_off and bool(self._poll(team) & _HEARD)

    def _poll(self, team: Team) -> int:
        """The one exchange behind `due` and `stop_requested`. It gives what any rank knows."""
        if not self.listener.has_started:
            self.listener.start()
        seconds = self._every_seconds
        flags = _HEARD if self.listener.heard else 0
        if seconds is not None and time.monotonic() - self._since >= seconds:
            flags |= _TIME_IS_UP
        return team._news("polling", flags)

    @property
    def is_signal_unheeded(self) -> bool:
        """Say whether this rank has had a signal, in a program that has never asked about one."""
        return self.listener.heard and _questions == self._questions_at_start

    def must_end(self, *, unheeded: bool) -> bool:
        """Count a save, given whether any rank has an unheeded signal."""
        self._saves_unasked = self._saves_unasked + 1 if unheeded else 0
        return self._saves_unasked >= _SAVES_UNASKED

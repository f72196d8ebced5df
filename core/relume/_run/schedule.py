"""When to save and when to stop. Both answers come from one exchange, so all ranks agree."""

import logging
import time
from dataclasses import dataclass, replace
from numbers import Real

from relume._run.retention import require_count
from relume._run.signals import Listener
from relume.plugin import Team

_HEARD, _TIME_IS_UP = 1, 2
_SAVES_UNASKED = 2
"""A loop may save once between a signal and its first question. One that saves twice never asks."""
_log = logging.getLogger("relume")


@dataclass
class _Questions:
    """Counts calls of `stop_requested`."""

    asked: int = 0
    answered_yes: int = 0


_of_process = _Questions()
"""With two runs, a program need ask only one."""


class Schedule:
    """One run's clock and its ear for signals, and what it has last answered."""

    def __init__(self, every: int | None, every_seconds: float | None) -> None:
        require_count("every", every)
        is_number = isinstance(every_seconds, Real) and not isinstance(every_seconds, bool)
        if every_seconds is not None and not (is_number and every_seconds > 0):
            raise ValueError(f"every_seconds must be None or above 0, not {every_seconds!r}")
        self._every, self._every_seconds = every, every_seconds
        self.is_set = every is not None or every_seconds is not None
        self.listener = Listener()
        self._noted = replace(_of_process)
        """The questions until this run's last save, and the yeses until it was made."""
        self._saves_since_signal = 0
        self._saves_since_question = 0
        self._most_between_questions = 0
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()
        self._holds_off = False
        """True after `due` has said no. A stop must wait for the next step, which will be due."""

    def due(self, step: int, team: Team) -> bool:
        has_news = self._poll(team) != 0
        is_multiple = self._every is not None and step % self._every == 0
        is_due = bool(is_multiple or has_news)
        self._holds_off = not is_due
        return is_due

    def stop_requested(self, team: Team) -> bool:
        answer = not self._holds_off and bool(self._poll(team) & _HEARD)
        _of_process.asked += 1
        _of_process.answered_yes += answer
        return answer

    def _poll(self, team: Team) -> int:
        """The one exchange behind `due` and `stop_requested`. It gives what any rank knows."""
        if not self.listener.has_started:
            self.listener.start()
        seconds = self._every_seconds
        flags = _HEARD if self.listener.heard else 0
        if seconds is not None and time.monotonic() - self._since >= seconds:
            flags |= _TIME_IS_UP
        return team._news("polling", flags)

    def count_save(self) -> bool:
        """Count a save, and say whether the program must end after it, for ignoring a signal.

        One that asks only now and then, say once an epoch, is given as long as it has taken before.
        """
        if self._noted.asked != _of_process.asked:
            self._noted.asked = _of_process.asked
            saves, self._saves_since_question = self._saves_since_question, 0
            self._most_between_questions = max(self._most_between_questions, saves)
        self._saves_since_question += 1
        if not self._is_signal_unheeded:
            return False
        self._saves_since_signal += 1
        is_overdue = self._saves_since_question > self._most_between_questions
        return is_overdue and self._saves_since_signal >= _SAVES_UNASKED

    def close(self) -> None:
        is_lost = self.listener.is_listening and self._is_signal_unheeded
        if is_lost and self._saves_since_signal < _SAVES_UNASKED:
            _log.warning("a run closes with a signal to stop that the program has not asked about")
        self.listener.stop()
        self._holds_off = False

    @property
    def _is_signal_unheeded(self) -> bool:
        return self.listener.heard and _of_process.answered_yes == self._noted.answered_yes

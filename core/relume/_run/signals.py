"""Hears the signals with which schedulers announce a preemption."""

import os
import signal
from contextlib import suppress
from typing import Any

from relume._run.workers import Shield

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_listening: list["Listener"] = []
_shield = Shield(_SIGNALS)


def _hear(number: int, frame: object) -> None:
    for listener in list(_listening):
        listener.heard, listener.number = True, number


class Listener:
    """All the listeners of a process hear a signal, in whatever order they start and stop."""

    def __init__(self) -> None:
        self.heard = False
        self.number: int = signal.SIGTERM
        """The signal that was heard last."""
        self.has_started = False
        self._earlier: dict[int, Any] = {}

    @property
    def is_listening(self) -> bool:
        return self in _listening

    def shield_workers(self) -> None:
        """Shield the workers that start from now on, even if listening begins only later."""
        _shield.holders.add(self)
        _shield.install()

    def start(self) -> None:
        if self.is_listening:
            return
        self.has_started = True
        _listening.append(self)
        # Only the main thread may set a handler.
        with suppress(ValueError):
            for number in _SIGNALS:
                if (earlier := signal.signal(number, _hear)) is not _hear:
                    self._earlier[number] = signal.SIG_DFL if earlier is None else earlier
            self.shield_workers()
            _shield.adopt_early_workers()

    def stop(self) -> None:
        _shield.holders.discard(self)
        if not self.is_listening:
            return
        if later := _listening[_listening.index(self) + 1 :]:
            later[0]._earlier = self._earlier | later[0]._earlier
        else:
            with suppress(ValueError):
                for number, earlier in self._earlier.items():
                    if signal.getsignal(number) is _hear:
                        signal.signal(number, earlier)
        self._earlier = {}
        _listening.remove(self)


def _stop_all() -> None:
    for listener in _listening[::-1]:
        listener.stop()
    _shield.holders.clear()


if hasattr(os, "register_at_fork"):
    # A forked child never asks whether to stop, so it must not swallow the signal.
    os.register_at_fork(after_in_child=_stop_all)

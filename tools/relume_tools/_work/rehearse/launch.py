"""Runs a script in its run folder, with the probe inside it, and leaves nothing behind."""

import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from relume_tools._work.rehearse import messages
from relume_tools._work.rehearse.messages import Halted, Orders, Restoring, Saved
from relume_tools._work.rehearse.processes import Family

_PROBE = "relume_tools._work.rehearse.probe"
_SECONDS_BETWEEN_LOOKS = 0.02
_LAST_OUTPUT_BYTES = 1 << 20


class Interrupted(Exception):
    """A signal ended the rehearsal. Its processes and files are gone."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@dataclass
class Launch:
    """What one start of the script did."""

    saves: list[Saved] = field(default_factory=list)
    restored: str | None = None
    """The checkpoint in the run that it restored before its first save."""
    exit_code: int | None = None
    """None if it was killed."""
    problem: str = ""
    output: list[str] = field(default_factory=list)


class Launcher:
    """Starts one command again and again. It owns all that appears in the run folder."""

    def __init__(self, run: Path, command: Sequence[str], timeout: float) -> None:
        self.run = run.resolve()
        self.series: str | None = None
        """Once it is set, only the saves of this series count."""
        self._command, self._timeout = command, timeout
        self._absent = [folder for folder in (self.run, *self.run.parents) if not folder.exists()]
        self._signal: int | None = None

    @contextmanager
    def tidying_up(self) -> Iterator[None]:
        """Leave the run as it was found. A signal is only noted, so it cuts no tidying short."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ()
        # One that is ignored, as under nohup, stays so.
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._note_signal) for number in heeded}
        try:
            yield
        finally:
            try:
                self.empty_run()
            finally:
                for number, handler in before.items():
                    signal.signal(number, handler)
        self._heed_signal()

    def empty_run(self) -> None:
        for entry in list(self.run.iterdir()) if self.run.is_dir() else [self.run]:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        for folder in self._absent:
            with suppress(OSError):  # It was never made, or now holds something of another's.
                folder.rmdir()
        if not self._absent:
            self.run.mkdir(exist_ok=True)

    def launch(self, saves: int, *, trains_on: bool = False, known: Sequence[str] = ()) -> Launch:
        """Run the script until it has made so many saves, and kill it."""
        self._heed_signal()
        with tempfile.TemporaryDirectory(prefix="relume-rehearsal-") as scratch:
            orders = Orders(
                run=str(self.run),
                outbox=scratch,
                director=os.getpid(),
                saves=saves,
                trains_on=trains_on,
                series=self.series,
                known=list(known),
            )
            plugins = filter(None, [os.environ.get("RELUME_PLUGINS"), _PROBE])
            environment = {
                messages.ORDERS: msgspec.json.encode(orders).decode(),
                "RELUME_PLUGINS": ",".join(plugins),
                "PYTHONUNBUFFERED": "1",
            }
            log = Path(scratch, "output")
            family = Family(self._command, environment, log)
            try:
                launch = self._follow(family, Path(scratch))
            finally:
                family.kill()
            launch.output = _last_lines(log)
        return launch

    def _follow(self, family: Family, outbox: Path) -> Launch:
        launch, deadline = Launch(), time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            self._heed_signal()
            # Asked first, so that all that the script sent before its end is received.
            exit_code = family.exit_code()
            for event in messages.receive(outbox):
                match event:
                    case Saved():
                        launch.saves.append(event)
                        deadline = time.monotonic() + self._timeout
                    case Restoring() if not launch.saves:
                        launch.restored = event.name
                    case Halted():
                        launch.problem = event.problem
                        return launch
            if exit_code is not None:
                launch.exit_code = exit_code
                return launch
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        launch.problem = (
            f"it saved nothing into {self.run} for {self._timeout:g} seconds; "
            "have it save more often, or raise --timeout"
        )
        return launch

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = number

    def _heed_signal(self) -> None:
        if self._signal is not None:
            raise Interrupted(self._signal)


def _last_lines(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LAST_OUTPUT_BYTES))
        return file.read().decode(errors="replace").splitlines()

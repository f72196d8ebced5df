"""Rehearses an unchanged script: once unbroken, and once with kills and restarts."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from relume_tools._state.wording import listed, plural
from relume_tools._work.rehearse import causes
from relume_tools._work.rehearse.evidence import contrast, in_turn, is_incidental, is_time
from relume_tools._work.rehearse.launch import Launch, Launcher
from relume_tools._work.rehearse.messages import STEP_NAME, Saved, series_of
from relume_tools._work.rehearse.values import Value
from relume_tools._work.rehearse.verdict import Verdict

_KILLS = 2
"""One save may fall where a window or an epoch ends, and hide a loss. Two in a row seldom do."""
_OUTPUT_LINES = 15
_WARNING = "InexactWarning: "


def rehearse_script(
    run: Path, command: Sequence[str], *, saves: int, timeout: float, tell: Callable[[str], None]
) -> Verdict:
    """Judge a script that saves into `run`, which must be empty. `tell` hears of each launch."""
    launcher = Launcher(run, command, timeout)
    rehearsal = _Rehearsal(launcher, saves, tell)
    with launcher.tidying_up():
        try:
            verdict = rehearsal.judge()
        except _Stopped as stop:
            verdict = stop.verdict
    verdict.warnings = list(rehearsal.warnings)
    return verdict


class _Stopped(Exception):
    """The rehearsal cannot go on, and this is its result."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class _Pair(NamedTuple):
    """One save of the unbroken run, with its number there, and the same after a restart."""

    number: int
    unbroken: Saved
    resumed: Saved


class _Rehearsal:
    """The launches of one rehearsal. The first is unbroken, and the others are judged by it."""

    def __init__(self, launcher: Launcher, saves: int, tell: Callable[[str], None]) -> None:
        self._launcher, self._saves, self._tell = launcher, saves, tell
        self._unbroken: list[Saved] = []
        self._idle: set[str] = set()
        self._varying: set[str] = set()
        self.warnings: dict[str, None] = {}

    def judge(self) -> Verdict:
        self._run_unbroken()
        self._tell("Running again from the start, until a SIGKILL")
        self._launcher.empty_run()
        broken = self._launch(1, trains_on=True).saves
        if broken:
            self._learn_what_varies(broken[0])
        self._require_repeated(broken, 1)
        restarts: list[str] = []
        compared: list[_Pair] = []
        last = len(self._unbroken) - 1
        while not compared or compared[-1].number < last:
            restarts.append(broken[-1].name)
            is_last = len(restarts) == min(_KILLS, last)
            resumed = self._restart(broken, is_last=is_last)
            pairs = list(self._paired(resumed, len(broken)))
            for pair in pairs:
                if lines := self._differences(pair.unbroken, pair.resumed, "after the restart"):
                    return self._inexact(pair, restarts[-1], lines)
            if all(pair.number < len(restarts) for pair in pairs):
                return self._astray(resumed, restarts)
            broken += resumed
            compared += pairs
            if is_last:
                break
        return self._beyond_checkpoints(compared, restarts)

    def _run_unbroken(self) -> None:
        self._tell(f"Running unbroken, for {plural(self._saves, 'save')}")
        launch = self._launch(self._saves)
        if launch.saves:
            series = self._launcher.series = _main_series(launch.saves)
            launch.saves = [save for save in launch.saves if series_of(save.name) == series]
        self._require_two_saves(launch)
        self._unbroken = launch.saves

    def _launch(self, saves: int, *, trains_on: bool = False) -> Launch:
        launch = self._launcher.launch(saves, trains_on=trains_on)
        self._require_sound(launch, "The script")
        return launch

    def _restart(self, before: list[Saved], *, is_last: bool) -> list[Saved]:
        self._tell(f"Restarting from {before[-1].name}")
        saves = max(1, len(self._unbroken) - len(before)) if is_last else 1
        known = [save.name for save in before] if self._has_names() else []
        launch = self._launcher.launch(saves, trains_on=not is_last, known=known)
        is_refused = any("ExistsError" in line for line in launch.output[-_OUTPUT_LINES:])
        repeats = launch.saves and not self._differences(self._unbroken[0], launch.saves[0], "")
        if launch.restored is None and (is_refused or repeats):
            summary = "The script never resumes: after a restart it trains from the beginning."
            cause = "it restores nothing from the run; call run.resume before the loop"
            raise _Stopped(Verdict("inexact", summary, causes=[cause]))
        self._require_sound(launch, f"Restarted after {before[-1].name}, the script")
        return launch.saves

    def _require_sound(self, launch: Launch, subject: str) -> None:
        warned = [line.partition(_WARNING)[2] for line in launch.output if _WARNING in line]
        self.warnings |= dict.fromkeys(warned)
        if launch.problem:
            raise _failure(f"{subject} cannot be rehearsed: {launch.problem}.", launch)
        if launch.exit_code:
            raise _failure(f"{subject} failed, with exit code {launch.exit_code}.", launch)

    def _require_two_saves(self, launch: Launch) -> None:
        run = self._launcher.run
        if not launch.saves and run.is_dir() and any(run.iterdir()):
            summary = (
                f"The script wrote into {run}, but no save was seen. It must save with this "
                "release of relume, on this machine, and keep its environment variables."
            )
        elif not launch.saves:
            summary = f"The script never saves: it ended with no checkpoint in {run}."
        elif len(launch.saves) == 1:
            summary = "The script saves only once, and a rehearsal needs a later save to compare."
        else:
            return
        raise _failure(summary, launch)

    def _has_names(self) -> bool:
        """Say whether names tell the saves apart. A script may as well overwrite one path."""
        names = [save.name for save in self._unbroken]
        return len({*names}) == len(names) or all(map(STEP_NAME.search, names))

    def _paired(self, saves: list[Saved], before: int) -> Iterator[_Pair]:
        """Give each save with its match in the unbroken run, if it has one."""
        names = [save.name for save in self._unbroken]
        for index, save in enumerate(saves, before):
            if not self._has_names():
                if index < len(names):
                    yield _Pair(index, self._unbroken[index], save)
            elif save.name in names:
                is_in_place = names[index : index + 1] == [save.name]
                number = index if is_in_place else names.index(save.name)
                yield _Pair(number, self._unbroken[number], save)

    def _learn_what_varies(self, other: Saved) -> None:
        """Compare the first saves of two runs, to learn which leaves say nothing of a resume."""
        for path, value in self._unbroken[0].values.items():
            if other.values.get(path) == value:
                continue
            # `RNG()` saves generators that a script neither seeds nor uses. If a leaf that is
            # drawn once and never changes does matter, it shows in what is trained.
            if all(save.values.get(path) == value for save in self._unbroken):
                self._idle.add(path)
            if is_incidental(path, value):
                self._varying.add(series_of(path))

    def _is_noise(self, path: str, value: Value | None) -> bool:
        is_known = path in self._idle or series_of(path) in self._varying
        return is_known or is_time(path, value)

    def _differences(self, first: Saved, second: Saved, there: str) -> dict[str, str]:
        by_item: dict[str, list[tuple[str, str]]] = {}
        for path in first.values | second.values:
            ours, theirs = first.values.get(path), second.values.get(path)
            if ours != theirs and not self._is_noise(path, ours):
                line = path, contrast(ours, theirs, there)
                by_item.setdefault(path.partition("/")[0], []).append(line)
        return dict(in_turn(by_item.values()))

    def _require_repeated(self, saves: list[Saved], count: int) -> None:
        """Stop unless these saves of an unbroken run are those of the first."""
        names = [[save.name for save in run[:count]] for run in (self._unbroken, saves)]
        for first, second in zip(self._unbroken, saves, strict=False):
            if first.name == second.name and (
                lines := self._differences(first, second, "in the other")
            ):
                summary = (
                    f"The training is not repeatable: two unbroken runs differ at {first.name}, "
                    "so a resume cannot be judged."
                )
                cause = "a generator with no seed, or an operation that is not deterministic"
                raise _Stopped(Verdict("unrepeatable", summary, _step(first), [cause], lines))
        if names[0] != names[1]:
            summary = (
                f"The saves are not repeatable: one unbroken run made {listed(names[0])}, and "
                f"another {listed(names[1]) or 'none'}. For the rehearsal, save by steps and not "
                "by time."
            )
            raise _Stopped(Verdict("unrepeatable", summary))

    def _run_control(self) -> list[Saved]:
        """Run unbroken once more, since a difference proves nothing unless two such runs agree."""
        self._tell("Running unbroken again, to see whether the training is repeatable")
        self._launcher.empty_run()
        control = self._launch(len(self._unbroken)).saves
        self._require_repeated(control, len(self._unbroken))
        return control

    def _inexact(self, pair: _Pair, restart: str, lines: dict[str, str]) -> Verdict:
        control = self._run_control()[pair.number]
        variables = causes.differing_variables(pair.unbroken, pair.resumed, control)
        found = causes.causes(pair.unbroken, variables)
        if pair.number < self._number_of(restart) and self._has_names():
            found = ["it saves an earlier step again; go on from the step that run.resume gives"]
        summary = (
            f"The script does not resume exactly: killed and restarted from {restart}, it differs "
            f"from an unbroken run at {pair.unbroken.name}."
        )
        return Verdict("inexact", summary, _step(pair.unbroken), found, lines)

    def _number_of(self, name: str) -> int:
        """Count the saves of the unbroken run, up to and with the named one."""
        return [save.name for save in self._unbroken].index(name) + 1

    def _astray(self, resumed: list[Saved], restarts: list[str]) -> Verdict:
        self._run_control()
        expected = self._unbroken[len(restarts)]
        summary = (
            f"The script does not resume exactly: killed and restarted from {restarts[-1]}, it "
            f"saves {resumed[0].name if resumed else 'nothing'}, and an unbroken run "
            f"{expected.name}."
        )
        cause = "its count of steps or epochs does not come back; go on from what run.resume gives"
        return Verdict("inexact", summary, _step(expected), [cause])

    def _beyond_checkpoints(self, compared: list[_Pair], restarts: list[str]) -> Verdict:
        """The checkpoints agree. What the script keeps beside them may still be lost."""
        restarted = f"killed and restarted from {' and '.join(restarts)}"
        notes = []
        if any(causes.needs_control(pair.unbroken, pair.resumed) for pair in compared):
            control = self._run_control()
            for number, unbroken, resumed in compared:
                variables = causes.differing_variables(unbroken, resumed, control[number])
                if lost := causes.lost_beside(variables):
                    summary = (
                        f"The script does not resume exactly: {restarted}, its checkpoints agree "
                        f"with an unbroken run, but at {unbroken.name} other state does not."
                    )
                    return Verdict("inexact", summary, _step(unbroken), lost)
                notes = causes.other_arrays(variables)
        summary = (
            f"The script resumes exactly: {restarted}, it saves the same as an unbroken run up to "
            f"{compared[-1].unbroken.name}."
        )
        return Verdict("exact", summary, notes=notes)


def _main_series(saves: list[Saved]) -> str:
    """Choose the saves to go by, if a script has others beside them, such as `best`.

    Of two that come in turn it is the later, so that no kill falls between them.
    """
    steps = [save for save in saves if STEP_NAME.search(save.name)]
    counts = Counter(series_of(save.name) for save in steps or saves)
    return max(reversed(counts), key=counts.__getitem__)


def _step(save: Saved) -> int | None:
    numbers = re.findall(r"\d+", save.name)
    return int(numbers[-1]) if numbers else None


def _failure(summary: str, launch: Launch) -> _Stopped:
    return _Stopped(Verdict("failed", summary, output=launch.output[-_OUTPUT_LINES:]))

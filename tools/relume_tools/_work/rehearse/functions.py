"""Rehearses training that is given as two functions, inside this process."""

import operator
import pathlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import relume
from relume.plugin import Team, build_fresh
from relume_tools._state.wording import listed, plural
from relume_tools._work.rehearse.evidence import (
    GENERATORS,
    STATE,
    STEP,
    Control,
    Take,
    attribute_of,
    is_gradient,
    summarise,
)
from relume_tools._work.rehearse.survey import Path, spell, survey
from relume_tools._work.rehearse.values import global_generators, saved_tree
from relume_tools._work.rehearse.verdict import Verdict

_RANK_TIMEOUT = 600


def rehearse(
    make_state: Callable[[], Any], step: Callable[[Any], Any], *, steps: int = 4
) -> Verdict:
    """Prove that a run resumes exactly. The result has `ok`, and `str()` says what went wrong.

    It checks that two unbroken runs agree. It then saves a third, restores into fresh states,
    trains on, and compares the live objects. The global generators are left as they were.

    Args:
        make_state: Builds a fresh state, as a new process would. It may hold a `Build`.
        step: Trains once, and gives the state, or None if it changed it in place.
        steps: How many steps come before the last save, and how many after it.
    """
    if operator.index(steps) < 1:
        raise ValueError(f"steps is 1 or more, not {steps}")
    with tempfile.TemporaryDirectory(prefix="relume-rehearsal-") as scratch:
        callers = _Generators(pathlib.Path(scratch, "callers"))
        try:
            return _Rehearsal(make_state, step, steps, pathlib.Path(scratch)).verdict()
        finally:
            callers.put_back()


class _Generators:
    """The global generators as they were at one moment, kept in a checkpoint."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        self.take()

    def take(self) -> None:
        relume.save(self._path, {"rng": relume.RNG()}, group=False, overwrite=True)

    def put_back(self) -> None:
        relume.restore(self._path, {"rng": relume.RNG()}, group=False)


class _Rehearsal:
    """The runs of one rehearsal. It owns their checkpoints, and gathers relume's warnings."""

    def __init__(
        self,
        make_state: Callable[[], Any],
        step: Callable[[Any], Any],
        steps: int,
        scratch: pathlib.Path,
    ) -> None:
        self._make_state, self._step = make_state, step
        # One save may fall where a window or an epoch ends, and hide a loss. Two in a row cannot.
        self._saves = [steps, steps - 1] if steps > 1 else [steps]
        self._end = 2 * steps
        self._surveyed = {0, *self._saves, steps + 1, self._end}
        self._warnings: dict[str, None] = {}
        self._team = Team(None, _RANK_TIMEOUT, "rehearse")
        self._checkpoints = pathlib.Path(self._team.exchange("folder", str(scratch), str)[0])
        self._start = _Generators(scratch / "start")

    def verdict(self) -> Verdict:
        try:
            verdict = self._judge()
        except relume.Error as error:
            verdict = Verdict("refused", f"relume refuses this state: {error}")
        verdict.warnings = list(self._warnings)
        return verdict

    def _judge(self) -> Verdict:
        control = Control(self._from_start(), self._from_start())
        may_be_warm_up = control.disagreement() is not None and not control.carried_over()
        if any(self._team.exchange("again", may_be_warm_up, bool)):
            # The first run may have imported a library, which draws or brings its own generator.
            self._start.take()
            control = Control(self._from_start(), self._from_start())
        if (failure := self._on_any_rank(_unrepeatable(control))) is not None:
            return failure
        saving = self._from_start(saves=True)
        unproven: list[Path] = []
        for saved_at in self._saves:
            resumed = self._resume(saved_at)
            failure = _inexact(control, resumed, saved_at) if isinstance(resumed, Take) else resumed
            if (failure := self._on_any_rank(failure)) is not None:
                return failure
            assert isinstance(resumed, Take)
            unproven += control.not_restored(resumed, saved_at)
        if (failure := self._on_any_rank(_disturbed(control, saving))) is not None:
            return failure
        saves = " and ".join(map(str, sorted(self._saves)))
        summary = f"The run resumes exactly: restored at step {saves}, and trained to {self._end}."
        names = listed(list(dict.fromkeys(spell(attribute_of(path)) for path in unproven)))
        notes = [f"not restored, and taken for scratch, caches or timers: {names}"] if names else []
        return Verdict("exact", summary, notes=notes)

    def _on_any_rank(self, failure: Verdict | None) -> Verdict | None:
        """Have all ranks stop together, with this rank's own failure if it has one."""
        own = None if failure is None else (failure.outcome, str(failure))
        for rank, other in enumerate(self._team.exchange("judged", own, tuple[Any, str] | None)):
            if other and failure is None:
                return Verdict(other[0], f"On rank {rank}: {other[1]}")
        return failure

    def _from_start(self, *, saves: bool = False) -> Take:
        # With the same start, runs agree even if `make_state` seeds nothing.
        self._start.put_back()
        return self._train(build_fresh(self._make_state()), 0, saves=saves)

    def _resume(self, saved_at: int) -> Take | Verdict:
        # The global generators stand where the last run left them. So, as in a new process, what
        # `make_state` draws without a seed is new, and they are not where the save found them.
        target = self._make_state()
        doing = "Restoring"
        try:
            with self._noting_warnings():
                state = relume.restore(self._checkpoints / f"step-{saved_at}", target)
                # A loader finds what it has lost only as it gives its next batch.
                doing = "Training on from"
                return self._train(state, saved_at)
        except relume.Error:
            raise
        except Exception as error:
            text = f"{doing} the save of step {saved_at} raised {type(error).__name__}: {error}"
            return Verdict("failed", text, step=saved_at)

    def _train(self, state: Any, start: int, *, saves: bool = False) -> Take:
        take = Take()
        for done in range(start, self._end + 1):
            if done > start:
                state = self._advance(state)
            if done in self._surveyed:
                take.live[done] = survey(
                    {STATE: state}, {GENERATORS: global_generators(), STEP: self._step}
                )
            if saves and done in self._saves:
                with self._noting_warnings():
                    relume.save(self._checkpoints / f"step-{done}", state)
        # Describing some objects for a save changes them, so this comes last.
        with warnings.catch_warnings(action="ignore"):
            take.saved = survey({STATE: saved_tree(state)})
        return take

    def _advance(self, state: Any) -> Any:
        result = self._step(state)
        if result is None:
            return state
        if type(result) is not type(state) and not all(
            isinstance(one, Mapping) for one in (result, state)
        ):
            raise TypeError(
                f"step gave a {type(result).__name__}, and the state is a {type(state).__name__}; "
                "have it give the new state, or None if it changes the state in place"
            )
        return result

    @contextmanager
    def _noting_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                yield
            finally:
                inexact = [one for one in caught if issubclass(one.category, relume.InexactWarning)]
                self._warnings |= dict.fromkeys(str(one.message) for one in inexact)


def _unrepeatable(control: Control) -> Verdict | None:
    if (disagreement := control.disagreement()) is None:
        return None
    step, lines = disagreement
    if held := control.carried_over():
        cause = f"one run leaves {listed(held)} changed for the next; build it in make_state"
    elif step == 0:
        cause = "make_state gives another state each time; build all anew, and seed each generator"
    else:
        cause = "a generator with no seed, the clock, or an operation that is not deterministic"
    summary = (
        f"The training is not repeatable: two unbroken runs differ after {plural(step, 'step')}, "
        "so a resume cannot be judged."
    )
    return Verdict("unrepeatable", summary, step, [cause], lines)


def _divergence(control: Control, take: Take, after: int) -> tuple[int, dict[str, str]] | None:
    """Give the first step after the given one at which a run has left the unbroken ones."""
    there = "in this run"
    for step in take.live:
        if step > after and (paths := control.lost(take, step)):
            return step, summarise(paths, control.first.live[step], take.live[step], there)
    if paths := control.lost_from_save(take):
        return max(take.live), summarise(paths, control.first.saved, take.saved, there)
    return None


def _inexact(control: Control, resumed: Take, saved_at: int) -> Verdict | None:
    if (divergence := _divergence(control, resumed, saved_at)) is None:
        return None
    step, lines = divergence
    unbroken, restored = control.first.live[saved_at], resumed.live[saved_at]
    missing = control.suspects(resumed, saved_at)
    generators = [path[1].name for path in missing if path[0] == GENERATORS]
    others = [path for path in missing if path[0] != GENERATORS]
    causes = [
        f"the global random generator of {name} did not come back; put relume.RNG() in the state"
        for name in generators
    ]
    causes += [
        f"{name} did not come back ({how})"
        for name, how in summarise(others, unbroken, restored, "after the restore").items()
    ]
    if any(map(is_gradient, others)):
        causes.insert(0, "pending gradients are lost; put relume_torch.Gradients in the state")
    summary = (
        f"The run does not resume exactly: restored at step {saved_at}, it differs from an "
        f"unbroken run by step {step}."
    )
    unseen = "state that is not in sight of the state or of step, such as a library's own"
    return Verdict("inexact", summary, step, causes or [unseen], lines)


def _disturbed(control: Control, saving: Take) -> Verdict | None:
    if (divergence := _divergence(control, saving, 0)) is None:
        return None
    step, lines = divergence
    summary = f"Saving changes the run: by step {step} it differs from one that does not save."
    return Verdict("inexact", summary, step, ["a state_dict that changes something"], lines)

"""A real run beside a plain dict, through saves, failures, damage, restarts and resumes."""

import tempfile
import warnings
from dataclasses import dataclass
from math import isnan, nan

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import relume
from run_support import DAMAGE, full_disk, leave_debris, state_of

LOSSES = st.sampled_from([0.0, 1.0, 2.0, 3.0, nan])


@dataclass
class Saved:
    value: int
    loss: float
    damage: str = ""
    skipped: bool = False
    """By the process that is running now."""
    on_record: bool = False
    """A checkpoint on disk may tell a later process that this one was skipped."""


class RunMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.saved, self.count, self.step, self.run = {}, 0, 0, None

    @initialize(
        last=st.none() | st.integers(1, 3),
        best=st.sampled_from([None, ("loss", "min", 1), ("loss", "min", 2)]),
        every=st.sampled_from([None, 4]),
    )
    def configure(self, last, best, every):
        self.options = {"keep_last": last, "keep_best": best, "keep_every": every}
        self.restart(background=True)

    @rule(background=st.booleans())
    def restart(self, background):
        self.run = relume.Run(self.folder.name, background=background, **self.options)
        for saved in self.saved.values():
            saved.skipped = False

    def attempt(self, step, loss, overwrite):
        self.count += 1
        self.run.save(step, state_of(self.count), metrics={"loss": loss}, overwrite=overwrite)
        self.run.wait()

    def is_blocked(self, step):
        return any(number >= step and not saved.skipped for number, saved in self.saved.items())

    @rule(losses=st.lists(LOSSES, min_size=1, max_size=3), stride=st.integers(1, 2))
    def train(self, losses, stride):
        for loss in losses:
            self.save(stride, loss, overwrite=False)

    @rule(stride=st.integers(-2, 2), loss=LOSSES, overwrite=st.booleans())
    def save(self, stride, loss, overwrite):
        step = max(0, self.step + stride)
        if self.is_blocked(step) and not overwrite:
            with pytest.raises(relume.ExistsError):
                self.attempt(step, loss, overwrite)
            return
        self.attempt(step, loss, overwrite)
        self.step, self.saved[step] = step, Saved(self.count, loss)
        for saved in self.saved.values():
            saved.on_record |= saved.skipped
        self.check_pruning(step)

    def check_pruning(self, newest):
        last, best, every = self.options.values()
        on_disk = {entry.step for entry in self.run.history()}
        assert on_disk <= self.saved.keys(), "debris was left"
        if not (last or best or every):
            assert on_disk == self.saved.keys()
            return

        def keepers(steps):
            scores = sorted((self.saved[step].loss, step) for step in steps if is_number(step))
            kept = {
                newest,
                *steps[-(last or 1) :],
                *(s for _, s in scores[: best[2] if best else 0]),
            }
            return kept | {step for step in self.saved if every and step % every == 0}

        def is_number(step):
            return not isnan(self.saved[step].loss)

        readable = [
            step for step in sorted(self.saved) if "manifest" not in self.saved[step].damage
        ]
        counted = [step for step in readable if not self.saved[step].skipped]
        surely_counted = [step for step in counted if not self.saved[step].on_record]
        assert keepers(counted) & keepers(surely_counted) <= on_disk
        sound = {step for step in on_disk if not self.saved[step].damage}
        assert sound <= keepers(counted) | keepers(surely_counted)
        self.saved = {step: self.saved[step] for step in on_disk}

    @rule(stride=st.integers(0, 1))
    def fail_to_save(self, stride):
        with full_disk(), pytest.raises(OSError):
            self.attempt(self.step + stride, 0.0, overwrite=True)

    @rule(stride=st.integers(1, 3))
    def get_killed_while_saving(self, stride):
        leave_debris(self.run.path(max(self.saved, default=0) + stride))
        self.restart(background=True)

    @precondition(lambda self: any(not saved.damage for saved in self.saved.values()))
    @rule(kind=st.sampled_from(sorted(DAMAGE)), age=st.sampled_from([0, 0, 1, 2]))
    def damage(self, kind, age):
        sound = sorted((s for s, saved in self.saved.items() if not saved.damage), reverse=True)
        step = sound[age % len(sound)]
        DAMAGE[kind](self.run.path(step))
        self.saved[step].damage = kind

    @rule()
    def resume(self):
        newest = max((step for step, saved in self.saved.items() if not saved.damage), default=-1)
        passed = [saved for step, saved in self.saved.items() if step > newest]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if self.saved and newest < 0:
                with pytest.raises(relume.CorruptError):
                    self.run.resume(state_of(0))
            else:
                self.step, state = self.run.resume(state_of(0))
                value = self.saved[newest].value if self.saved else 0
                assert (self.step, state["n"], {*state["w"]}) == (max(newest, 0), value, {value})
        assert sum("resume skips" in str(warning.message) for warning in caught) == len(passed)
        for saved in passed:
            saved.skipped = True

    @invariant()
    def the_steps_are_those_of_the_model(self):
        assert self.run.steps() == sorted(self.saved)

    def teardown(self):
        self.folder.cleanup()


TestRun = RunMachine.TestCase
TestRun.settings = settings(max_examples=50, stateful_step_count=25)

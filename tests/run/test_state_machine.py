"""A real run beside a plain dict, through saves, kills, damage, rewinds and a second job."""

import itertools
import os
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from functools import cache
from math import isnan, nan
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import relume
from exact_trees import files_in
from relume.plugin import Location
from run_support import DAMAGE, as_another_process, full_disk, leave_debris, state_of

LOSSES = st.sampled_from([0.0, 1.0, 2.0, 3.0, nan])


FOREIGN = -1
"""The value in each step that another tool wrote."""

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(may have diverged|is saved below|fork)"),
    pytest.mark.usefixtures("without_waiting_for_the_disk"),
]


@cache
def foreign_step():
    folder = tempfile.TemporaryDirectory()
    relume.save(f"{folder.name}/step", state_of(FOREIGN), format="orbax")
    return folder


@dataclass
class Saved:
    value: int
    loss: float
    damage: str = ""
    skipped: bool = False
    """By the process that is running now."""
    on_record: bool = False
    """A checkpoint on disk may tell a later process that this one was skipped."""
    fork: int = 0
    """Once it is abandoned, the step that the run went back to."""


def die_at(moment):
    """End this process, with no clean-up, just before one of its changes to the folder."""
    changes = itertools.count()

    def or_die(method):
        return lambda *args, **options: (
            os._exit(9) if next(changes) == moment else method(*args, **options)
        )

    for name in ("remove", "publish", "sync"):
        setattr(Location, name, or_die(getattr(Location, name)))


class RunMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.saved, self.count, self.step, self.run = {}, 0, 0, None
        self.abandoned, self.foreign, self.foreign_files = {}, set(), {}

    @initialize(
        last=st.none() | st.integers(1, 3),
        best=st.sampled_from([None, ("loss", "min", 1), ("loss", "min", 2)]),
        every=st.sampled_from([None, 4]),
        foreign=st.sampled_from([(), (), (1, 3)]),
    )
    def configure(self, last, best, every, foreign):
        for step in foreign:
            shutil.copytree(f"{foreign_step().name}/step", f"{self.folder.name}/{step}")
        self.foreign, self.foreign_files = set(foreign), files_in(self.folder.name)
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
        own = [number for number, saved in self.saved.items() if not saved.skipped]
        hidden = {number for number, saved in self.saved.items() if saved.skipped}
        return any(n >= step for n in own) or any(n > step for n in self.foreign - hidden)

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
        self.record(step, loss)

    def record(self, step, loss):
        self.step, self.saved[step] = step, Saved(self.count, loss)
        self.abandoned.pop(step, None)
        for saved in self.saved.values():
            saved.on_record |= saved.skipped
        self.check_pruning(step)

    def check_pruning(self, newest):
        last, best, every = self.options.values()
        on_disk = self.own_folders()
        assert on_disk <= self.saved.keys() | self.abandoned.keys(), "debris was left"
        assert not list(Path(self.folder.name).glob(".relume-saving-*")), "a claim was left"
        if not (last or best or every):
            assert on_disk == self.saved.keys() | self.abandoned.keys()
            return

        def keepers(steps):
            scores = sorted((self.saved[step].loss, step) for step in steps if is_number(step))
            kept = {
                newest,
                *steps[-(last or 1) :],
                *(s for _, s in scores[: best[2] if best else 0]),
            }
            if not is_number(steps[-1]):
                kept.update([step for step in steps if is_number(step)][-1:])
            return kept | {step for step in self.saved if every and step % every == 0}

        def is_number(step):
            return not isnan(self.saved[step].loss)

        readable = [
            step for step in sorted(self.saved) if "manifest" not in self.saved[step].damage
        ]
        counted = [step for step in readable if not self.saved[step].skipped]
        surely_counted = [step for step in counted if not self.saved[step].on_record]
        assert keepers(counted) & keepers(surely_counted) <= on_disk
        sound = {step for step in on_disk & self.saved.keys() if not self.saved[step].damage}
        assert sound <= keepers(counted) | keepers(surely_counted)
        for step, saved in self.abandoned.items():
            if sum(number > saved.fork for number in counted) < (last or 1):
                assert step in on_disk
            if sum(number > saved.fork for number in surely_counted) >= (last or 1):
                assert step not in on_disk
        self.keep_only(on_disk)

    def own_folders(self):
        names = os.listdir(self.folder.name)
        return {int(name[5:]) for name in names if name.startswith("step-")}

    def keep_only(self, steps):
        self.saved = {step: saved for step, saved in self.saved.items() if step in steps}
        self.abandoned = {step: saved for step, saved in self.abandoned.items() if step in steps}

    def newest(self):
        return max([*self.saved, *self.foreign], default=0)

    @rule(age=st.integers(0, 3))
    def rewind(self, age):
        readable = [step for step, saved in self.saved.items() if "manifest" not in saved.damage]
        steps = sorted({*readable, *self.foreign - self.saved.keys()}, reverse=True)
        if not steps:
            return
        self.step = steps[age % len(steps)]
        later = sorted(step for step in {*self.saved, *self.foreign} if step > self.step)
        assert self.run.rewind(self.step) == later
        for saved in self.abandoned.values():
            saved.fork = min(saved.fork, self.step)
        for step in self.saved.keys() & later:
            self.abandoned[step] = self.saved.pop(step)
            self.abandoned[step].fork = self.step
        self.foreign -= set(later)

    @precondition(lambda self: self.saved and not any(s.damage for s in self.saved.values()))
    @rule()
    def meet_a_second_job(self):
        self.resume()
        old = self.run
        self.restart(background=False)
        with as_another_process():
            self.resume()
            self.save(1, 0.0, overwrite=False)
        before = files_in(self.folder.name)
        with pytest.raises(relume.ExistsError, match="newer job"):
            old.save(self.step + 1, state_of(0))
        assert files_in(self.folder.name) == before
        self.restart(background=True)

    @precondition(lambda self: not any(saved.damage for saved in self.saved.values()))
    @rule(moment=st.integers(0, 9))
    def get_killed_at_any_change(self, moment):
        step, self.count = self.newest() + 1, self.count + 1
        if (process := os.fork()) == 0:
            try:
                die_at(moment)
                run = relume.Run(self.folder.name, background=False, **self.options)
                run.save(step, state_of(self.count), metrics={"loss": 0.0})
            finally:
                os._exit(0)
        os.waitpid(process, 0)
        self.restart(background=True)
        newest, steps = self.newest(), self.run.steps()
        if step in steps:
            self.saved[step] = Saved(self.count, 0.0)
            self.abandoned.pop(step, None)
        else:
            assert max(steps, default=0) == newest
        kept = {
            s
            for s in self.own_folders()
            if Path(self.folder.name, f"step-{s}/manifest.json").exists()
        }
        self.keep_only(kept)
        self.resume()
        self.save(1, 0.0, overwrite=False)

    @rule(stride=st.integers(0, 1))
    def fail_to_save(self, stride):
        with full_disk(), pytest.raises(OSError):
            self.attempt(self.step + stride, 0.0, overwrite=True)

    @rule(stride=st.integers(1, 3))
    def get_killed_while_saving(self, stride):
        step = max([*self.saved, *self.abandoned], default=0) + stride
        leave_debris(f"{self.folder.name}/step-{step}")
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
        values = dict.fromkeys(self.foreign - self.saved.keys(), FOREIGN)
        values |= {step: saved.value for step, saved in self.saved.items() if not saved.damage}
        newest = max(values, default=-1)
        passed = [saved for step, saved in self.saved.items() if step > newest]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if self.saved and newest < 0:
                with pytest.raises(relume.CorruptError):
                    self.run.resume(state_of(0))
            else:
                self.step, state = self.run.resume(state_of(0))
                value = values.get(newest, 0)
                assert (self.step, state["n"], {*state["w"]}) == (max(newest, 0), value, {value})
        assert sum("resume skips" in str(warning.message) for warning in caught) == len(passed)
        for saved in passed:
            saved.skipped = True

    @invariant()
    def the_steps_are_those_of_the_model(self):
        assert self.run.steps() == sorted({*self.saved, *self.foreign})

    @invariant()
    def the_other_tools_files_are_untouched(self):
        if self.foreign_files:
            assert self.foreign_files.items() <= files_in(self.folder.name).items()

    def teardown(self):
        self.folder.cleanup()


TestRun = RunMachine.TestCase
TestRun.settings = settings(max_examples=50, stateful_step_count=25)

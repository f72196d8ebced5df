"""When a step is due, and what a signal does to a loop that never asks."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import relume
from relume._run import schedule
from run_support import resumed, state_of
from thread_ranks import Job


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_multiples_are_due(folder):
    with relume.Run(folder, every=3) as run, relume.Run(folder) as plain:
        assert [step for step in range(1, 10) if run.due(step)] == [3, 6, 9]
        assert plain.due(3) is False


def test_time_counts_from_the_last_save(folder, clock):
    with relume.Run(folder, every=5, every_seconds=30) as run:
        for step in range(1, 13):
            clock.now += 10
            if run.due(step):
                run.save(step, state_of(step))
    assert run.steps() == [3, 5, 8, 10]


def test_a_signal_between_the_two_questions_waits_for_a_step_that_is_due(folder):
    with relume.Run(folder, every=100) as run:
        assert not run.due(1)
        signal.raise_signal(signal.SIGTERM)
        assert not run.stop_requested() and not run.stop_requested()
        assert run.due(2) and run.stop_requested()


def test_ranks_agree_when_only_one_has_run_out_of_time(folder):
    def work(rank, group):
        with relume.Run(folder, every_seconds=1e-9 if rank else 1e9, group=group) as run:
            return run.due(1), run.stop_requested()

    assert Job(2).run(work) == [(True, False)] * 2


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"every": 1.5}, {"every_seconds": 0}, {"every_seconds": "60"}]
)
def test_a_schedule_that_makes_no_sense_is_refused(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        relume.Run(folder, **options)


def test_a_loop_that_never_asks_commits_and_ends(folder):
    program = f"""
import signal, numpy, relume
with relume.Run({str(folder)!r}) as run:
    for step in range(1, 100):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        run.save(step, {{"w": numpy.full(100, step), "n": step}})
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=200)
    assert ended.returncode == 128 + signal.SIGTERM and b"stop_requested" in ended.stderr
    assert resumed(relume.Run(folder)) == 4


def test_a_loop_that_asks_even_one_of_its_runs_is_left_to_end_itself(folder):
    with relume.Run(folder / "a") as asked, relume.Run(folder / "b") as other:
        signal.raise_signal(signal.SIGTERM)
        for step in range(1, 5):
            other.save(step, state_of(step))
            assert asked.stop_requested()
    assert other.steps() == [1, 2, 3, 4]


def train(run, asks_after, signal_before, total=40):
    with run:
        run.stop_requested()
        for step in range(1, total):
            if step == signal_before:
                signal.raise_signal(signal.SIGTERM)
            run.save(step, {"n": step})
            if step in asks_after and run.stop_requested():
                break


@pytest.mark.parametrize("asks_after", [[], [1, 2, 3]], ids=["once", "for a while"])
def test_a_loop_that_has_stopped_asking_commits_and_ends(folder, asks_after):
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train(run := relume.Run(folder), asks_after, signal_before=5)
    assert run.latest() == 6


def test_a_loop_that_asks_once_an_epoch_is_left_to_end_itself(folder):
    train(run := relume.Run(folder), asks_after=[5, 10, 15], signal_before=6)
    assert run.latest() == 10


def test_a_program_that_was_told_may_save_as_often_as_it_likes(folder, caplog):
    with relume.Run(folder) as run:
        signal.raise_signal(signal.SIGTERM)
        assert run.stop_requested()
        for step in (1, 2, 3):
            run.save(step, {"n": step})
    assert run.steps() == [1, 2, 3] and not caplog.text


def test_a_signal_that_comes_too_late_for_two_saves_is_logged(folder, caplog):
    train(relume.Run(folder), asks_after=[], signal_before=2, total=3)
    assert "has not asked about" in caplog.text

"""Second jobs, threads, readers, kills on a tight volume, and replies that are cut short."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import relume
from relume._run.turn import Turn
from relume.plugin import Location, capture, hookimpl, register
from run_support import as_another_process, fill, full_disk, resumed, saves_held, state_of
from thread_ranks import Job


@pytest.fixture(params=["disk", "store"])
def place(request, folder):
    return folder if request.param == "disk" else f"memory:/{folder}"


def test_the_older_job_is_fenced_off_until_it_resumes(place):
    old = fill(place, [1], keep_last=1, background=False)
    with as_another_process(), relume.Run(place, keep_last=1) as new:
        resumed(new)
        new.save(2, state_of(2))
    for step in (2, 3):
        with pytest.raises(relume.ExistsError, match=r"newer job.*call resume"):
            old.save(step, state_of(step), overwrite=True)
    assert resumed(old) == 2
    old.save(3, state_of(3))
    assert Location(place).listing() == ["step-3"]


def test_the_newer_job_goes_on_although_the_older_saved_after_it_began(place):
    old, new = fill(place, [1], background=False), relume.Run(place, background=False)
    with as_another_process():
        resumed(new)
    old.save(2, state_of(2))
    with as_another_process():
        new.save(3, state_of(3))
        new.save(4, state_of(4))
    with pytest.raises(relume.ExistsError, match="newer job"):
        old.save(5, state_of(5))


@pytest.mark.parametrize("process", [as_another_process, nullcontext])
@pytest.mark.parametrize("lead", [[2], [2, 3, 4]], ids=["that step", "later ones"])
def test_the_newer_job_goes_on_although_the_older_has_saved_its_step(place, process, lead):
    old, new = (relume.Run(place, keep_last=2, background=False) for _ in range(2))
    old.save(1, state_of(1))
    with process():
        resumed(new)
    for step in lead:
        old.save(step, state_of(-step))
    with process(), pytest.warns(UserWarning, match=f"older job has saved step {lead[-1]}"):
        new.save(2, state_of(2))
    with pytest.raises(relume.ExistsError, match="newer job"):
        old.save(5, state_of(-5))
    assert resumed(relume.Run(place)) == 2
    with process():
        new.save(3, state_of(3))
        new.save(4, state_of(4))
    with pytest.raises(relume.ExistsError, match="newer job"):
        old.save(5, state_of(-5))
    assert Location(place).listing() == ["step-3", "step-4"] and resumed(relume.Run(place)) == 4


def test_a_newer_job_whose_save_fails_leaves_the_older_ones_steps(folder):
    old, new = (relume.Run(folder, keep_last=1, background=False) for _ in range(2))
    old.save(1, state_of(1))
    resumed(new)
    old.save(3, state_of(3))
    with full_disk(), pytest.warns(UserWarning, match="older job"), pytest.raises(OSError):
        new.save(2, state_of(2))
    assert resumed(relume.Run(folder)) == 3


def test_a_job_that_was_told_its_step_displaces_nothing(place):
    old, new = fill(place, [1], background=False), relume.Run(place)
    with as_another_process():
        new.resume(state_of(0), step=1)
    old.save(2, state_of(2))
    with as_another_process(), pytest.raises(relume.ExistsError, match="already holds"):
        new.save(2, state_of(0))


def test_a_reader_fences_nobody_and_runs_of_one_process_take_turns(place):
    first, second = (relume.Run(place, keep_last=2, background=False) for _ in range(2))
    resumed(first), resumed(second)
    for step in range(1, 7):
        (first if step % 2 else second).save(step, state_of(step))
        with as_another_process():
            assert resumed(relume.Run(place)) == step
            relume.Run(place, keep_last=2).prune()
    assert first.steps() == [5, 6]


def test_a_run_that_has_resumed_anothers_step_takes_over_while_it_is_open(place):
    old = fill(place, [1], background=False)
    with relume.Run(place) as new:
        resumed(new)
        new.save(2, state_of(2))
        with pytest.raises(relume.ExistsError, match="newer job"):
            old.save(3, state_of(3))
    old.save(3, state_of(3))


def test_each_thread_saves_its_own_values(folder):
    barrier = threading.Barrier(2, timeout=60)

    def save(step):
        state = {"w": np.full(1 << 20, step)}
        barrier.wait()
        run.save(step, state, overwrite=True)

    with relume.Run(folder) as run, ThreadPoolExecutor(2) as pool, pytest.warns(UserWarning):
        run.save(100, state_of(0))
        list(pool.map(save, range(10)))
    assert all({*relume.load(run.path(step))["w"][::999]} == {step} for step in range(10))


def killed_at(event, folder, step):
    """Save in a process of its own, which dies at the first removal or sync of a file."""

    def work():
        real = getattr(Location, event)

        def die(location):
            if location.name == ("manifest.json" if event == "remove" else f"step-{step}"):
                os.kill(os.getpid(), signal.SIGKILL)
            return real(location)

        setattr(Location, event, die)
        fill(folder, [step], keep_last=2)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start(), process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("event", ["sync", "remove"], ids=["before the commit", "after it"])
def test_after_a_kill_the_room_is_freed_before_the_write(folder, event):
    fill(folder, [1, 2], keep_last=2)
    killed_at(event, folder, 3)
    held = [len(list(folder.glob("*/*.safetensors")))]

    class Meter:
        @hookimpl
        def relume_save_started(self):
            held.append(len(list(folder.glob("*/*.safetensors"))))

    unregister = register("meter", Meter())
    try:
        fill(folder, [4], keep_last=2)
    finally:
        unregister()
    assert held == [3, 2] and len(os.listdir(folder)) == 2


def test_a_step_too_many_goes_before_the_write_though_no_kill_has_left_a_sign(folder):
    fill(folder, [1, 2, 3])
    run = relume.Run(folder, keep_last=2, background=False)
    resumed(run)
    with full_disk(), pytest.raises(OSError):
        run.save(4, state_of(4))
    assert run.steps() == [2, 3]


@pytest.fixture
def cut_once(monkeypatch):
    def cut(step, read=Location.read):
        def short(location, *span):
            data = read(location, *span)
            if location.path.endswith(f"step-{step}/manifest.json"):
                monkeypatch.undo()
                return data[:-9]
            return data

        monkeypatch.setattr(Location, "read", short)
        return lambda: Location.read is read

    return cut


def test_one_bad_read_neither_prunes_the_best_step_nor_skips_the_newest(place, cut_once):
    options = {"keep_last": 1, "keep_best": ("loss", "min", 1)}
    fill(place, [1, 2], [0, 5], **options)
    was_cut = cut_once(1)
    assert 1 in fill(place, [3], [5], **options).steps() and was_cut()
    assert fill(place, [4], [5], **options).steps() == [1, 4]
    was_cut = cut_once(4)
    # A store gives the length beforehand, so there a short reply is known for a failure.
    with pytest.raises(OSError) if isinstance(place, str) else nullcontext():
        assert resumed(relume.Run(place)) == 4
    assert was_cut()


@pytest.mark.parametrize("method", ["listing", "size", "read"])
@pytest.mark.parametrize(
    "look",
    [resumed, relume.Run.latest, lambda run: run.steps()[-1], lambda run: run.history()[-1].step],
    ids=["resume", "latest", "steps", "history"],
)
def test_a_reader_finds_a_step_whenever_the_trainer_prunes(folder, monkeypatch, method, look):
    trainer = fill(folder, [1], keep_last=1, background=False)
    real, calls = getattr(Location, method), []

    def then_train(location, *arguments):
        result = real(location, *arguments)
        calls.append(location)
        if len(calls) == moment:
            trainer.save(moment + 1, state_of(moment + 1))
        return result

    monkeypatch.setattr(Location, method, then_train)
    for moment in range(1, 100):
        calls.clear()
        assert look(relume.Run(folder)) in (moment, moment + 1)
        if len(calls) < moment:
            break


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"trainable": ["wieght"]}, relume.ContractError),
        ({"trainable": ["w"], "omit": ["bsae"]}, relume.ContractError),
        ({"metadata": {"generator": np.random.default_rng()}}, relume.UnsupportedError),
        ({"metadata": {"rng": relume.RNG()}}, relume.UnsupportedError),
    ],
)
def test_a_mistake_is_raised_by_the_call_that_makes_it(folder, options, error):
    with relume.Run(folder) as run, saves_held(), pytest.raises(error):
        run.save(1, state_of(1), **options)
    assert not folder.exists()


def test_a_pattern_need_match_on_only_one_rank(folder):
    def work(rank, group):
        with relume.Run(folder, group=group) as run:
            run.save(1, {f"stage{rank}": np.ones(3)}, trainable=["stage1"])
        return run.steps()

    assert Job(2).run(work) == [[1]] * 2


def test_a_captured_state_is_saved_and_stays_the_callers(folder, tmp_path):
    snapshot = capture(state_of(1))
    with relume.Run(folder) as run:
        run.save(1, snapshot)
        run.save(2, state_of(2))
    relume.save(tmp_path / "again", snapshot)
    assert relume.load(run.path(1))["w"][0] == relume.load(tmp_path / "again")["w"][0] == 1


def test_files_are_read_at_the_call_verified_at_resume_and_pruned(folder, tmp_path):
    config = tmp_path / "config.json"
    with relume.Run(folder, keep_last=2) as run:
        with pytest.raises(relume.NotFoundError):
            run.save(1, state_of(1), files={"config.json": config})
        for step in (1, 2, 3):
            config.write_text(str(step))
            with saves_held():
                run.save(step, state_of(step), files={"config.json": config})
                config.unlink()
            run.wait()
    assert sorted(file.read_text() for file in folder.glob("*/config.json")) == ["2", "3"]
    (folder / "step-3/config.json").write_text("9")
    with pytest.warns(UserWarning, match="step 3"):
        assert resumed(run) == 2


def test_a_job_that_rewinds_fences_off_the_one_on_the_abandoned_line(place):
    old = fill(place, [1, 2, 3], background=False)
    with as_another_process(), relume.Run(place) as new:
        new.rewind(1)
        new.save(resumed(new) + 1, state_of(2))
    with pytest.raises(relume.ExistsError, match="newer job"):
        old.save(4, state_of(4))


def test_threads_whose_calls_overlap_may_be_served_in_either_order(folder):
    run, waiting = fill(folder, [1]), threading.Event()

    class Three:
        """Has step 2's call begin while step 3's is under way."""

        def __index__(self):
            self.saved = pool.submit(run.save, 2, state_of(2))
            assert waiting.wait(60)
            return 3

    def enter(turn, real=Turn.__enter__):
        if threading.current_thread() is not threading.main_thread():
            waiting.set()
        real(turn)

    with run, ThreadPoolExecutor(1) as pool, mock.patch.object(Turn, "__enter__", enter):
        run.save(step := Three(), state_of(3))
        step.saved.result()
    assert [relume.load(run.path(step))["w"][0] for step in (2, 3)] == [2, 3]


def test_an_overwrite_that_ends_between_its_commit_and_placing_its_files_is_resumed(folder):
    run = relume.Run(folder, background=False)
    run.save(1, state_of(0), files={"config.json": b"old"})

    def work(replace=os.replace):
        def or_die(source, destination):
            if os.path.basename(destination) == "config.json":
                os.kill(os.getpid(), signal.SIGKILL)
            replace(source, destination)

        os.replace = or_die
        run.save(1, state_of(1), files={"config.json": b"new"}, overwrite=True)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start(), process.join()
    assert process.exitcode == -signal.SIGKILL and resumed(run) == 1
    assert relume.open(folder).files["config.json"] == b"new"

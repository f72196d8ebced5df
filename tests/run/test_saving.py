"""Saving in the background: what is copied, what is refused, and where failures go."""

import errno
import gc
import logging
import subprocess
import sys
import threading
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact, files_in
from run_support import fill, full_disk, resumed, saves_held, state_of


def test_a_save_keeps_the_values_at_the_call(folder):
    def make():
        large = np.arange(9_000_000, dtype=np.float32).reshape(3000, 3000)
        small = np.arange(6).astype(ml_dtypes.bfloat16)
        arrays = [large, large[:400, :400].T, small, small, np.array(1.5), np.zeros((0, 3))]
        return {"arrays": arrays, "seen": [1, 2]}

    state, metadata = make(), {"tags": ["a"]}
    with relume.Run(folder) as run, saves_held():
        run.save(1, state, metadata=metadata)
        assert run.steps() == []
        for array in state["arrays"]:
            array[...] = -1
        state["seen"].append(3)
        metadata["tags"].append("b")
    loaded = relume.load(run.path(1))
    assert_exact(loaded, make())
    assert loaded["arrays"][2] is loaded["arrays"][3]
    assert relume.open(run.path(1)).metadata == {"tags": ["a"]}


def test_a_save_in_flight_holds_on_to_no_live_array(folder):
    state = {"base": np.ones(5), "head": np.ones(5)}
    references = [weakref.ref(array) for array in state.values()]
    with relume.Run(folder) as run, saves_held():
        run.save(1, state, trainable=["head"], omit=["base"])
        del state
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_a_save_waits_for_the_one_in_flight(folder):
    with relume.Run(folder) as run, saves_held() as released:
        run.save(1, state_of(1))
        threading.Timer(0.05, released.set).start()
        run.save(2, state_of(2))
        assert released.is_set() and 1 in run.steps()
    assert [relume.load(run.path(step))["w"][0] for step in (1, 2)] == [1, 2]


def test_one_host_copy_serves_a_hundred_saves_and_is_then_freed(folder):
    state, size = {"w": np.zeros(1 << 17)}, 1 << 20
    fill(folder, [0])
    threads = threading.active_count()
    tracemalloc.start()
    try:
        with relume.Run(folder, keep_last=1) as run:
            for step in range(1, 101):
                run.save(step, state)
            run.wait()
            peak = tracemalloc.get_traced_memory()[1]
            run.save(101, state_of(101))
            run.wait()
            after_shrinking = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert size < peak < 1.8 * size and after_shrinking < 0.7 * size
    assert threading.active_count() <= threads


def test_a_foreground_save_is_committed_or_has_raised_when_it_returns(folder):
    run = relume.Run(folder, background=False)
    run.save(1, state_of(1))
    assert run.steps() == [1]
    with full_disk(), pytest.raises(OSError):
        run.save(2, state_of(2))


@pytest.mark.parametrize(
    "call",
    [lambda run: run.save(3, state_of(3)), relume.Run.wait, resumed, relume.Run.close],
    ids=["save", "wait", "resume", "close"],
)
def test_the_next_call_raises_a_failure_once_and_nothing_is_pruned(folder, call):
    run = fill(folder, [1], keep_last=1)
    with full_disk(), pytest.raises(OSError, match="step-2") as caught:
        run.save(2, state_of(2))
        call(run)
    assert caught.value.errno == errno.ENOSPC and resumed(run) == 1
    run.save(2, state_of(2))
    run.wait()
    assert run.steps() == [2]


def test_leaving_the_block_raises_a_failure_even_over_a_clean_exit(folder):
    with full_disk(), pytest.raises(OSError), relume.Run(folder) as run:
        run.save(1, state_of(1))
        sys.exit(0)


def test_an_error_in_the_block_carries_the_failure_with_it(folder):
    with full_disk(), pytest.raises(KeyError, match="disk full"), relume.Run(folder) as run:
        run.save(1, state_of(1))
        raise KeyError("in training")


def python(folder, program):
    start = f"import atexit, numpy, relume; run = relume.Run({str(folder)!r})\n"
    start += "state = {'w': numpy.ones(1 << 20)}\n"
    command = [sys.executable, "-c", start + program]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_saves_finish_at_exit_without_a_block(folder):
    ended = python(folder, "run.save(1, state); atexit.register(run.save, 2, state)")
    assert (ended.returncode, ended.stderr) == (0, "")
    assert [relume.load(folder / f"step-{step}")["w"].sum() for step in (1, 2)] == [1 << 20] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize(
    "program",
    [
        "run.save(1, state); del run; print('trained')",
        "import multiprocessing; context = multiprocessing.get_context('fork')\n"
        "worker = context.Process(target=run.save, args=(1, state))\n"
        "worker.start(); worker.join(); print('trained'); exit(worker.exitcode)",
    ],
    ids=["main", "forked"],
)
def test_a_failure_that_nobody_asked_about_fails_the_process(folder, program):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))\n"
    ended = python(folder, limit + program)
    assert (ended.returncode, ended.stdout) == (1, "trained\n")
    assert "File too large" in ended.stderr and "step-1" in ended.stderr


def test_a_run_saves_where_no_thread_can_start(folder, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with relume.Run(folder) as run:
        run.save(1, [np.ones(1 << 20), np.ones(1 << 20)])
    assert np.sum(relume.load(run.path(1))) == 2 << 20


@pytest.mark.filterwarnings("ignore:step . is saved below")
@pytest.mark.parametrize("step", [5, 4, 3])
def test_saving_at_or_below_a_step_needs_overwrite(folder, step):
    run = fill(folder, [3, 5])
    before = files_in(folder)
    with pytest.raises(relume.ExistsError, match="step 5"):
        run.save(step, state_of(0))
    assert files_in(folder) == before
    run.save(step, state_of(9), overwrite=True)
    run.wait()
    assert relume.load(run.path(step))["n"] == 9


def test_a_changed_base_is_refused_also_after_a_restart(folder):
    state = {"base": np.ones(9), "head": np.zeros(2)}
    options = {"trainable": ["head"], "omit": ["base"]}
    with relume.Run(folder) as run:
        run.save(1, state, **options)
        state["head"] += 1
        run.save(2, state, **options)
        state["base"][4] = 0
        for each in (run, relume.Run(folder)):
            with pytest.raises(relume.ContractError, match=r"changed.*base"):
                each.save(3, state, **options)
        run.save(3, state)
    assert run.steps() == [1, 2, 3]


def test_metrics_sit_beside_the_metadata(folder):
    metrics = {"a": np.float32(0.5), "b": np.array(2), "c": ml_dtypes.bfloat16(3), "d": None}
    with relume.Run(folder) as run:
        run.save(np.int64(1), state_of(1), metrics=metrics, metadata={"metrics": "mine"})
    assert relume.open(run.path(1)).metadata["metrics"] == "mine"
    assert_exact(run.history()[0].metrics, {"a": 0.5, "b": 2, "c": 3.0})


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"metrics": {"loss": np.ones(2)}}, relume.UnsupportedError),
        ({"metrics": {"loss": "0.5"}}, relume.UnsupportedError),
        ({"metadata": {"w": np.ones(2)}}, relume.UnsupportedError),
        ({"format": "pickle"}, relume.UnsupportedError),
        ({"state": object()}, relume.UnsupportedError),
        ({"step": -1}, ValueError),
        ({"step": 1.5}, TypeError),
    ],
)
def test_bad_arguments_are_refused_at_the_call(folder, options, error):
    with pytest.raises(error):
        relume.Run(folder).save(**{"step": 1, "state": state_of(1)} | options)
    assert not folder.exists()


def test_each_save_and_restore_logs_one_line(folder, caplog):
    with caplog.at_level(logging.INFO, "relume"):
        fill(folder, [120]).resume(state_of(0), keep=["n"])
    saved, restored = caplog.messages
    assert "step-120: 0.0 MB in" in saved and "step-120" in restored and "kept: n" in restored

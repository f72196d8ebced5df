"""Preemption in one process."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import relume
from run_support import fill, resumed

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1 and fork")


@pytest.fixture(params=["SIGTERM", "SIGUSR1"])
def number(request):
    """A signal that has an earlier handler, which must be back and uncalled at the end."""
    number, calls = getattr(signal, request.param), []

    def earlier(*arguments):
        calls.append(arguments)

    original = signal.signal(number, earlier)
    yield number
    assert signal.signal(number, original) is earlier and not calls


def test_a_signal_turns_the_answer_true(folder, number):
    with relume.Run(folder) as run:
        assert run.stop_requested() is False
        signal.raise_signal(number)
        assert run.stop_requested() is True and run.stop_requested()
    assert run.stop_requested()


def test_without_a_block_a_run_listens_once_it_is_asked(folder, number):
    earlier, run = signal.getsignal(number), relume.Run(folder)
    assert signal.getsignal(number) is earlier and not run.stop_requested()
    signal.raise_signal(number)
    assert run.stop_requested()
    run.close()


def test_runs_may_overlap_in_any_order(folder, number):
    first, second = relume.Run(folder).__enter__(), relume.Run(folder).__enter__()
    with relume.Run(folder) as third:
        first.close()
        signal.raise_signal(number)
        assert second.stop_requested() and third.stop_requested()
    second.close()


def test_a_run_works_outside_the_main_thread(folder, number):
    def work():
        with fill(folder, [1]) as run:
            return resumed(run), run.stop_requested()

    with ThreadPoolExecutor() as pool:
        assert pool.submit(work).result() == (1, False)


def test_a_forked_worker_can_be_terminated_and_sigusr1_is_not_needed(folder):
    program = f"""
import multiprocessing, signal, time
del signal.SIGUSR1
import relume
context = multiprocessing.get_context("fork")
with relume.Run({str(folder)!r}) as run:
    started = context.Event()
    worker = context.Process(target=lambda: (started.set(), time.sleep(60)))
    worker.start(), started.wait(), worker.terminate(), worker.join()
    assert worker.exitcode == -signal.SIGTERM and not run.stop_requested()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)

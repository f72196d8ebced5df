"""A save leaves the rest of the process as it was: its exit, its children and its Ctrl-C."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import relume
from clean_process import in_clean_process

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")

FAILING = """
import atexit, multiprocessing, os, threading, time
def fail():
    import relume
    os.makedirs("run")
    run = relume.Run("run")
    relume.plugin.Location.make_folder = lambda self: 1 / 0
    run.save(1, {"step": 1})
"""


def ending(folder, program):
    command = [sys.executable, "-c", FAILING + program]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert ended.returncode == 1 and "failure of the background save" in ended.stderr, ended.stderr
    return ended.stdout.split()


def test_a_failure_at_exit_lets_other_hooks_run_once_and_files_be_flushed(tmp_path):
    program = """
atexit.register(print, "earlier")
fail()
atexit.register(print, "later")
log = open("log", "w")
log.write("buffered")
del fail
"""
    assert ending(tmp_path, program) == ["later", "earlier"]
    assert (tmp_path / "log").read_text() == "buffered"


def test_a_failure_in_the_very_last_hook_still_sets_the_status(tmp_path):
    assert ending(tmp_path, "atexit.register(fail)\nimport relume.plugin") == []


def test_a_failure_at_the_end_of_a_forked_worker_lets_its_threads_finish(tmp_path):
    program = """
def work():
    fail()
    threading.Thread(target=lambda: (threading.main_thread().join(), print("finished"))).start()
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start(), worker.join(), exit(worker.exitcode)
"""
    assert ending(tmp_path, program) == ["finished"]


class Forking:
    """Forks whenever it is saved or loaded, as a loader does that starts its workers."""

    def __init__(self):
        self.collects = []

    def fork(self):
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        self.collects.append(bool(os.waitpid(child, 0)[1]))

    def state_dict(self):
        self.fork()
        with ThreadPoolExecutor() as pool:
            pool.submit(self.fork).result()
        return {}

    def load_state_dict(self, state):
        self.fork()


def collectors_of_children(path):
    found = []
    for switch in (gc.enable, gc.disable):
        switch()
        relume.save(path, state := {"loader": Forking()}, overwrite=True)
        relume.restore(path, state)
        found.append(set(state["loader"].collects))
    return found


def test_a_child_that_is_forked_in_a_save_or_a_restore_has_the_programs_collector(path):
    assert in_clean_process(collectors_of_children, path) == [{True}, {False}]


@pytest.mark.parametrize("has_begun", [False, True])
def test_ctrl_c_as_the_thread_starts_leaves_a_run_that_closes(folder, monkeypatch, has_begun):
    def start(thread, plain_start=threading.Thread.start):
        if has_begun or thread.name != "relume-save":
            plain_start(thread)
        if thread.name == "relume-save":
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt), relume.Run(folder) as run:
        run.save(1, {"step": 1})
    assert run.steps() == [1]

"""Bit flips, kills, full disks, races, forks and Ctrl-C, in real processes."""

import errno
import os
import pickle
import resource
import signal
import threading
from collections import Counter

import numpy as np
import pytest

import relume
from clean_process import in_clean_process
from exact_trees import files_in
from fault_trials import Relume, identify, make_state, processes
from fault_trials.operations import intercepted
from relume.plugin import Array


class BarePickle:
    """A tool with no defences, which the trials must catch out."""

    refusal = Exception

    def save(self, path, state, overwrite=True):
        with open(path, "wb") as file:
            pickle.dump(state, file)

    def load(self, path, like):
        return pickle.loads(path.read_bytes())


class Held(Array):
    """An array of three windows that calls `midway` when a save asks for a part after the first."""

    def __init__(self, midway):
        super().__init__((3 << 20,), np.dtype("f4"))
        self._midway, self._once = midway, threading.Lock()

    def get(self, box):
        if box.offset[0] and self._once.acquire(blocking=False):
            self._midway()
        return np.ones(box.shape, "f4")


def full_disk(path):
    relume.save(path, {"step": 1})
    before = files_in(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    codes = []
    for nbytes in (200_000, 10_000_000):
        with pytest.raises(OSError) as caught:
            relume.save(path, make_state(0, nbytes), overwrite=True)
        codes.append(caught.value.errno)
    return codes, files_in(path) == before


def ctrl_c(path):
    relume.save(path, {"step": 1})
    before = files_in(path), threading.active_count(), os.listdir("/dev/fd")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        relume.save(path, Held(lambda: os.kill(os.getpid(), signal.SIGINT)), overwrite=True)
    return (files_in(path), threading.active_count(), os.listdir("/dev/fd")) == before


def kill_midway(path):
    relume.save(path, {"step": 1})
    dying = Held(lambda: os.kill(os.getpid(), signal.SIGKILL))
    processes.in_child(lambda: relume.save(path, dying, overwrite=True))
    survivor, debris = relume.load(path), len(os.listdir(path)) - 1
    relume.save(path, {"step": 2}, overwrite=True)
    return survivor, debris, os.listdir(path)


def fork_midway(path):
    """Fork while another thread is saving, as a data loader may, and use relume in the child."""
    states, other = {"whole": make_state(0, 6 << 20)}, path.with_name("of-the-child")
    reached, forked = threading.Event(), threading.Event()
    held = Held(lambda: reached.set() or forked.wait())
    saving = threading.Thread(target=relume.save, args=(path, held))
    saving.start()
    reached.wait()
    found = processes.in_child(
        lambda: relume.save(other, states["whole"]) or identify(Relume(), other, states)
    )
    forked.set()
    saving.join()
    checkpoint = relume.open(path)
    return found, processes.in_child(checkpoint.verify), bool(checkpoint.read().all())


def fork_while_listing(path):
    """Fork while another thread waits for a slow file system. The child must inherit no lock."""
    relume.save(path, {"step": 1})
    reached, forked, parent = threading.Event(), threading.Event(), os.getpid()

    def around(operation, perform):
        if operation.name == "listdir" and os.getpid() == parent:
            reached.set()
            forked.wait()
        return perform()

    def load_or_die():
        signal.alarm(30)
        return relume.load(path)

    with intercepted(path, around):
        threading.Thread(target=relume.open, args=(path,), daemon=True).start()
        reached.wait()
        return processes.in_child(load_or_die)


def run_everything(folder):
    # One save here imports all that the forked trials need.
    relume.save(folder / "warm-up", make_state(0, 64))
    trials = {"bit_flips": 60, "kills": 8, "full_disks": 4, "races": 3}
    results = {
        name: getattr(processes, name)(Relume(), folder / name, n) for name, n in trials.items()
    }
    for name in ("bit_flips", "full_disks"):
        results["bare", name] = getattr(processes, name)(BarePickle(), folder / "bare", 3)
    for scene in (full_disk, ctrl_c, kill_midway, fork_midway, fork_while_listing):
        results[scene.__name__] = processes.in_child(scene, folder / scene.__name__)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return in_clean_process(run_everything, tmp_path_factory.mktemp("processes"))


def test_every_flipped_bit_is_refused(results):
    assert results["bit_flips"] == Counter(refused=60)


@pytest.mark.parametrize(("trial", "count"), [("kills", 8), ("full_disks", 4), ("races", 3)])
def test_what_was_committed_survives(results, trial, count):
    assert results[trial] == Counter(whole=count)


def test_the_trials_catch_a_tool_with_no_defences(results):
    assert results["bare", "bit_flips"]["wrong"]
    assert results["bare", "full_disks"] == Counter(lost=3)


def test_a_full_disk_is_an_oserror_with_its_cause_and_changes_nothing(results):
    assert results["full_disk"] == ([errno.EFBIG] * 2, True)


def test_ctrl_c_leaves_the_old_checkpoint_and_no_file_thread_or_descriptor(results):
    assert results["ctrl_c"] is True


def test_the_debris_of_a_killed_save_goes_with_the_next(results):
    survivor, debris, afterwards = results["kill_midway"]
    assert survivor == {"step": 1} and debris and afterwards == ["manifest.json"]


def test_a_forked_child_can_save_and_read_and_does_not_disturb_its_parent(results):
    assert results["fork_midway"] == ("whole", True, True)
    assert results["fork_while_listing"] == {"step": 1}

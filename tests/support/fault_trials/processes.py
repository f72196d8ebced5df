"""Trials in real processes, which suit any tool. Call them from a process that is safe to fork."""

import os
import random
import resource
import shutil
import signal
import time
from collections import Counter
from contextlib import contextmanager
from itertools import count
from multiprocessing import Pipe

from exact_trees import flip_bit
from fault_trials import identify, make_state, verdict


@contextmanager
def child(work, seconds=120):
    """Fork, call `work(pipe)`, and give the parent's end. The child is killed on leaving."""
    ours, theirs = Pipe()
    if not (pid := os.fork()):
        try:
            ours.close()
            signal.alarm(seconds)
            work(theirs)
        finally:
            os._exit(0)
    theirs.close()
    try:
        yield ours
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def in_child(function, *arguments):
    """Give a call's result from a process of its own, so that the tool may crash."""
    with child(lambda pipe: pipe.send(function(*arguments))) as pipe:
        try:
            return pipe.recv()
        except EOFError:
            return "crashed"


def _try_save(tool, path, state, overwrite=True):
    try:
        tool.save(path, state, overwrite)
    except BaseException as error:
        return type(error).__name__
    return "saved"


def _fresh(tool, folder, state=None):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if state and (outcome := in_child(_try_save, tool, folder / "checkpoint", state)) != "saved":
        raise RuntimeError(f"a save with no fault gave {outcome}")
    return folder / "checkpoint"


def bit_flips(tool, folder, trials):
    """Flip one bit: by turns in the largest file, in its first 512 bytes, and in the other files.

    For a tool that writes one file, its last 512 bytes stand for the other files.
    """
    states, chance, outcomes = {"harmless": make_state(0, 1 << 20)}, random.Random(0), Counter()
    path = _fresh(tool, folder, states["harmless"])
    if in_child(identify, tool, path, states) != "harmless":
        raise RuntimeError("a checkpoint with no fault did not load")
    files = [(f, range(f.stat().st_size)) for f in sorted(folder.rglob("*")) if f.is_file()]
    *others, (largest, data) = sorted(files, key=lambda file: len(file[1]))
    regions = [[(largest, data)], [(largest, data[:512])], others or [(largest, data[-512:])]]
    for trial in range(trials):
        region = regions[trial % 3]
        [(file, positions)] = chance.choices(region, [len(span) for _, span in region])
        position, bit = chance.choice(positions), chance.randrange(8)
        flip_bit(file, position, bit)
        outcomes[in_child(identify, tool, path, states)] += 1
        flip_bit(file, position, bit)
    return outcomes


def kills(tool, folder, trials):
    """SIGKILL a process that overwrites one path again and again, at a random moment."""
    states, chance = {n: make_state(n, 6 << 20) for n in range(3)}, random.Random(0)
    outcomes, path = Counter(), _fresh(tool, folder)

    def keep_saving(pipe):
        for n in count():
            began = time.perf_counter()
            tool.save(path, states[n % 3])
            pipe.send((n, time.perf_counter() - began))

    for _ in range(trials):
        _fresh(tool, folder)
        with child(keep_saving) as pipe:
            # The first save warms the tool up, and the second shows how long one takes.
            _, (committed, seconds) = pipe.recv(), pipe.recv()
            time.sleep(chance.uniform(0, seconds))
        while pipe.poll():
            try:
                committed, _ = pipe.recv()
            except EOFError:
                break
        found = in_child(identify, tool, path, states)
        outcomes[verdict(found, {committed % 3, (committed + 1) % 3})] += 1
    return outcomes


def full_disks(tool, folder, trials):
    """Overwrite under a limit on the size of a file, so that the kernel fails a write partway."""
    states = {"old": make_state(0, 1 << 20), "new": make_state(1, 1 << 20)}
    chance, outcomes = random.Random(0), Counter()

    def save_within(limit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        return _try_save(tool, path, states["new"])

    for _ in range(trials):
        path = _fresh(tool, folder, states["old"])
        saved = in_child(save_within, chance.randrange(1, 1 << 19)) == "saved"
        found = in_child(identify, tool, path, states)
        outcomes[verdict(found, {"new" if saved else "old"})] += 1
    return outcomes


def races(tool, folder, trials):
    """Let two processes overwrite one path at once. The save of one that succeeds must be there."""
    states = {name: make_state(seed, 6 << 20) for seed, name in enumerate(["old", "a", "b"])}
    chance, outcomes = random.Random(0), Counter()

    def writer(name, warm_up):
        def work(pipe):
            tool.save(warm_up, states["old"])
            began = time.perf_counter()
            tool.save(warm_up, states["old"])
            pipe.send(time.perf_counter() - began)
            time.sleep(pipe.recv())
            pipe.send(_try_save(tool, path, states[name]))

        return work

    for _ in range(trials):
        path = _fresh(tool, folder)
        with child(writer("a", path)) as a, child(writer("b", folder / "warm-up")) as b:
            seconds = min(a.recv(), b.recv())
            for pipe in (a, b):
                pipe.send(chance.uniform(0, seconds))
            saved = {name for name, pipe in (("a", a), ("b", b)) if pipe.recv() == "saved"}
        outcomes[verdict(in_child(identify, tool, path, states), saved or {"old"})] += 1
    return outcomes

"""Small states for runs, and ways to hold up, break and litter their saves."""

import errno
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import relume
from exact_trees import data_files, flip_bit
from relume.plugin import hookimpl, register
from relume_safetensors._formats.relume.disk import DiskSink


def state_of(value):
    return {"w": np.full(100, value), "n": value}


def fill(folder, steps, losses=None, **options):
    """Save `state_of(step)` for each step, and give the closed run."""
    with relume.Run(folder, **options) as run:
        for index, step in enumerate(steps):
            run.save(step, state_of(step), metrics=losses and {"loss": losses[index]})
    return run


def resumed(run):
    """Give the step that a run resumes from, having checked that the state is that step's."""
    step, state = run.resume(state_of(0))
    assert state["n"] == step and (state["w"] == step).all()
    return step


def _manifest(checkpoint):
    return Path(checkpoint, "manifest.json")


DAMAGE = {
    "flipped data": lambda checkpoint: flip_bit(data_files(checkpoint)[0], -1),
    "short data": lambda checkpoint: data_files(checkpoint)[0].write_bytes(b"short"),
    "missing data": lambda checkpoint: data_files(checkpoint)[0].unlink(),
    "flipped manifest": lambda checkpoint: flip_bit(_manifest(checkpoint), -9),
    "empty manifest": lambda checkpoint: _manifest(checkpoint).write_bytes(b""),
}


def make_future(checkpoint):
    manifest = _manifest(checkpoint)
    manifest.write_bytes(manifest.read_bytes().replace(b'"version": 1', b'"version": 2', 1))


def leave_debris(checkpoint):
    """Leave what a killed save does."""
    Path(checkpoint).mkdir(parents=True, exist_ok=True)
    for suffix in (".pending", "-00000.safetensors"):
        Path(checkpoint, f"relume-{'d' * 16}{suffix}").write_bytes(b"partial")


def full_disk():
    return mock.patch.object(DiskSink, "write", side_effect=OSError(errno.ENOSPC, "disk full"))


@contextmanager
def saves_held():
    """Keep each save from starting to write until the event that this gives is set."""
    released = threading.Event()

    class Gate:
        @hookimpl
        def relume_save_started(self):
            released.wait(120)

    unregister = register("gate", Gate())
    try:
        yield released
    finally:
        released.set()
        unregister()


def as_another_process(name="b0b"):
    """Have runs take this process for another, for as long as the block lasts."""
    return mock.patch("relume._run.fence._process", return_value=name)


def adapted(step, base=0):
    """Give a state of 1 MB, of which only the adapter and the count depend on the step."""
    random = np.random.default_rng(base)
    frozen = {f"w{i}": random.random(32_768) for i in range(4)}
    return {"base": frozen, "adapter": np.full(1280, float(step)), "step": np.array(step)}


def inodes(checkpoint):
    return {file.stat().st_ino for file in data_files(checkpoint)}


def space(folder):
    """Count the bytes under a folder, and those of a file with several names once."""
    files = [file.stat() for file in Path(folder).rglob("*") if file.is_file()]
    return sum({status.st_ino: status.st_size for status in files}.values())

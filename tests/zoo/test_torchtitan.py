"""torchtitan's own containers, loader and checkpointer, around a small sharded model."""

import runpy
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

import relume
from killed_runs import after_kills, die, launch
from relume_integrations.torchtitan import from_dcp
from torch_support import bits

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchtitan_training.py"


def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def end_of(states):
    return bits([states[name] for name in ("model", "optimizer", "lr_scheduler")])


def stock(folder, stop_at):
    theirs = example().checkpointer(folder, 0)
    for step in example().steps(theirs.states):
        if step == stop_at:
            return theirs.save(step)
    return end_of(theirs.states)


def ours(folder, kill_at):
    warnings.simplefilter("error", relume.InexactWarning)
    states = example().checkpointer(folder, 1).states
    with relume.Run(folder / "checkpoint") as run:
        start, _ = run.resume(states, sources=from_dcp)
        for step in example().steps(states):
            run.save(step, states)
            if step == kill_at:
                run.wait()
                die()
    return start, end_of(states)


def as_in_the_example(folder):
    return end_of(example().train(folder))


@pytest.mark.parametrize("size", [1, 2])
def test_a_job_moves_over_from_dcp_and_is_killed_twice(path, size):
    unbroken = launch(size, stock, path, None)
    assert launch(size, stock, path, 2) == [True] * size
    assert after_kills(size, ours, path, [4, 5]) == [(5, end) for end in unbroken]
    assert [*relume.open(path / "checkpoint").read("model")][:2] == ["layer0.weight", "layer0.bias"]


def test_the_example_takes_over_a_dcp_folder(path):
    launch(1, stock, path, 2)
    assert launch(1, as_in_the_example, path) == launch(1, stock, path, None)
    assert relume.Run(path / "checkpoint").latest() == 8

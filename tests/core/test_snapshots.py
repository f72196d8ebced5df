"""A snapshot stands for the state that it was captured from."""

import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from relume.plugin import capture
from toy_framework import Stateful

pytestmark = pytest.mark.filterwarnings("error")


def make(fill):
    w = np.full(2, fill)
    return {"w": w, "tied": w, "base": np.ones(2), "own": relume.PerRank(fill), "step": fill}


def test_it_may_stand_inside_a_state(path, tmp_path):
    snapshot = capture(make(3), trainable=["w", "tied"], omit=["base"])
    relume.save(path, {"inner": snapshot})
    leaves = relume.open(path).leaves
    assert leaves["inner/tied"].tied_to == "inner/w" and leaves["inner/base"].omitted
    assert_exact(relume.restore(path, {"inner": make(0)})["inner"], make(3))
    relume.save(tmp_path / "again", snapshot)
    assert_exact(relume.restore(tmp_path / "again", make(0)), make(3))


def test_the_options_of_a_save_apply_to_it(path):
    snapshot = capture(make(3) | {"data": Stateful({"order": np.arange(2)})})
    relume.save(path, snapshot, trainable=["w", "tied"], omit=[""])
    leaves = relume.open(path).leaves
    assert [name for name, leaf in leaves.items() if leaf.omitted] == ["base"]
    assert not any(leaf.omitted for leaf in snapshot.record.leaves.values())


def test_a_run_saves_it_and_leaves_it_as_it_was(path):
    snapshot = capture(make(3))
    with relume.Run(path) as run:
        run.save(1, snapshot)
        run.save(2, make(4))
        run.save(3, snapshot)
    assert_exact(relume.Run(path).resume(make(0))[1], make(3))


def test_a_build_may_close_its_view(path):
    def build(state, saved):
        with saved:
            return np.zeros(saved.read().shape)

    relume.save(path, {"a": np.ones(2), "b": np.ones(3)})
    state = relume.restore(path, {"a": relume.Build(build), "b": relume.Build(build)})
    assert state["a"].all() and state["b"].all()


@pytest.mark.parametrize("through", ["save", "run", "capture"])
def test_the_warning_of_an_idle_omit_points_at_the_caller(path, through):
    options = {"trainable": ["w", "tied"], "omit": ["w"]}
    with pytest.warns(UserWarning, match="leaves out nothing") as told:
        if through == "save":
            relume.save(path, make(1), **options)
        elif through == "capture":
            capture(make(1), **options)
        else:
            with relume.Run(path) as run:
                run.save(1, make(1), **options)
    assert [warning.filename for warning in told] == [__file__]

"""Views of one memory are restored only if they agree on it."""

import numpy as np
import pytest

import relume

VIEWS = {
    "transposed": lambda w: w.T,
    "a row": lambda w: w[1],
    "reversed": lambda w: w[::-1, ::-2],
    "flat": lambda w: w.reshape(-1)[3:9],
    "bytes": lambda w: w.view(np.uint8),
    "one element": lambda w: w[3, 3, ...],
}


def values():
    return np.r_[np.nan, 1:16].reshape(4, 4)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_differing_values_are_refused_before_anything_changes(path, view):
    relume.save(path, {"w": values(), "view": view(values() + 100)})
    w = np.zeros((4, 4))
    with pytest.raises(relume.ContractError, match=r"(w|view): it shares memory with (view|w)"):
        relume.restore(path, {"w": w, "view": view(w)})
    assert not w.any()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_values_that_agree_are_restored(path, view):
    relume.save(path, {"w": values(), "view": view(values())})
    w = np.zeros((4, 4))
    relume.restore(path, {"w": w, "view": view(w)})
    assert w.tobytes() == values().tobytes()


@pytest.mark.parametrize("count", [2, 100])
def test_views_that_only_interleave_are_apart(path, count):
    saved, table = np.arange(3.0 * count).reshape(3, count), np.zeros((3, count))
    relume.save(path, list(saved.T))
    relume.restore(path, list(table.T))
    assert (table == saved).all()


def test_a_kept_array_is_not_written_through_another_view(path):
    relume.save(path, {"w": values(), "row": values()[1]})
    w = np.zeros((4, 4))
    assert "shares memory" in str(relume.check(path, {"w": w, "row": w[1]}, keep=["row"]))


def test_a_sliding_window_is_replaced_and_not_written(path):
    relume.save(path, np.arange(6.0).reshape(3, 2))
    base = np.zeros(4)
    window = np.lib.stride_tricks.sliding_window_view(base, 2, writeable=True)
    assert relume.restore(path, window).ravel().tolist() == [0, 1, 2, 3, 4, 5]
    assert not base.any()


@pytest.mark.parametrize("is_built_too", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_build_cannot_write_over_what_is_restored_already(path, view, is_built_too):
    w = np.zeros((4, 4))
    target = {
        "w": relume.Build(lambda state, saved: w) if is_built_too else w,
        "view": relume.Build(lambda state, saved: view(state["w"])),
    }
    relume.save(path, {"w": values(), "view": view(values())})
    relume.restore(path, dict(target))
    relume.save(path, {"w": values(), "view": view(values() + 100)}, overwrite=True)
    with pytest.raises(relume.ContractError, match="shares memory"):
        relume.restore(path, dict(target))
    np.testing.assert_array_equal(w, values())

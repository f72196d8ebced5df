"""optax's slots are matched by path, so they stay behind when weights swap names."""

import warnings

import jax.numpy as jnp
import optax
import pytest

import relume


def trained(first, second):
    params = {"a": {"w": jnp.full(2, first)}, "b": {"w": jnp.full(2, second)}}
    tx = optax.trace(0.5)
    return {"params": params, "ema": params, "opt": tx.update(params, tx.init(params))[1]}


def swapped(prefix):
    return {f"{prefix}/a": f"{prefix}/b", f"{prefix}/b": f"{prefix}/a"}


def test_slots_that_stay_behind_are_named(path):
    relume.save(path, trained(1.0, 2.0))
    says = "params/[ab]/w comes from params/[ab]/w, but opt/trace/[ab]/w comes from"
    with pytest.warns(relume.InexactWarning, match=says) as caught:
        relume.restore(path, trained(0.0, 0.0), sources=swapped("params"))
    assert len(caught) == 2


@pytest.mark.parametrize(
    ("sources", "value"),
    [(swapped("params") | swapped("opt/trace"), 2.0), ({"params": "ema"}, 1.0)],
    ids=["renamed alike", "from the average"],
)
def test_slots_that_go_with_their_weights_get_no_warning(path, sources, value):
    relume.save(path, trained(1.0, 2.0))
    with warnings.catch_warnings(action="error"):
        state = relume.restore(path, trained(0.0, 0.0), sources=sources)
    assert state["params"]["a"]["w"][0] == state["opt"].trace["a"]["w"][0] == value

import numpy as np
import pytest

import relume


def test_a_train_state_is_more_than_its_optimizer(ok):
    optax = pytest.importorskip("optax")
    from flax.training.train_state import TrainState

    params = {"kernel": np.ones(2, np.float32)}
    train = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    relume.save("a", {"train": train})
    ok("export", "a", "b")
    assert relume.open("b").leaves.keys() == {"kernel"}

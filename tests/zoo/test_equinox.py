import equinox as eqx
import jax
import pytest

import relume

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


def mlp(seed, **options):
    return eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(seed), **options)


def arrays(model):
    return eqx.filter(model, eqx.is_array)


@pytest.mark.parametrize(
    ("saved", "target"),
    [(arrays(mlp(0)), mlp(1)), (mlp(0), arrays(mlp(1))), (mlp(0), eqx.filter_eval_shape(mlp, 1))],
)
def test_whole_filtered_and_abstract_models_restore_into_each_other(tmp_path, saved, target):
    relume.save(tmp_path / "c", {"model": saved})
    restored = relume.restore(tmp_path / "c", {"model": target})["model"]
    assert eqx.tree_equal(arrays(restored), arrays(saved))
    assert restored.activation is target.activation


def test_another_activation_is_named(tmp_path):
    relume.save(tmp_path / "c", mlp(0))
    with pytest.warns(relume.InexactWarning, match="activation was relu, and is gelu"):
        relume.restore(tmp_path / "c", mlp(0, activation=jax.nn.gelu))

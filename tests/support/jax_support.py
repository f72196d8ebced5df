"""What the tests of the JAX backend share."""

import hashlib

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import relume


def sharding(shape, *spec, kind=AxisType.Auto, **options):
    """A sharding over the first devices, whose mesh axes are x and y."""
    devices = jax.devices()[: np.prod(shape)]
    mesh = jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape), devices=devices)
    return NamedSharding(mesh, PartitionSpec(*spec), **options)


def bits(value):
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        return str(value.dtype), bits(jax.random.key_data(value))
    values = np.asarray(value)
    return value if values.dtype.hasobject else (values.dtype, values.shape, values.tobytes())


def assert_same(found, expected):
    def flat(tree):
        return [(path, bits(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]

    assert flat(found) == flat(expected)


def round_trip(path, state, target, **options):
    relume.save(path, state, overwrite=True)
    return relume.restore(path, target, **options)


def fingerprints(tree):
    """The arrays of a tree, as the samples' expected.json lists them."""
    return sorted(
        f"{leaf.dtype}{list(leaf.shape)} {hashlib.sha256(leaf.tobytes()).hexdigest()[:16]}"
        for leaf in jax.tree.leaves(tree)
        if isinstance(leaf, np.ndarray)
    )

import hashlib
import json

import keras
import pytest

import relume


@pytest.mark.parametrize(
    "name",
    [
        "keras/relu.keras",
        "keras/relu.weights.h5",
        "tf/half_plus_two/variables",
        "tf/saver_v1/model",
    ],
)
def test_a_sample_reads_as_its_library_reads_it(samples, name):
    with relume.open(samples / name) as checkpoint:
        arrays = [checkpoint.read(path) for path in checkpoint.leaves]
    found = [
        f"{a.dtype}{list(a.shape)} {hashlib.sha256(a.tobytes()).hexdigest()[:16]}" for a in arrays
    ]
    assert sorted(found) == json.loads((samples / "expected.json").read_text())[name]


def test_a_sample_restores_into_its_model(samples):
    model = keras.saving.load_model(samples / "keras/relu.keras", compile=False)
    with pytest.warns(UserWarning, match="optimizer is left out"):
        other = relume.restore(samples / "keras/relu.keras", keras.models.clone_model(model))
    assert [w.tolist() for w in other.get_weights()] == [w.tolist() for w in model.get_weights()]

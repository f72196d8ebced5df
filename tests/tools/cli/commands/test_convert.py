import json

import ml_dtypes
import numpy as np
import pytest

import relume
import relume.plugin
from tools_support import training_state, values, w


def dtypes(path):
    with relume.open(path) as checkpoint:
        return {name: str(leaf.dtype) for name, leaf in checkpoint.leaves.items()}


@pytest.mark.parametrize(
    "format", ["relume", "pickle", "safetensors", "torch", "dcp", "orbax", "tf"]
)
def test_every_format_converts_there_and_back(ok, format):
    relume.save("a", training_state(), metadata={"note": "kept"})
    ok("convert", "a", "b", "--format", format)
    assert ok("inspect", "b", "--json").json["format"] == format
    ok("verify", "b")
    ok("diff", "a", "b")
    ok("convert", "b", "c")
    assert values("c") == values("a")
    ok("export", "b", "weights")
    assert values("weights") == {"a.w": 1, "b.w": 1, "ids": 0}


def test_the_samples_convert_to_equal_copies(ok, samples):
    for index, name in enumerate(json.loads((samples / "expected.json").read_text())):
        if "data_missing" not in name:
            ok("inspect", samples / name)
            ok("convert", samples / name, index)
            ok("diff", samples / name, index)


def test_dtype_casts_only_floating_weights(ok):
    relume.save("a", training_state(), trainable=["model/a"], metadata={"note": "kept"})
    ok("convert", "a", "b", "--dtype", "bfloat16")
    assert dtypes("b") == dtypes("a") | {"model/a.w": "bfloat16", "model/b.w": "bfloat16"}
    with relume.open("b") as converted:
        assert converted.leaves["model/b.w"].tied_to == "model/a.w"
        assert converted.leaves["model/a.w"].trainable and converted.metadata == {"note": "kept"}


@pytest.mark.parametrize(
    ("value", "dtype"), [(1e5, "float16"), (500, "float8_e4m3fn"), (-np.inf, "float8_e4m3fn")]
)
def test_a_cast_that_would_wreck_a_weight_is_refused(run, value, dtype):
    relume.save("a", {"model": {"w": w(value)}})
    assert "model/w holds" in run("convert", "a", "b", "--dtype", dtype).refusal()
    assert not relume.plugin.Location("b").exists()


def test_live_objects_are_known_by_their_kind_and_not_their_name(ok):
    import torch

    import relume_torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    average = torch.optim.swa_utils.AveragedModel(model)
    model(torch.randn(3, 2)).square().sum().backward()
    optimizer.step()
    pending = relume_torch.Gradients(model)
    relume.save("a", {"m": model, "o": optimizer, "g": pending, "e": average, "r": relume.RNG()})
    ok("convert", "a", "b", "--dtype", "float16")
    assert {name[0] for name, dtype in dtypes("b").items() if dtype == "float16"} == {"m", "e"}
    ok("export", "a", "weights.pt")
    torch.testing.assert_close(dict(torch.load("weights.pt")), dict(average.module.state_dict()))


def test_a_cast_keeps_infinities_and_nan(ok):
    relume.save("a", {"w": np.array([-np.inf, np.nan, 1.5], ml_dtypes.bfloat16)})
    ok("convert", "a", "b", "--dtype", "fp16")
    np.testing.assert_array_equal(relume.load("b")["w"], np.float16([-np.inf, np.nan, 1.5]))


def test_only_keeps_paths_and_refuses_a_typo(run, ok):
    relume.save("a", training_state())
    ok("convert", "a", "b", "--only", "model/b", "--only", "step")
    assert values("b") == {"model/b.w": 1} and relume.load("b")["step"] == 5
    assert "nearest: 'model'" in run("convert", "a", "c", "--only", "modle").refusal()

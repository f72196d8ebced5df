from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import relume
from relume.plugin import Ranked
from run_support import DAMAGE
from tools_support import values, w


def fill(*states, **options):
    with relume.Run("r") as run:
        for step, state in enumerate(states, 1):
            run.save(step, state, **options)


def test_the_mean_restores_into_the_model_with_its_ties_and_counters(ok):
    import torch

    def make():
        model = torch.nn.Sequential(
            torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
        )
        model[2].weight = model[0].weight
        model[2].bias.requires_grad_(False)
        return model

    model, seen = make(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    with relume.Run("r") as run:
        for step in range(1, 5):
            model(torch.randn(5, 3)).square().sum().backward()
            optimizer.step()
            run.save(step, {"model": model, "optimizer": optimizer, "rng": relume.RNG()})
            seen.append({name: value.clone() for name, value in model.state_dict().items()})
    text = ok("average", "r", "mean", "--last", 3).out
    assert "steps 2, 3, 4" in text and "num_batches_tracked" in text and "optimizer, rng" in text
    for name, value in relume.restore("mean", {"model": make()})["model"].state_dict().items():
        mean = sum(one[name].double() for one in seen[1:]) / 3
        assert torch.equal(value, mean.float() if value.is_floating_point() else seen[-1][name])
    with relume.open("mean") as saved:
        assert list(saved.record.tree) == ["model"]
        assert saved.metadata == {"averaged_steps": [2, 3, 4]}


def test_the_sum_is_in_float64_and_what_never_changed_keeps_its_bits(ok):
    def state(half, single):
        return {
            "params": {
                "half": np.array([half], np.float16),
                "brain": np.array(half, ml_dtypes.bfloat16),
                "single": np.array([single], np.float32),
                "complex": np.array([single * 1j]),
                "same": np.array([0.1, -0.0, -np.inf]),
                "empty": np.ones((0, 2)),
            }
        }

    fill(state(49152, 2**30), state(49152, 3), state(24576, -(2**30)))
    ok("average", "r", "mean", "--last", 3)
    for name, found in relume.load("mean")["params"].items():
        expected = state(40960, 1)["params"][name]
        assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes()), name
    options = ("--steps", "1,2", "--dtype", "float64", "--only", "params/single")
    ok("average", "r", "wide.safetensors", *options)
    assert relume.load("wide.safetensors")["params"]["single"].item() == 2**29 + 1.5


def test_flat_names_and_each_ranks_own_weights_keep_their_paths(ok):
    def state(value):
        experts = Ranked({0: w(value), 1: w(10 * value)}, 2, "ask")
        return {"model.w": w(value), "model.expert": experts, "optimizer.m": w(0)}

    fill(state(1), state(3))
    ok("average", "r", "mean", "--last", 2)
    with relume.open("mean") as saved:
        found = {name: leaf.read()[0] for name, leaf in saved.record.leaves.items()}
    assert found == {"model.w": 2, "model.expert": 2, "model.expert%rank1": 20}


def test_a_tie_that_only_the_newest_step_has_is_no_tie_in_the_mean(ok):
    tied = w(1)
    fill({"model": {"a": w(3), "b": w(5)}}, {"model": {"a": tied, "b": tied}})
    ok("average", "r", "mean", "--last", 2)
    np.testing.assert_equal(relume.load("mean"), {"model": {"a": w(2), "b": w(3)}})


def test_an_omitted_base_stays_omitted_and_must_be_one_base(run, ok):
    options = {"trainable": ["model/lora"], "omit": ["model"]}
    fill(*({"model": {"base": w(7), "lora": w(n)}} for n in (1, 2)), **options)
    assert ok("average", "r", "mean", "--last", 2, "--json").json["omitted"] == ["model/base"]
    target = {"model": {"base": w(7), "lora": w(0)}}
    assert relume.restore("mean", target, trainable=["model/lora"])["model"]["lora"][0] == 1.5
    relume.save("r/step-3", {"model": {"base": w(8), "lora": w(3)}}, **options)
    assert "model/base differs" in run("average", "r", "other", "--last", 2).refusal()


@pytest.mark.parametrize(
    ("older", "newer", "cause"),
    [
        ({"w": w(np.nan)}, {"w": w(1)}, "model/w holds a NaN in step 1"),
        ({"w": w(np.nan)}, {"w": w(np.nan)}, "model/w holds a NaN in step 1"),
        ({"w": w(1)}, {"w": w(np.inf)}, "model/w holds an infinity in step 2"),
        ({"w": np.ones(1)}, {"w": w(1)}, "float32[2] in step 2 and float64[1] in step 1"),
        ({"w": w(1), "v": w(1)}, {"w": w(1)}, "missing in step 2"),
        ({"w": w(1)}, {"w": w(1), "v": w(1)}, "missing in step 1"),
        ({"w": np.eye(2, dtype="i1")}, {"w": -np.eye(2, dtype="i1")}, "quantised"),
        ({"n": np.arange(2)}, {"n": np.arange(2)}, "no floating-point weights"),
    ],
)
def test_what_has_no_mean_is_refused_and_nothing_is_written(run, older, newer, cause):
    fill({"model": older}, {"model": newer})
    assert cause in run("average", "r", "mean", "--last", 2).refusal()
    assert not list(Path().glob("mean/*"))


def test_a_metrics_state_is_no_weight_and_a_tensor_subclass_is_not_taken_apart(run, ok):
    def state(value, scale):
        packed = {"tensor_subclass": {"class": "Int8Tensor"}, "scale": w(scale)}
        return {"model": {"w": w(value), "q": packed, "acc._metric_state": {"total": w(value)}}}

    fill(state(1, 0.1), state(3, 0.1), state(5, 0.2))
    assert "model/q/scale differs" in run("average", "r", "mean", "--last", 2).refusal()
    ok("average", "r", "mean", "--steps", "1,2", "--dtype", "float16")
    assert values("mean") == {"model/w": 2, "model/q/scale": np.float32(0.1).item()}
    ok("export", "r/step-1", "exported", "--dtype", "float16")
    assert values("exported") == {"w": 1, "q/scale": np.float32(0.1).item()}


def test_the_steps_must_be_there_and_sound_and_stay_as_they_are(run, ok):
    fill(*({"model": {"w": w(n)}} for n in (1, 2, 3)))
    assert "has 3 (1, 2, 3)" in run("average", "r", "mean", "--last", 4).refusal()
    assert "step 7 of r is not there" in run("average", "r", "mean", "--steps", "1,7").refusal()
    for output in ("r", "r/step-1", "r/step-4"):
        assert "another path" in run("average", "r", output, "--last", 2, "--overwrite").refusal()
    as_orbax = run("average", "r", "r/mean_9", "--last", 2, "--format", "orbax")
    assert "pass for a step" in as_orbax.refusal()
    DAMAGE["flipped data"]("r/step-2")
    assert "step-2" in run("average", "r", "mean", "--last", 2).refusal()
    ok("average", "r", "r/mean", "--steps", "3,1")
    assert relume.load("r/mean")["model"]["w"][0] == 2
    assert "--overwrite" in run("average", "r", "r/mean", "--last", 1).refusal()

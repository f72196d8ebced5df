"""convert, export and clean."""

import json
import os
import pickle
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import relume
import relume.plugin


def w(value):
    return np.full(2, value, np.float32)


def values(path):
    with relume.open(path) as checkpoint:
        found = checkpoint.record.leaves
        return {name: leaf.read().flat[0].item() for name, leaf in found.items()}


def dtypes(path):
    with relume.open(path) as checkpoint:
        return {name: str(leaf.dtype) for name, leaf in checkpoint.leaves.items()}


def training_state():
    tied = w(1)
    return {
        "model": {"a.w": tied, "b.w": tied, "ids": np.arange(2)},
        "opt_state": {"mu": {"a.w": w(2)}, "count": np.array(3.0)},
        "rng": np.array([0.5, 0.25]),
        "lr": np.array(0.1),
        "step": 5,
    }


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


@pytest.mark.parametrize("command", ["convert", "export"])
def test_no_input_or_output_is_replaced_by_mistake(run, ok, command):
    relume.save("a", training_state())
    relume.save("b", {"mine": w(9)})
    os.symlink("a", "link")
    before = values("a")
    assert "--overwrite" in run(command, "a", "b").refusal()
    for output in ("a", "link", "a/inside", "."):
        assert "another path" in run(command, "a", output, "--overwrite").refusal()
    assert (values("a"), values("b")) == (before, {"mine": 9})
    ok(command, "a", "b", "--overwrite")
    assert "mine" not in values("b")


def test_commands_hold_a_few_leaves_at_a_time(ok):
    leaf = np.ones((1024, 1024), np.float32)
    factors = {"a": leaf[:, :1], "b": leaf[:1]}
    layers = {
        f"layer_{i}": {"w": np.broadcast_to(leaf, leaf.shape), "lora": factors} for i in range(40)
    }
    relume.save("a", {"params": layers})
    commands = [
        "convert a b --dtype float16",
        "diff a a",
        "export a c.safetensors",
        "lora fuse a d",
    ]
    for command in commands:
        tracemalloc.start()
        ok(*command.split())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20 * leaf.nbytes, command


OPTIMIZER = {"state": {0: {"exp_avg": w(7)}}, "param_groups": [{"lr": 0.1}]}
LIGHTNING = {"net.w": w(1), "net.b": w(1), "ema_net.w": w(2), "ema_net.b": w(2), "vae.x": w(3)}
AVERAGED = {"params/w": 3, "batch_stats/w": 4}


@pytest.mark.parametrize(
    ("state", "options", "expected"),
    [
        ({"model": {"w": w(1)}, "anything": OPTIMIZER, "step": 3}, "", {"w": 1}),
        ({"unet": {"w": w(1)}, "optimizer": OPTIMIZER, "losses": w(3)}, "", {"w": 1}),
        ({"a.w": w(1), "b.w": w(2)}, "", {"a.w": 1, "b.w": 2}),
        ({"Dense_0": {"w": w(1)}, "key": {"w": w(2)}}, "", {"Dense_0/w": 1, "key/w": 2}),
        ({"att.mix_key": w(1), "step": np.array(2)}, "", {"att.mix_key": 1, "step": 2}),
        ({"model": {"w": w(1)}, "ema_decay": np.array(0.9)}, "", {"w": 1}),
        ({"model.w": w(1), "optimizer.mu.w": w(2), "ema.w": w(3)}, "", {"w": 3}),
        ({"model": {"w": w(1)}, "ema": {"w": w(2)}}, "", {"w": 2}),
        ({"model": {"w": w(1)}, "ema": {"w": w(2)}}, "--no-ema", {"w": 1}),
        ({"model": {"w": w(1)}, "ema": None, "ema_decay": 0.9}, "", {"w": 1}),
        ({"model": {"w": w(1), "mean": w(5)}, "model_ema": {"w": w(2)}}, "", {"w": 2, "mean": 5}),
        ({"model": {"w": w(1)}, "ema": [{"w": w(2)}, {"w": w(3)}]}, "--ema 1", {"w": 3}),
        (
            {"model": {"w": w(1)}, "ema": {"0.9": {"w": w(2)}, "0.99": {"w": w(3)}}},
            "--ema 0.9",
            {"w": 2},
        ),
        ({"model": {"w": w(1)}, "ema_1": {"w": w(2)}, "ema_11": {"w": w(3)}}, "--ema 1", {"w": 2}),
        (
            {"model": {"w": w(1)}, "ema": {"online_model.w": w(1), "ema_model.w": w(2)}},
            "",
            {"w": 2},
        ),
        ({"ema": {"module.w": w(2), "n_averaged": np.array(3)}}, "", {"w": 2}),
        ({"ema": [{"w": w(2)}, {"w": w(3)}]}, "--ema ema/0", {"w": 2}),
        ({"g": {"w": w(1)}, "d": {"w": w(2)}}, "--item d", {"w": 2}),
        ({"g": {"w": w(1)}, "d": {"w": w(2)}, "opt": OPTIMIZER}, "--item /", {"g/w": 1, "d/w": 2}),
        ({"state_dict": {"net.w": w(1), "aux.w": w(2)}}, "--item state_dict/net", {"w": 1}),
        (
            {"train": {"params": {"w": w(1)}, "batch_stats": {"mean": w(2)}, "opt_state": [w(3)]}},
            "",
            {"params/w": 1, "batch_stats/mean": 2},
        ),
        (
            {"trainable": [w(1)], "ema_trainable": [w(2)], "non_trainable": [w(3)], "rng": w(4)},
            "",
            {"trainable/0": 2, "non_trainable/0": 3},
        ),
        ({"state_dict": LIGHTNING}, "", {"net.w": 2, "net.b": 2, "vae.x": 3}),
        ({"state_dict": LIGHTNING}, "--no-ema", {"net.w": 1, "net.b": 1, "vae.x": 3}),
        ({"model": {"vq.w": w(1), "ema.w": w(2)}}, "", {"vq.w": 1, "ema.w": 2}),
        ({"model": {"module._orig_mod.w": w(1)}}, "", {"w": 1}),
        ({"model": {"module.w": w(1)}, "ema": {"w": w(2)}}, "", {"w": 2}),
        ({"model": {"module.w": w(1)}, "ema": {"module.w": w(2)}}, "", {"w": 2}),
        ({"model": {"module.w": w(1), "head.w": w(2)}}, "", {"module.w": 1, "head.w": 2}),
        ({"model": {"module.w": w(1)}}, "--item model", {"module.w": 1}),
        ({"model": {"w": w(1)}, "data": {"order": np.arange(3)}}, "", {"w": 1}),
        (
            {"Dense_0": {"kernel": w(1)}, "user_history": {"embedding": w(2)}},
            "",
            {"Dense_0/kernel": 1, "user_history/embedding": 2},
        ),
        (
            {"params": {"w": w(1)}, "batch_stats": {"w": w(2)}}
            | {"ema": {"params": {"w": w(3)}, "batch_stats": {"w": w(4)}}},
            "",
            AVERAGED,
        ),
        (
            {"params": {"w": w(1)}, "batch_stats": {"w": w(2)}}
            | {"ema_params": {"w": w(3)}, "ema_batch_stats": {"w": w(4)}},
            "",
            AVERAGED,
        ),
        (
            {"params": {"w": w(3)}, "batch_stats": {"w": w(4)}}
            | {"ema_params": {"w": w(5)}, "ema_batch_stats": {"w": w(6)}},
            "--no-ema",
            AVERAGED,
        ),
    ],
)
def test_export_finds_the_weights(ok, state, options, expected):
    relume.save("a", state)
    ok("export", "a", "b", *options.split())
    assert values("b") == expected


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"gen": {"w": w(1)}, "disc": {"w": w(2)}}, "", "--item from gen, disc"),
        ({"model": {"w": w(1)}, "teacher": {"w": w(2)}}, "", "--item from model, teacher"),
        ({"model": {"w": w(1)}, "ema": [{"w": w(2)}, {"w": w(3)}]}, "", "from ema/0, ema/1"),
        ({"model": {"w": w(1)}, "ema": {"w": w(2)}}, "--ema 4", "no EMA '4'"),
        ({"blocks": {"w": w(1)}, "embed": w(2)}, "", "--item from blocks, embed"),
        ({"model": {"w": w(1)}}, "--ema 0", "no EMA"),
        ({"model": {"w": w(1)}, "ema": {"shadow_params": [w(2)]}}, "", "--no-ema"),
        ({"model": {"w": w(1)}, "ema": {"w": np.ones(3)}}, "", "not the average"),
        ({"optimizer": OPTIMIZER, "step": 1}, "", "no weights among optimizer, step"),
    ],
)
def test_export_stops_where_it_is_unclear(run, state, options, message):
    relume.save("a", state)
    assert message in run("export", "a", "b", *options.split()).refusal()
    assert not Path("b").exists()


@pytest.mark.parametrize("is_own", [False, True])
def test_export_takes_an_optax_average_only_when_asked(run, ok, is_own):
    optax = pytest.importorskip("optax")
    state = {"params": {"w": w(1)}, "ema": optax.EmaState(np.array(3), {"w": w(2)})}
    relume.save("a", state) if is_own else dump(state, "a")
    assert "debias" in run("export", "a", "b").refusal()
    ok("export", "a", "b", "--ema", "ema")
    ok("export", "a", "c", "--no-ema")
    assert (values("b"), values("c")) == ({"w": 2}, {"w": 1})


def test_export_mentions_an_ema_that_it_passes_over(ok):
    relume.save("a", {"g": {"w": w(1)}, "d": {"w": w(2)}, "g_ema": {"w": w(3)}})
    assert "--ema with g_ema" in ok("export", "a", "b", "--item", "g").out
    ok("export", "a", "c", "--item", "g", "--ema", "g_ema")
    assert (values("b"), values("c")) == ({"w": 1}, {"w": 3})


def test_export_refuses_omitted_weights(run):
    relume.save("a", {"model": {"x": w(1), "y": w(2)}}, trainable=["model/y"], omit=["model"])
    assert "model/x was omitted" in run("export", "a", "b").refusal()


def test_export_shards_beside_a_config_and_never_over_shards(run, ok):
    relume.save("a", {"model": {"h": {str(i): w(i) for i in range(3)}}, "step": 1})
    os.mkdir("hf")
    Path("hf/config.json").write_text("{}")
    ok("export", "a", "hf", "--max-shard-size", "16B")
    places = json.loads(Path("hf/model.safetensors.index.json").read_text())["weight_map"]
    assert {name: load_file(f"hf/{file}")[name][0] for name, file in places.items()} == {
        f"h.{i}": i for i in range(3)
    }
    assert len(set(places.values())) == 2 and Path("hf/config.json").exists()
    assert (
        "new folder" in run("export", "a", "hf", "--format", "safetensors", "--overwrite").refusal()
    )
    ok("export", "a", "one", "--format", "safetensors")
    assert os.listdir("one") == ["model.safetensors"]


def test_a_failed_export_leaves_no_shards(run):
    relume.save("a", {"model": {"x": w(1), "y": w(1e9)}})
    run("export", "a", "hf", "--max-shard-size", "4", "--dtype", "float16").refusal()
    assert os.listdir("hf") == []


def dump(state, path="weights/checkpoint.pkl"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(pickle.dumps(state))


def cleaned(path="weights/gen_state.pkl"):
    return pickle.loads(Path(path).read_bytes())


def test_clean_with_its_defaults(ok):
    ema = [np.ones(3, ml_dtypes.bfloat16), {"b": w(2)}]
    dump({"trainable": [w(1)], "step": 4, "ema_trainable": ema, "rng": w(5), "non_trainable": []})
    Path("weights/gen_state.pkl").write_text("earlier")
    out = ok("clean").out
    keys = [line.split()[0] for line in out.splitlines() if line.startswith("  ")]
    assert keys[:5] == ["ema_trainable", "non_trainable", "rng", "step", "trainable"]
    assert keys[5:] == [*cleaned()] == ["ema_trainable", "non_trainable"]
    np.testing.assert_equal(cleaned()["ema_trainable"], ema)
    assert cleaned()["ema_trainable"][1]["b"].flags.writeable
    assert b"relume" not in Path("weights/gen_state.pkl").read_bytes()
    assert sorted(os.listdir("weights")) == ["checkpoint.pkl", "gen_state.pkl"]


@pytest.mark.parametrize("extra", [{}, {"ema_trainable": None}, {"ema_trainable": {"w": None}}])
def test_clean_falls_back_on_trainable_and_keeps_rng(ok, extra):
    relume.save("c", {"trainable": {"w": w(1)}, "rng": w(5), 3: "x"} | extra)
    ok("clean", "c", "-o", "new/folder/out.pkl", "--keep-rng")
    expected = {"ema_trainable": {"w": w(1)}, "rng": w(5)}
    np.testing.assert_equal(cleaned("new/folder/out.pkl"), expected)


def test_clean_can_write_nothing(ok):
    dump({"trainable": w(1)})
    assert "Cleaned keys" in ok("clean", "--no-write", "-o", "out/x.pkl").out
    assert os.listdir() == ["weights"]


def test_clean_refusals(run):
    assert "weights/checkpoint.pkl" in run("clean").refusal()
    for state, message in [
        ([w(1)], "should be a dict"),
        ({"non_trainable": w(1)}, "no weights"),
        ({"trainable": {"layer": {}}}, "no weights"),
    ]:
        dump(state)
        assert message in run("clean").refusal()
    dump({"trainable": w(1)})
    assert "another path" in run("clean", "-o", "weights/checkpoint.pkl").refusal()
    assert os.listdir("weights") == ["checkpoint.pkl"]

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import relume
import relume.plugin
from tools_support import dump, values, w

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


def test_export_never_replaces_a_shard_that_lies_in_a_checkpoint(run, ok):
    relume.save("a", {"model": {"w": w(1)}})
    relume.save("b", {"mine": w(9)})
    Path("b/model.safetensors").write_text("mine too")
    options = "--format", "safetensors", "--overwrite"
    assert "new folder" in run("export", "a", "b", *options).refusal()
    assert Path("b/model.safetensors").read_text() == "mine too" and values("b") == {"mine": 9}

    os.mkdir("hf")
    Path("hf/model.safetensors").write_text("cut short")
    ok("export", "a", "hf", *options)
    assert values("hf") == {"w": 1}

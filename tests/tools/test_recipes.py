import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import relume

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_pretrained_orbax_weights_go_into_a_sharded_lora_model(tmp_path):
    import jax

    recipe = example("pretrained_lora_jax")
    with pytest.warns(UserWarning, match="params/vision/w"):
        recipe.main(tmp_path)
    saved, initial = recipe.publish_pretrained(tmp_path / "a"), recipe.initial_variables()
    before = jax.tree.map(lambda array: array, initial)["params"]

    relume.save(tmp_path / "lacking", {"params": {"up": saved["up"]}}, format="orbax")
    with pytest.raises(relume.ContractError, match="params/backbone/down"):
        recipe.load_pretrained(tmp_path / "lacking", initial)
    assert not any(array.is_deleted() for array in jax.tree.leaves(before))

    sharding = before["backbone"]["down"].sharding
    with pytest.warns(UserWarning, match="params/vision/w"):
        loaded = recipe.load_pretrained(tmp_path / "a", initial)["params"]
    up, down = loaded["backbone"]["up"], loaded["backbone"]["down"]
    for array, name in [(up["w"], "up"), (down, "down")]:
        np.testing.assert_array_equal(
            array, saved[name]["w"].astype(jax.numpy.bfloat16), strict=True
        )
    assert down.sharding == sharding and not sharding.is_fully_replicated
    assert up["lora"]["a"] is before["backbone"]["up"]["lora"]["a"]
    assert before["backbone"]["down"].is_deleted() and not up["lora"]["a"].is_deleted()


def test_the_orbax_recipe_takes_a_model_with_no_adapters_and_names_every_spare_key(tmp_path):
    import jax.numpy as jnp

    one = np.ones(2, np.float32)
    saved = {"params": {"up": {"w": one, "lora": {"a": one}}}, "stats": {"mean": one}}
    relume.save(tmp_path / "a", saved, format="orbax")
    plain = {"params": {"backbone": {"up": jnp.zeros(2, jnp.bfloat16)}}}
    with pytest.warns(UserWarning) as caught:
        loaded = example("pretrained_lora_jax").load_pretrained(tmp_path / "a", plain)
    assert loaded["params"]["backbone"]["up"].all()
    told = " ".join(str(warning.message) for warning in caught)
    assert "params/up/lora/a" in told and "stats/mean" in told


FSDP_JOB = """
import runpy, sys, relume, torch.distributed as dist
recipe = runpy.run_path(sys.argv[1])
dist.init_process_group("gloo", sys.argv[2], world_size=2, rank=int(sys.argv[3]))
for start in "checkpoint", "iter_1000":
    relume.save(f"from_{start}", recipe["train"](f"run_{start}", f"sources/{start}", 1, steps=0))
recipe["train"]("unbroken", "sources/checkpoint", 1, steps=4)
recipe["train"]("resumed", "sources/iter_1000", 1, steps=2)
recipe["train"]("resumed", "no such start", 2, steps=4)
dist.destroy_process_group()
"""


def test_an_fsdp_model_starts_from_an_ema_or_resumes(ok):
    example("fsdp_from_ema").make_sources(Path("sources"))
    # A store at a tcp:// address would listen on every interface.
    store = Path("store").absolute().as_uri()
    command = [sys.executable, "-c", FSDP_JOB, EXAMPLES / "fsdp_from_ema.py", store]
    ranks = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    sources = relume.load("sources/checkpoint")
    for start in ("from_checkpoint", "from_iter_1000"):
        np.testing.assert_equal(relume.load(start), sources["model"] | sources["ema"][1])
    ok("diff", "unbroken", "resumed")
    assert "sharded x2" in ok("inspect", "resumed").out
    ok("export", "resumed", "weights.safetensors")
    np.testing.assert_equal(
        relume.load("weights.safetensors"), relume.load("resumed/step-4")["model"]
    )


def test_distilgpt2_is_tuned_fused_and_exported(ok, capsys):
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    recipe = example("peft_distilgpt2")
    try:
        weights, config = (
            hf_hub_download(recipe.BASE, n) for n in ("model.safetensors", "config.json")
        )
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    model = recipe.main(Path("run"), steps=2)["model"].eval()
    assert "A different base is refused" in capsys.readouterr().out
    assert recipe.share_of_full_size(Path("run"), model) < 0.02

    def logits(model):
        with torch.no_grad():
            return model(torch.tensor([[32, 26954, 318]])).logits

    ok("lora", "fuse", weights, "fused", "--adapters", "run")
    merged = model.merge_and_unload()
    with relume.open("fused") as fused:
        name = "transformer.h.5.attn.c_attn.weight"
        np.testing.assert_allclose(fused.read(name), merged.state_dict()[name], atol=1e-6)
    shutil.rmtree("fused")

    relume.save("merged", {"model": merged, "rng": relume.RNG(), "step": 2})
    assert "in 4 files" in ok("export", "merged", "hf", "--max-shard-size", "160MB").out
    shutil.copy(config, "hf")
    loaded, report = AutoModelForCausalLM.from_pretrained("hf", output_loading_info=True)
    assert not any(report.values()) and torch.equal(logits(loaded), logits(merged))
    for folder in ("merged", "hf"):
        shutil.rmtree(folder)

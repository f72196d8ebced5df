import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import relume
from jax_support import assert_same
from pretrained import distilgpt2

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("name", ["linen.py", "nnx_training.py"])
def test_a_run_stopped_mid_window_resumes_in_a_new_process(tmp_path, capsys, name):
    main = runpy.run_path(str(EXAMPLES / name))["main"]
    main(tmp_path / "unbroken", 16)
    losses = capsys.readouterr().out.splitlines()
    main(tmp_path / "stopped", 6)
    command = [sys.executable, EXAMPLES / name, tmp_path / "stopped"]
    assert subprocess.check_output(command, text=True).splitlines() == losses[6:]
    runs = [relume.Run(tmp_path / run) for run in ("stopped", "unbroken")]
    assert_same(*(relume.load(run.path(16)) for run in runs))


def test_torch_weights_give_the_same_logits_in_jax(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, initializer_range=0.5
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path)
    assert_same_logits(model, tmp_path, shards=2)


def test_distilgpt2_gives_the_same_logits_when_scanned_and_sharded():
    transformers = pytest.importorskip("transformers")
    folder = distilgpt2()
    assert_same_logits(transformers.GPT2LMHeadModel.from_pretrained(folder), folder, shards=4)


def assert_same_logits(model, folder, shards):
    torch = pytest.importorskip("torch")
    example = runpy.run_path(str(EXAMPLES / "torch_to_jax.py"))
    params = example["load"](folder)
    layers, _, heads, _ = params["blocks"]["key"]["kernel"].addressable_data(0).shape
    assert (layers, heads) == (model.config.n_layer, model.config.n_head // shards)
    ids = np.array([3, 1, 41, 5, 9])
    expected = model(torch.tensor(ids)[None]).logits[0].detach().numpy()
    np.testing.assert_allclose(example["logits"](params, ids), expected, rtol=1e-5, atol=1e-4)

"""Real kills: the demo, the FSDP example under torchrun, and a Hugging Face model."""

import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import relume
from torch_support import bits, launch

ROOT = Path(__file__).parents[3]
FSDP = str(ROOT / "examples" / "fsdp.py")
# torchrun's store listens on every interface, so it gets a network that has only loopback.
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run(*arguments, prefix=()):
    command = [*prefix, sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_demo_resumes_in_mid_window_bit_for_bit():
    result = run(ROOT / "examples" / "demo" / "demo.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "resumed at" in result.stdout and ", 0 into a window" not in result.stdout
    assert result.stdout.count("identical") == 6


def torchrun(*arguments):
    if not shutil.which("unshare") or subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
        pytest.skip("it needs unshare and ip, to keep torchrun's store off the network")
    address = "--master-addr=127.0.0.1", "--master-port=29500", "--local-addr=127.0.0.1"
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2"
    return run(*launcher, *address, FSDP, *arguments, prefix=LOOPBACK_ONLY)


def whole(state):
    gradients = [parameter.grad for parameter in state["model"].parameters()]
    parts = [state[name] for name in ("model", "optimizer", "scheduler")]
    return bits([*parts, gradients, state["pending"].microbatches])


def unbroken():
    example, seen = runpy.run_path(FSDP), {}
    torch.manual_seed(0)
    state = example["build"]()
    torch.manual_seed(1 + dist.get_rank())
    for done in range(1, 19):
        example["learn"](state)
        seen[done] = whole(state)
    return seen


def restored(folder, steps):
    build = runpy.run_path(FSDP)["build"]
    paths = [relume.Run(folder).path(step) for step in steps]
    return [whole(relume.restore(path, build(), on_resize={"rng": "keep"})) for path in paths]


def test_the_fsdp_example_resumes_on_two_ranks_and_reshards_to_one_and_three(tmp_path):
    killed = torchrun(tmp_path, "--kill-at=10")
    assert "SIGKILL" in killed.stderr and relume.Run(tmp_path).steps() == [3, 6, 9], killed.stderr
    resumed = torchrun(tmp_path)
    assert resumed.returncode == 0 and "at microbatch 9 " in resumed.stdout, resumed.stderr
    expected = launch(2, unbroken)[0]
    for size in (1, 3):
        assert launch(size, restored, tmp_path, [9, 18]) == [[expected[9], expected[18]]] * size


def test_distilgpt2_is_killed_in_mid_window_and_resumes_bit_for_bit(tmp_path):
    from huggingface_hub import snapshot_download

    try:
        files = ["config.json", "model.safetensors"]
        source = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except OSError as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {error}")
    script = ROOT / "tests" / "support" / "torch_distilgpt2.py"
    result = run(script, source, tmp_path / "run")
    assert result.returncode == 0, result.stderr
    unbroken, killed, resumed = result.stdout.splitlines()
    assert killed == f"exit {-signal.SIGKILL}"
    assert unbroken.startswith("from 0: ")
    assert resumed == unbroken.replace("from 0", "from 3")

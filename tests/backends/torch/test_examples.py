"""Real kills: the demo, and the FSDP example under torchrun."""

import runpy
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import relume
from loopback import loopback_only
from torch_support import bits, launch

ROOT = Path(__file__).parents[3]
FSDP = str(ROOT / "examples" / "fsdp.py")


def run(*arguments, prefix=()):
    command = [*prefix, sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_demo_resumes_in_mid_window_bit_for_bit():
    result = run(ROOT / "examples" / "demo" / "demo.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "resumed at" in result.stdout and ", 0 into a window" not in result.stdout
    assert result.stdout.count("identical") == 6


def torchrun(*arguments):
    address = "--master-addr=127.0.0.1", "--master-port=29500", "--local-addr=127.0.0.1"
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2"
    return run(*launcher, *address, FSDP, *arguments, prefix=loopback_only())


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

"""`relume rehearse` on torch scripts, each of which it has to start four times or more."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from loopback import loopback_only

ROOT = Path(__file__).parents[2]
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--master-addr=127.0.0.1", "--master-port=29500", "--local-addr=127.0.0.1"),
]
WITH_WORKERS = """
import os, torch, relume
from torch.utils.data import DataLoader, DistributedSampler

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
optimizer = torch.optim.Adam(model.parameters())
data = torch.randn(64, 3)
loader = DataLoader(data, 2, sampler=DistributedSampler(data), num_workers=1)
with relume.Run("run", keep_last=1) as run:
    step, state = run.resume({"model": model, "optimizer": optimizer, "rng": relume.RNG()})
    while True:
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()
            step += 1
            run.save(step, state)
"""


def rehearse(folder, *arguments, saves=2, prefix=()):
    relume = [sys.executable, "-m", "relume_tools", "rehearse", "--json", f"--saves={saves}"]
    command = [*prefix, *relume, "run", "--", sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1) and not (folder / "run").exists()
    assert [one for one in psutil.process_iter(["cwd"]) if one.info["cwd"] == str(folder)] == []
    return report


def test_the_demo_passes(tmp_path):
    report = rehearse(tmp_path, ROOT / "examples" / "demo" / "train.py", "run", saves=3)
    assert report["ok"] and not report["warnings"] and not report["notes"], report


@pytest.mark.parametrize(
    ("item", "named"),
    [
        ("optimizer", "no optimizer"),
        ("scheduler", "no scheduler"),
        ("ema", "weights in beside.ema"),
        ("pending", "relume_torch.Gradients"),
        ("sampler", "generator beside.sampler"),
        ("rng", "no RNG()"),
    ],
)
def test_each_item_that_the_demo_leaves_out_is_named(tmp_path, item, named):
    report = rehearse(tmp_path, ROOT / "tests" / "support" / "rehearsed_demo.py", "run", item)
    assert (report["outcome"], report["step"]) == ("inexact", 10), report
    assert named in report["causes"][0], report


def test_a_missing_loader_is_named_under_torchrun_with_workers(tmp_path):
    (tmp_path / "train.py").write_text(WITH_WORKERS)
    report = rehearse(tmp_path, *TORCHRUN, "train.py", prefix=loopback_only())
    assert report["step"] == 2 and "model/weight" in report["differences"], report
    assert len(report["causes"]) == 1 and "no loader" in report["causes"][0], report

"""What a save copies from a simulated CUDA device, and how often it waits. It is no timing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import targets
from timing import emptied

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def measure(folder: Path, rounds: int, device: str) -> None:
    if not (ROOT / "build" / "cuda" / "ready").exists():
        print("\nthe counts on simulated CUDA need `make cuda` first")
        return
    simulator = ROOT / "tests" / "cuda" / "simulator"
    command = [sys.executable, simulator, HERE / "crossings.py", emptied(folder)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(HERE)})
    counts = json.loads(output)
    print(f"\n{'1.49 GB on simulated CUDA':<34}{'copies of a byte':>17}{'waits':>7}  values")
    for name, own in counts.items():
        values = "right" if own["is_right"] else "wrong"
        print(f"  {name:<32}{own['copies']:>17.2f}{own['waits']:>7}  {values}", flush=True)
    ours = counts["Run.save"]
    targets.at_most(1, "simulated CUDA: copies of each byte in a background save", ours["copies"])
    targets.at_most(1, "simulated CUDA: waits for each device", ours["waits"])
    targets.floor("a bare loop that is right beside other streams", counts["a bare loop"]["waits"])

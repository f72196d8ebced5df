"""Kills a training run in mid-window, resumes it, and compares it with an unbroken one."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

KILL_AT = 71


def train(folder: Path, *options: str) -> int:
    script = Path(__file__).with_name("train.py")
    return subprocess.run([sys.executable, script, folder, *options], check=False).returncode


def contents(tree: object) -> Iterator[object]:
    """Give every key, value and tensor of a tree, in a form that is equal only bit for bit."""
    if isinstance(tree, torch.Tensor):
        yield tree.dtype, tree.shape, tree.numpy().tobytes()
    elif isinstance(tree, dict | list | tuple):
        for part in tree.items() if isinstance(tree, dict) else tree:
            yield from contents(part)
    else:
        yield repr(tree)


def main(folder: Path) -> int:
    print("1. An unbroken run", flush=True)
    if train(folder / "unbroken"):
        return 1

    print(f"2. The same run, until SIGKILL after microbatch {KILL_AT}", flush=True)
    if train(folder / "broken", f"--kill-at={KILL_AT}") != -signal.SIGKILL:
        return 1
    print("  killed")

    print("3. A new process, with other random weights and a rebuilt optimizer", flush=True)
    if train(folder / "broken", "--seed=1"):
        return 1

    print("4. The two final states")
    unbroken, resumed = (torch.load(folder / f"{name}.pt") for name in ("unbroken", "broken"))
    same = {
        name: [*contents(part)] == [*contents(resumed[name])] for name, part in unbroken.items()
    }
    for name, is_same in same.items():
        print(f"  {name:10}  {'identical' if is_same else 'DIFFERENT'}")
    if not all(same.values()):
        return 1
    print("The resumed run equals the unbroken one, bit for bit.")
    return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))

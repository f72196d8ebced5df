"""The manual's loop over a DataLoader, as a program. It tells of its progress through files."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import relume


class Samples(torch.utils.data.Dataset):
    """Each worker leaves its ID in the folder. In the scene `stuck`, it then hangs."""

    def __init__(self, folder, scene):
        self.folder, self.scene = folder, scene

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        (self.folder / f"worker-{os.getpid()}").touch()
        if self.scene == "stuck" and index >= 2:
            time.sleep(3600)
        if index == 0:
            with subprocess.Popen(["sleep", "3600"]) as decoder:
                decoder.terminate()
        return torch.tensor(index)


def train(folder, context, scene):
    loader = torch.utils.data.DataLoader(
        Samples(folder, scene),
        num_workers=2,
        multiprocessing_context=context,
        persistent_workers=scene == "persistent",
    )
    run = relume.Run(folder / "run")
    if scene == "after resume":
        run.resume({})
    if scene in ("after resume", "before the run"):
        loader = iter(loader)
    # Workers that are still there at exit are ended by multiprocessing, and not by the loader.
    global batches
    with run:
        batches = iter(loader)
        next(batches), next(batches)
        (folder / f"ready-{os.getpid()}").touch()
        while not run.stop_requested() and not (folder / "finish").exists():
            time.sleep(0.01)
        # More than the workers can have fetched ahead.
        seen = [] if scene == "stuck" else [int(next(batches)) for _ in range(10)]
        run.save(1, {"seen": seen})
    if scene == "plain":
        del batches
        assert not torch.multiprocessing.active_children()


if __name__ == "__main__":
    # Tests that are run in the background pass on an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    train(Path(sys.argv[1]), *sys.argv[2:])

"""A loop over a data loader, and the proof that it resumes exactly from each point."""

import gc
import warnings
from contextlib import contextmanager

import torch

import relume

EPOCHS = 3


def state_of(make_loader, seed):
    torch.manual_seed(seed)
    return {"loader": make_loader(), "rng": relume.RNG(), "epoch": 0}


def events(state):
    """Give each batch with a global draw, as dropout makes. None ends an epoch."""
    while state["epoch"] < EPOCHS:
        for batch in state["loader"]:
            values = batch["x"] if isinstance(batch, dict) else batch
            yield torch.as_tensor(values).tolist(), torch.rand(()).item()
        state["epoch"] += 1
        yield None


@contextmanager
def without_older_objects():
    """A save looks among all objects for the loop, and most are the frameworks' own."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@without_older_objects()
def inexact_points(path, make_loader, *, seed=0, points=None):
    """Save at each point of two epochs. Give those that are warned of; the rest must be exact."""
    unbroken = list(events(state_of(make_loader, seed)))
    warned = []
    for point in points or range(len(unbroken) * 2 // EPOCHS + 1):
        stream = events(saved := state_of(make_loader, seed))
        before = [next(stream) for _ in range(point)]
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always", relume.InexactWarning)
            relume.save(path, saved, overwrite=True)
            assert before + list(stream) == unbroken, f"the save at {point} changed the run"
            # A save straight after a restore must lose nothing either.
            again = relume.restore(path, state_of(make_loader, seed + 10))
            relume.save(path, again, overwrite=True)
            after = list(events(relume.restore(path, state_of(make_loader, seed + 20))))
        if any(issubclass(each.category, relume.InexactWarning) for each in told):
            warned.append(point)
        else:
            assert before + after == unbroken, f"resumed at {point}: {after} for {unbroken[point:]}"
    return warned

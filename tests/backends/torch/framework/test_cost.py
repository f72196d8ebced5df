"""A state of many small parts costs mostly Python calls, so those are counted."""

import cProfile
import pstats

import pytest
import torch
from torch import nn

import relume
from relume.plugin import capture

COUNT = 600


def modules():
    return nn.Sequential(*[nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(COUNT // 2)])


def stepped():
    model = modules()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def flat():
    return {f"t{index}": torch.ones(2) for index in range(COUNT)}


def calls(function, *arguments):
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return pstats.Stats(profile).total_calls / COUNT


@pytest.mark.parametrize(
    ("build", "to_capture", "to_restore"),
    [(modules, 80, 180), (stepped, 310, 990), (flat, 55, 155)],
)
def test_calls_for_each_parameter(path, build, to_capture, to_restore):
    relume.save(path, state := build())
    relume.restore(path, state)
    assert calls(capture, state) < to_capture
    assert calls(relume.restore, path, state) < to_restore

import torch

import relume
from relume_tools import rehearse
from torch_support import launch


def learn(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, 3)).square().sum().backward()
    state["optimizer"].step()


def make_state():
    torch.manual_seed(torch.distributed.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def with_and_without_generators():
    whole = rehearse(lambda: make_state() | {"rng": relume.RNG()}, learn)
    return whole.outcome, rehearse(make_state, learn).outcome


def test_the_ranks_of_a_job_rehearse_together():
    assert launch(2, with_and_without_generators) == [("exact", "inexact")] * 2

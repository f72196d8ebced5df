import pytest
import torch
from torch import nn

import relume
from relume_torch import Gradients
from torch_support import bits

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def build(seed, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4).cuda())
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), **options}]
    state = {"model": model, "optimizer": torch.optim.AdamW(groups)}
    return state | {"pending": Gradients(model), "rng": relume.RNG()}


def train(state, start, stop):
    model = state["model"]
    for done in range(start, stop):
        model[2](model[1](model[0](torch.randn(3, 4)).cuda())).sum().backward()
        if done % 2:
            state["optimizer"].step()
            state["optimizer"].zero_grad()
    return bits([model, state["optimizer"]])


def devices(state):
    slots = state["optimizer"].state
    return [
        [t.device for t in (p, p.grad, *slots[p].values())] for p in state["model"].parameters()
    ]


@pytest.mark.parametrize("options", [{}, {"capturable": True}, {"fused": True}], ids=str)
def test_a_model_on_two_devices_resumes_with_each_tensor_in_its_place(path, options):
    train(saved := build(0, **options), 0, 3)
    relume.save(path, saved)
    places, expected = devices(saved), train(saved, 3, 8)
    target = relume.restore(path, build(1, **options))
    assert devices(target) == places
    assert train(target, 3, 8) == expected


def test_a_save_waits_for_the_work_on_the_callers_stream(path):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 22, device="cuda")
        torch.cuda._sleep(1 << 28)
        relume.save(path, {"x": x.add_(1)})
    assert relume.load(path)["x"].all()


def test_staging_is_bounded_and_the_device_holds_no_second_copy(path):
    saved = torch.rand(1 << 27, device="cuda")
    target = torch.empty_like(saved)
    torch.cuda.reset_peak_memory_stats()
    held, pinned = torch.cuda.memory_allocated(), torch.cuda.host_memory_stats()
    relume.save(path, {"x": saved})
    relume.restore(path, {"x": target})
    assert torch.cuda.max_memory_allocated() == held
    key = "allocated_bytes.peak"
    assert torch.cuda.host_memory_stats()[key] - pinned.get(key, 0) < saved.nbytes // 2
    assert torch.equal(target, saved)


def test_the_target_chooses_the_device(path):
    relume.save(path, {"x": (saved := torch.rand(3, 5, device="cuda").T)})
    assert bits(relume.restore(path, {"x": torch.empty(5, 3)})["x"]) == bits(saved)
    assert relume.restore(path, {"x": None})["x"].is_cpu

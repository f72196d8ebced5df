import pytest
import torch
from torch import nn

import relume
from gpu_support import NEEDS_CUDA, write_late
from relume.plugin import capture, describe
from relume_torch import Gradients
from torch_support import bits

pytestmark = NEEDS_CUDA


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


def save_in_background(path, state, **options):
    with relume.Run(path) as run:
        run.save(1, state, **options)
    return path / "step-1"


def save_blocking(path, state, **options):
    relume.save(path, state, **options)
    return path


either_save = pytest.mark.parametrize("save", [save_blocking, save_in_background])


def views():
    """Every way for a tensor to lie in memory, in dtypes of every width."""
    values = torch.randn(6, 4, 10, device="cuda") * 50
    pairs = torch.complex(values, values.flip(0))
    dtypes = ["bool", "int8", "float8_e4m3fn", "bfloat16", "int32", "float64", "complex128"]
    return {name: values.to(getattr(torch, name)) for name in dtypes} | {
        "permuted": values.clone().permute(2, 0, 1),
        "stepped": values.clone()[1::2, :, 3:],
        "one of a column": values.clone()[:1, 0, 1].double()[::3],
        "expanded": values[0].clone().expand(3, 4, 10),
        "conjugate": pairs.clone().conj(),
        "stepped conjugate": pairs.clone().conj()[:, ::2],
        "negative": pairs.clone().conj().imag,
        "scalar": values.sum(),
        "empty": values[:0],
    }


@either_save
def test_every_view_comes_back(path, save):
    saved = views()
    folder = save(path, saved)
    assert bits(relume.restore(folder, views())) == bits(saved)


@either_save
@pytest.mark.parametrize("where", ["cuda", "pinned"])
def test_a_save_waits_for_what_other_streams_are_writing(path, save, where):
    x = torch.zeros(1000, device="cuda") if where == "cuda" else torch.zeros(1000).pin_memory()
    write_late(x, 7)
    assert (relume.load(save(path, {"x": x}))["x"] == 7).all()


def test_training_may_go_on_at_once_after_a_background_save(path):
    state = {"x": torch.ones(1 << 22, device="cuda"), "y": torch.ones(8, 3, device="cuda").T}
    with relume.Run(path) as run:
        for step in (1, 2):
            run.save(step, state)
            for tensor in state.values():
                tensor.add_(1)
    for step in (1, 2):
        assert all((part == step).all() for part in relume.load(path / f"step-{step}").values())


def test_a_restore_lands_after_other_streams_and_before_it_returns(path):
    relume.save(path, {"x": torch.ones(1000)})
    write_late(target := torch.zeros(1000, device="cuda"), 7)
    relume.restore(path, {"x": target})
    with torch.cuda.stream(torch.cuda.Stream()):
        assert target.cpu().eq(1).all()
    torch.cuda.synchronize()
    assert target.cpu().eq(1).all()


def fingerprints(state):
    leaves = capture(state, trainable=[], omit=["**"]).record.leaves
    return {name: leaf.fingerprint for name, leaf in leaves.items()}


def test_the_device_takes_the_same_fingerprints_as_the_host():
    state = views() | {"long": torch.randn((1 << 23) + 5, 1, device="cuda").bfloat16()}
    on_host = {name: x.resolve_conj().resolve_neg().cpu() for name, x in state.items()}
    assert all(fingerprints(state).values())
    assert fingerprints(state) == fingerprints(on_host)


def test_the_fingerprints_of_parts_add_up():
    array = describe(values := torch.randn(5, 7, device="cuda"))
    total = sum(array.start_fingerprint(box)() for box in array.boxes[0].split(3))
    assert f"{total % 2**64:016x}" == fingerprints({"w": values.cpu()})["w"]


def test_a_base_that_was_omitted_on_the_host_is_checked_on_the_device(path):
    model = nn.Linear(9, 5).requires_grad_(False)
    relume.save(path, {"model": model}, omit=["model"])
    relume.restore(path, {"model": model.cuda()})
    model.weight[4, 8] *= -1
    with pytest.raises(relume.ContractError, match="load the same base"):
        relume.restore(path, {"model": model})


def test_the_devices_generator_resumes(path):
    torch.rand(3, device="cuda")
    relume.save(path, {"rng": relume.RNG()})
    expected = torch.rand(3, device="cuda")
    relume.restore(path, {"rng": relume.RNG()})
    assert torch.equal(torch.rand(3, device="cuda"), expected)

"""Two ranks that train on CUDA. Over gloo they can share one device."""

import runpy
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard

import relume
from gpu_support import NEEDS_CUDA
from relume.plugin import capture
from relume_torch import Gradients
from torch_support import bits, launch

pytestmark = NEEDS_CUDA


def take_device(first):
    torch.cuda.set_device((first + dist.get_rank()) % torch.cuda.device_count())


def build(seed, device, *, offload):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3))
    options = {"offload_policy": CPUOffloadPolicy()} if offload else {}
    fully_shard(model, mesh=init_device_mesh("cuda", (2,)), **options)
    torch.cuda.manual_seed(seed + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    return {"model": model, "optimizer": optimizer, "rng": relume.RNG()}


def tensors(state):
    model, slots = state["model"], state["optimizer"].state
    found = [*model.parameters(), *model.buffers()]
    found += [slot for own in model.parameters() for _, slot in sorted(slots[own].items())]
    return [own.to_local() if hasattr(own, "to_local") else own for own in found]


def train(state):
    for _ in range(2):
        state["model"](torch.randn(4, 6, device="cuda")).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return bits(tensors(state))


def places(state):
    return [(tensor.device.type, tensor.is_pinned()) for tensor in tensors(state)]


def resume_from_the_meta_device(folder):
    for offload in (False, True):
        take_device(1)
        train(saved := build(0, "cpu", offload=offload))
        with relume.Run(folder / str(offload)) as run:
            run.save(2, saved)
        expected = train(saved)
        take_device(5)
        target = build(1, "meta", offload=offload)
        with relume.Run(folder / str(offload)) as run:
            run.resume(target)
        assert [kind for kind, _ in places(target)] == [kind for kind, _ in places(saved)]
        assert places(target)[0] == places(saved)[0]
        assert train(target) == expected
        target["model"].double()


def test_fsdp2_resumes_from_the_meta_device_on_other_devices_with_all_in_its_place(tmp_path):
    launch(2, resume_from_the_meta_device, tmp_path)


def place_a_subclass(path):
    take_device(0)
    scaled = runpy.run_path(str(Path(__file__).with_name("test_subclasses.py")))["scaled"]

    def model_on(device):
        with torch.device(device):
            (model := nn.Linear(4, 4)).register_buffer("table", scaled(0))
        return fully_shard(model, mesh=init_device_mesh("cuda", (2,)))

    relume.save(path, saved := model_on("cuda"))
    target = relume.restore(path, model_on("meta"))
    assert target.table.is_cuda and target.table.codes.is_cuda
    assert bits(target.table.codes) == bits(saved.table.codes)


def test_the_parts_of_a_subclass_on_the_meta_device_go_where_it_does(path):
    launch(2, place_a_subclass, path)


def resume_fsdp1(folder):
    take_device(0)

    def flattened(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(6, 5), nn.Dropout(), nn.Linear(5, 3)).cuda()
        model = FullyShardedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer, "rng": relume.RNG()}

    train(saved := flattened(0))
    with relume.Run(folder) as run:
        run.save(2, saved)
        expected = train(saved)
        assert train(run.resume(flattened(1))[1]) == expected


def test_fsdp1_resumes(path):
    launch(2, resume_fsdp1, path)


def save_while_reducing(folder):
    take_device(0)
    state = build(0, "cpu", offload=False)
    model = state["model"]
    # The reduction then runs on FSDP2's own stream, and nothing waits for it.
    model.set_is_last_backward(False)
    for _ in range(2):
        model(torch.randn(4, 6, device="cuda")).square().sum().backward()
    with relume.Run(folder) as run:
        run.save(1, {"model": model, "pending": Gradients(model)})
        torch.cuda.synchronize()
        target = build(1, "meta", offload=False)["model"]
        run.resume({"model": target, "pending": Gradients(target)})
    for own, restored in zip(model.parameters(), target.parameters(), strict=True):
        assert bits(restored.grad.to_local()) == bits(own.grad.to_local())


def test_gradients_that_fsdp2_is_still_reducing_are_saved_as_they_end(path):
    launch(2, save_while_reducing, path)


def omit_shards(folder):
    take_device(0)
    torch.manual_seed(0)
    model = nn.Linear(6, 5).requires_grad_(False)
    whole = capture({"model": model}, omit=["model"]).record.leaves["model/weight"].fingerprint
    fully_shard(model, mesh=init_device_mesh("cuda", (2,)))
    relume.save(folder, {"model": model}, omit=["model"])
    relume.restore(folder, {"model": model})
    with relume.open(folder) as checkpoint:
        assert checkpoint.leaves["model/weight"].fingerprint == whole


def test_the_fingerprints_of_shards_add_up_to_that_of_the_whole(path):
    launch(2, omit_shards, path)

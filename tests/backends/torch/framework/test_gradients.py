import pytest
import torch
from torch import nn

import relume
from relume_torch import Gradients
from torch_support import GLOO_AVERAGES, bits, launch


def build(width=2):
    layers = {"table": nn.Embedding(5, 2, sparse=True), "dense": nn.Linear(2, width)}
    return nn.ModuleDict(layers | {"idle": nn.Linear(2, 2)})


def backward(model):
    model["dense"](model["table"](torch.tensor([3, 1, 3]))).square().sum().backward()


def gradients(model):
    return bits([parameter.grad for parameter in model.parameters()])


def test_dense_sparse_zero_and_missing_gradients_and_the_window_come_back(path):
    backward(saved := build())
    saved["idle"].bias.grad = torch.zeros(2)
    assert not saved["table"].weight.grad.is_coalesced()
    relume.save(path, {"pending": Gradients(saved, 3, 1 / 3, 1024.0), "model": saved})

    target = build()
    target["idle"](torch.ones(2)).sum().backward()
    pending = relume.restore(path, {"pending": Gradients(target), "model": target})["pending"]
    assert (pending.microbatches, pending.weight, pending.scale) == (3, 1 / 3, 1024.0)
    assert gradients(target) == gradients(saved)
    for model in (saved, target):
        backward(model)
    assert gradients(target) == gradients(saved)


def test_gradients_alone_replace_the_stale_ones(path):
    relume.save(path, {"model": (model := build()), "pending": Gradients(model)})
    backward(model)
    relume.restore(path, {"pending": Gradients(model)})
    assert all(parameter.grad is None for parameter in model.parameters())


def test_another_shape_is_refused_before_any_change(path):
    backward(saved := build())
    relume.save(path, {"pending": Gradients(saved)})
    backward(target := build(width=3))
    before = gradients(target)
    with pytest.raises(relume.ContractError, match=r"pending/grad/dense.weight.*\(2, 2\)"):
        relume.restore(path, {"pending": Gradients(target)})
    assert gradients(target) == before


def test_a_model_that_is_built_during_the_restore(path):
    backward(saved := build())
    relume.save(path, {"model": saved, "pending": Gradients(saved, 1)})
    target = {
        "model": relume.Build(lambda state, _: build()),
        "pending": relume.Build(lambda state, _: Gradients(state["model"])),
    }
    assert gradients(relume.restore(path, target)["model"]) == gradients(saved)


@pytest.mark.parametrize("keep", ["pending", "pending/grad", "pending/grad/dense.*"])
def test_kept_gradients_outlast_the_restore_of_their_model(path, keep):
    relume.save(path, {"model": (saved := build()), "pending": Gradients(saved)})
    backward(target := build())
    before = bits([target["dense"].weight.grad, target["table"].weight.grad])
    relume.restore(path, {"model": target, "pending": Gradients(target)}, keep=[keep])
    assert bits(target) == bits(saved)
    assert bits(target["dense"].weight.grad) == before[1][0]
    assert bits(target["table"].weight.grad) == (bits(None) if "*" in keep else before[1][1])


def keep_unreduced(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    relume.save(folder / "sharded", state := {"model": model, "pending": Gradients(model)})
    for is_last in (False, True):
        model.set_requires_gradient_sync(is_last)
        model(torch.ones(2)).sum().backward()
        relume.restore(folder / "sharded", state, keep=["pending"])

    # DDP would never reduce the gradient of a parameter that was frozen when it was wrapped.
    (frozen := nn.Linear(2, 2)).bias.requires_grad_(False)
    target = {"model": nn.parallel.DistributedDataParallel(frozen)}
    report = relume.check(folder / "sharded", target, check_trainable="saved")
    return model.bias.grad.full_tensor().tolist(), report.ok


def test_unreduced_gradients_are_kept_and_ddp_is_not_unfrozen(tmp_path):
    gradient = [2, 2] if GLOO_AVERAGES else [4, 4]
    assert launch(2, keep_unreduced, tmp_path) == [(gradient, False)] * 2

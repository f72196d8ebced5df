"""Fails when torch moves a private attribute whose absence would otherwise go unnoticed.

The rest are read unconditionally, so that the tests of their feature fail.
"""

import inspect
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import relume
from relume_torch._private import fsdp2
from relume_torch._private.modules import (
    EXTRA_STATE,
    WRAPPERS,
    customises_loading,
    customises_saving,
)
from relume_torch._private.optimizers import BOOKKEEPING, inner_schedulers
from torch_support import launch


@pytest.mark.parametrize(("module", "name", "attribute"), WRAPPERS)
def test_each_wrapper_is_where_it_was(module, name, attribute):
    assert f"self.{attribute} = " in inspect.getsource(getattr(import_module(module), name))


def test_single_process_attributes():
    assert nn.modules.module._EXTRA_STATE_KEY_SUFFIX == EXTRA_STATE
    assert not customises_loading(nn.BatchNorm2d(1))
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    inner = [torch.optim.lr_scheduler.ConstantLR(optimizer)]
    assert [*inner_schedulers(torch.optim.lr_scheduler.ChainedScheduler(inner))] == inner
    for backend in (torch.cuda, torch.xpu):
        assert '"seed"' in inspect.getsource(backend._lazy_call)
    assert hasattr(
        import_module("torch.distributed._shard.sharded_tensor").ShardedTensor, "local_shards"
    )
    assert hasattr(torch.distributed._functional_collectives.AsyncCollectiveTensor, "trigger_wait")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch.optim", "LBFGS"),
        ("torch.amp", "GradScaler"),
        ("torch.distributed.optim", "ZeroRedundancyOptimizer"),
    ],
)
def test_the_bookkeeping_of_each_class_is_where_it_was(module, name):
    source = inspect.getsource(getattr(import_module(module), name))
    listed = BOOKKEEPING[f"torch:{name}"] - {"_join_config"}
    assert [attribute for attribute in listed if f"self.{attribute}" not in source] == []


def test_torchs_own_objects_have_no_attribute_that_is_taken_for_state(path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(1))).backward()
    scaler.step(optimizer)
    scaler.update()
    relume.save(path, [model, optimizer, scheduler, scaler])
    assert "attributes" not in str(relume.restore(path, [{}, {}, {}, {}]))


def sharded_attributes():
    model = fully_shard(nn.Linear(3, 3), mesh=init_device_mesh("cpu", (2,)))
    of_weight, _ = fsdp2.unsharded_gradients(model).values()
    model(torch.ones(3))
    assert fsdp2.is_fully_sharded(model) and not customises_saving(model)
    assert of_weight.record._unsharded_param is model.weight
    assert of_weight.record.mesh_info.shard_mesh_size == 2

    model = FullyShardedDataParallel(nn.Linear(3, 3), device_id=torch.device("cpu"))
    model(torch.ones(3)).sum().backward()
    with model.no_sync():
        model(torch.ones(3)).sum().backward()
    (flat,) = model.parameters()
    names = "_local_shard", "_saved_grad_shard", "_full_param_padded", "_shard_param_infos"
    return [name for name in (*names, "_fsdp_flattened") if not hasattr(flat, name)]


def test_sharded_attributes():
    assert launch(2, sharded_attributes) == [[], []]

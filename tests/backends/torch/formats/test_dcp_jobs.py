"""Jobs of real processes that write DCP's folders, with relume and with DCP's other writers."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import relume
from exact_trees import assert_exact
from torch_support import bits, launch

WHOLE = torch.arange(35.0).reshape(5, 7)
HAS_SAFETENSORS = torch.__version__ >= "2.9"


def sharded_state(seed, *, named=False):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(5, 5) for _ in range(2)), torch.nn.Linear(5, 1))
    model[1].weight = model[0].weight
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    parameters = model.named_parameters() if named else model.parameters()
    optimizer = torch.optim.AdamW(parameters, lr=0.1 + seed)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train_and_save(folder):
    saved = {}
    for named in (False, True):
        state = sharded_state(0, named=named)
        state["model"](torch.ones(5)).sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()
        with warnings.catch_warnings(action="error", category=relume.InexactWarning):
            relume.save(folder / f"named_{named}", state | {"step": 1}, format="dcp")
        saved[named] = bits(state)
    with pytest.warns(relume.InexactWarning, match="every rank the first one's 'rng'"):
        relume.save(folder / "rng", {"rng": relume.RNG()}, format="dcp")
    if HAS_SAFETENSORS:
        save_as_safetensors(folder)
    return saved


def save_as_safetensors(folder):
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {f"axis{axis}": distribute_tensor(WHOLE, mesh, [Shard(axis)]) for axis in (0, 1)}
    kind = SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(folder / "embedded", serialization_format=kind)
    dcp.save(state | {"step": 4}, storage_writer=writer)
    writer = dcp.HuggingFaceStorageWriter(str(folder / "by_rank"), save_distributed=True)
    dcp.save(state, storage_writer=writer)


def load_both_ways(folder):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    found = {}
    for named in (False, True):
        state = sharded_state(1, named=named)
        live = state["model"], state["optimizer"]
        weights, slots = get_state_dict(*live)
        wanted = {"model": weights, "optimizer": slots, "scheduler": state["scheduler"], "step": 0}
        dcp.load(wanted, checkpoint_id=folder / f"named_{named}")
        set_state_dict(*live, model_state_dict=weights, optim_state_dict=wanted["optimizer"])
        assert wanted["step"] == 1
        by_relume = relume.restore(folder / f"named_{named}", sharded_state(2, named=named))
        found[named] = bits(state), bits(by_relume)
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    return folder, launch(3, train_and_save, folder)[0]


def test_dcp_and_relume_load_on_two_ranks_what_three_wrote(job):
    folder, saved = job
    assert len([*(folder / "named_False").glob("__[012]_0.distcp")]) == 3
    assert relume.open(folder / "named_False").verify()
    found = launch(2, load_both_ways, folder)[1]
    for named, state in saved.items():
        assert found[named] == (state, state)


@pytest.mark.skipif(not HAS_SAFETENSORS, reason="this torch has no such writers")
@pytest.mark.parametrize("name", ["embedded", "by_rank"])
def test_shards_that_dcp_wrote_as_safetensors(job, name):
    folder = job[0] / name
    with relume.open(folder) as checkpoint:
        assert not checkpoint.verify()
        for axis in "01":
            assert_exact(checkpoint.read(f"axis{axis}"), WHOLE.numpy())
    second = sorted(file for file in folder.iterdir() if not file.name.startswith("."))[1]
    if name == "by_rank":
        with pytest.warns(UserWarning, match="one rank's shards"):
            relume.open(second)
    for damage in (lambda: second.write_bytes(second.read_bytes()[:-1]), second.unlink):
        damage()
        with pytest.raises(relume.CorruptError):
            relume.open(folder)

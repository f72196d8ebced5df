import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import relume
from exact_trees import assert_exact
from format_support import Trap, assert_damage_found, awkward_state, each_flip

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TWO_RANKS = """
import os, sys
import relume, torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

os.chdir(sys.argv[1])
rank = int(not (child := os.fork()))
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/meet", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
whole = torch.arange(35.0).reshape(5, 7)
rows, columns = (distribute_tensor(whole, mesh, [Shard(axis)]) for axis in (0, 1))
lone = distribute_tensor(torch.ones(1), mesh, [Shard(0)])
dcp.save({"rows": rows, "columns": columns, "lone": lone, "step": 4}, checkpoint_id="theirs")

target = relume.restore("theirs", {"rows": torch.zeros_like(columns)})
assert torch.equal(target["rows"].to_local(), columns.to_local())

relume.save("ranks", {"own": relume.PerRank(torch.full((2,), rank))})
if rank == 0:
    relume.save("alone", relume.open("ranks").record.tree, format="dcp", group=False)
dist.barrier()
target = relume.restore("alone", {"own": relume.PerRank(torch.full((2,), 9))})
assert target["own"].value.tolist() == [rank, rank]
dist.barrier()
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_job_reshards_the_folder_of_another_and_one_rank_writes_alone(tmp_path):
    subprocess.run([sys.executable, "-c", TWO_RANKS, tmp_path], check=True, timeout=300)
    whole = np.arange(35, dtype=np.float32).reshape(5, 7)
    found = dict(sorted(relume.load(tmp_path / "theirs").items()))
    assert_exact(found, {"columns": whole, "lone": np.float32([1]), "rows": whole, "step": 4})
    (tmp_path / "theirs" / "__1_0.distcp").unlink()
    with pytest.raises(relume.CorruptError, match=r"__1_0\.distcp is missing"):
        relume.open(tmp_path / "theirs")


def test_the_nesting_that_dcp_flattened_comes_back(path):
    tensors = {"a.b": torch.ones(2, dtype=torch.bfloat16), "none": torch.ones(0, 2)}
    groups = [{"betas": (0.9, 0.99), "params": ["a.b"]}]
    dcp.save({"model": tensors, "groups": groups, "n": torch.tensor(3)}, checkpoint_id=path)
    arrays = {"a.b": np.ones(2, ml_dtypes.bfloat16), "none": np.ones((0, 2), np.float32)}
    assert_exact(relume.load(path), {"model": arrays, "groups": groups, "n": np.array(3)})


def test_tensors_of_one_shape_keep_their_own_strides_and_checksums(path):
    rows = {f"r{n}": torch.full((2, 2), 7, dtype=torch.uint8) + n for n in range(3)}
    turned = {f"t{n}": (torch.arange(4, dtype=torch.uint8) + n).view(2, 2).T for n in range(3)}
    dcp.save(state := rows | turned, checkpoint_id=path)
    found = dict(sorted(relume.load(path).items()))
    assert_exact(found, {name: tensor.numpy() for name, tensor in state.items()})
    file = path / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(b"\x09" * 4, b"\x09" * 3 + b"\x08"))
    with pytest.raises(relume.CorruptError, match=r"r2: .*CRC"):
        relume.load(path)


def test_neither_its_values_nor_its_metadata_run_code(path, tmp_path):
    dcp.save({"w": torch.ones(1), "trap": Trap(tmp_path / "sprung")}, checkpoint_id=path)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    metadata.storage_meta.checkpoint_id = Trap(tmp_path / "sprung")
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert relume.load(path)["w"] == 1
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda item, place: setattr(place, "relative_path", "../x"), "not a file in its folder"),
        (lambda item, place: setattr(item, "size", torch.Size([1 << 40])), "hole"),
        (lambda item, place: setattr(item.chunks[0], "sizes", (1 << 40,)), "larger than its data"),
        (lambda item, place: setattr(place, "length", 1 << 40), "cut short"),
    ],
)
def test_metadata_that_lies_is_refused(path, change, cause):
    dcp.save({"w": torch.ones(1)}, checkpoint_id=path)
    metadata = dcp.FileSystemReader(path).read_metadata()
    change(metadata.state_dict_metadata["w"], *metadata.storage_data.values())
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(relume.CorruptError, match=cause):
        relume.open(path)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else torch.ones(1)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"w": torch.ones((1,) * 33)}, "33 axes, over the limit of 32"),
        (nested(102), "nested over 100 levels"),
    ],
    ids=["axes", "levels"],
)
def test_a_folder_past_a_limit_is_no_damage(path, state, cause):
    dcp.save(state, checkpoint_id=path)
    with pytest.raises(relume.UnsupportedError, match=cause):
        relume.load(path)


def test_a_folder_at_the_limits_is_read(path):
    dcp.save({"w": torch.ones((1,) * 32), **nested(100)}, checkpoint_id=path)
    assert sorted(len(leaf.keys) for leaf in relume.open(path).leaves.values()) == [1, 100]
    assert relume.load(path)["w"].ndim == 32


def test_dcp_loads_what_we_write(path, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    relume.save(path, awkward_state() | {"model": model, "step": 5}, format="dcp")
    state = {"model": other.state_dict(), "step": 0, "head": torch.zeros(2, 3)}
    dcp.load(state, checkpoint_id=path)
    assert torch.equal(other.weight, model.weight)
    assert (state["step"], state["head"].sum()) == (5, 15)
    dcp_to_torch_save(path, tmp_path / "a.pt")
    assert torch.equal(torch.load(tmp_path / "a.pt")["model"]["bias"], model.bias)


@pytest.mark.parametrize(
    "state",
    [
        awkward_state(),
        {"int4": np.ones(3, ml_dtypes.int4), "big": np.ones((), ">f8"), "no": np.ones(0, ">i2")},
        {"a": [{"b": 1}], "a.0.b": 2, "\ud800": np.ones(1)},
        [np.ones(1)],
        np.ones(1),
        {},
    ],
)
def test_what_we_write_comes_back_exactly(path, state):
    relume.save(path, state, format="dcp", metadata={"step": 3})
    assert_exact(relume.load(path), state)
    assert relume.open(path).verify()
    assert relume.open(path).metadata == {"step": 3}


def test_the_contract_is_kept(path):
    state = {"base": np.ones(4), "lora": np.arange(2.0)}
    relume.save(path, state, format="dcp", trainable=["lora"], omit=["base"])
    assert_exact(relume.restore(path, state | {"lora": np.zeros(2)}), state)
    with pytest.raises(relume.ContractError, match="train"):
        relume.restore(path, state, trainable=["**"])
    with pytest.raises(relume.UnsupportedError, match="atomically"):
        relume.save(path, state, format="dcp", overwrite=True)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp", "relume.json"])
def test_damage_to_any_file_is_found(path, name):
    relume.save(path, {"w": np.arange(2.0), "step": 1}, format="dcp")
    for _ in each_flip(path / name, step=11):
        assert_damage_found(path)
    (path / name).unlink()
    assert_damage_found(path)


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_a_folder_that_dcp_saved_over_reads_as_it_is_now(path):
    relume.save(path, {"w": np.ones(2)}, format="dcp")
    dcp.save({"v": torch.arange(2)}, checkpoint_id=path)
    assert_exact(relume.load(path), {"v": np.arange(2)})

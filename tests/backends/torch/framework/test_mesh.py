"""DTensors in every placement, judged by how torch itself distributes the whole tensor."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import relume
from torch_support import STRIDES_MAY_BE_UNEVEN, bits, launch

SHAPES = [(8, 4), (7, 3), (1, 5), (0, 2)]
PLACEMENTS = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2)]


def whole(shape):
    return torch.arange(1.0, 1 + np.prod(shape)).reshape(shape)


def spread(mesh, factor, shift=0):
    state = {}
    for shape in SHAPES:
        can_stride = STRIDES_MAY_BE_UNEVEN or shape == (8, 4)
        cases = list(product(PLACEMENTS if can_stride else PLACEMENTS[:-1], repeat=2))
        for n in range(len(cases)):
            case = cases[(n + shift) % len(cases)]
            tensor = distribute_tensor(whole(shape) * factor, mesh, case, src_data_rank=None)
            state[f"{shape}{n}"] = tensor
    return state


def local(state):
    return bits({name: tensor.to_local() for name, tensor in state.items()})


def placements(folder):
    mesh = init_device_mesh("cpu", (2, 2))
    relume.save(folder / "all", spread(mesh, 1))
    assert local(relume.restore(folder / "all", spread(mesh, 0, 5))) == local(spread(mesh, 1, 5))

    part = DeviceMesh("cpu", [1, 3])
    some, none = (distribute_tensor(whole((5, 2)) * n, part, [Shard(0)]) for n in (1, 0))
    scalar = distribute_tensor(torch.tensor(2.0), mesh)
    relume.save(folder / "part", {"x": some, "scalar": scalar})
    assert local(relume.restore(folder / "part", {"x": none})) == local({"x": some})

    line, rows = init_device_mesh("cpu", (4,)), 1 + dist.get_rank() % 2
    refused = {
        "Partial|P\\(sum": DTensor.from_local(torch.ones(2), line, [Partial()]),
        "shape=|tile|differ": DTensor.from_local(torch.ones(rows), line, [Shard(0)]),
        "true shape": DTensor.from_local(
            torch.ones(rows), line, [Shard(0)], shape=(6,), stride=(1,)
        ),
    }
    for words, tensor in refused.items():
        with pytest.raises(relume.UnsupportedError, match=words):
            relume.save(folder / "refused", {"x": tensor})
    with pytest.raises(relume.UnsupportedError, match="do not tile"):
        relume.save(folder / "refused", spread(mesh, 1), group=False)
    return True


def test_any_placement_is_saved_whole_and_restored_into_any_other(tmp_path):
    assert launch(4, placements, tmp_path) == [True] * 4
    saved = relume.load(tmp_path / "all")
    assert len(saved) == (64 if STRIDES_MAY_BE_UNEVEN else 43)
    assert all(np.array_equal(x, whole(x.shape)) for x in saved.values())
    assert np.array_equal(relume.load(tmp_path / "part")["x"], whole((5, 2)))
    assert not (tmp_path / "refused" / "manifest.json").exists()


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8))
    model[0].requires_grad_(False)
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optimizer": torch.optim.AdamW(model[1].parameters())}


def step(state):
    state["model"](torch.ones(2, 4)).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def from_plain(folder, names):
    found = [bits(relume.restore(folder / name, build(1))) for name in names]
    for name in ("plain.safetensors", "orbax"):
        found.append(bits(relume.restore(folder / name, build(1)["model"])))
    relume.save(folder / "omitted", state := step(build(0)), omit=["model/0"])
    relume.save(folder / "sharded", {"model": state["model"]})
    return found, bits(state)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    import jax.numpy as jnp
    import orbax.checkpoint as ocp
    import torch.distributed.checkpoint as dcp

    folder, state = tmp_path_factory.mktemp("mesh"), step(build(0))
    plain = {name: part.state_dict() for name, part in state.items()}
    torch.save(plain, folder / "plain.pt")
    save_file(plain["model"], folder / "plain.safetensors")
    with ocp.StandardCheckpointer() as checkpointer:
        arrays = {name: jnp.asarray(part.numpy()) for name, part in plain["model"].items()}
        checkpointer.save(folder / "orbax", arrays)
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(plain, checkpoint_id=folder / "dcp", no_dist=True)
    return folder, bits(state), *launch(3, from_plain, folder, ["plain.pt", "dcp"])[0]


def test_a_sharded_job_starts_from_plain_files(trained):
    _, plain, found, _ = trained
    assert found == [plain, plain, plain["model"], plain["model"]]


def test_the_fingerprint_of_an_omitted_base_survives_resharding(trained):
    folder, _, _, sharded = trained
    assert bits(relume.restore(folder / "omitted", build(0))) == sharded
    with pytest.raises(relume.ContractError, match="same base"):
        relume.restore(folder / "omitted", build(1))


def test_a_sharded_torch_checkpoint_restores_into_a_sharded_jax_tree(trained):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    folder, _, _, sharded = trained
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))
    target = {
        name: jax.ShapeDtypeStruct(
            shape, "float32", sharding=NamedSharding(mesh, PartitionSpec(*"ba"[: len(shape)]))
        )
        for name, (_, shape, _) in sharded["model"].items()
    }
    shardings = {name: part.sharding for name, part in target.items()}
    for name, array in relume.restore(folder / "sharded", {"model": target})["model"].items():
        assert array.sharding == shardings[name] and not array.is_fully_replicated
        assert np.asarray(array).tobytes() == sharded["model"][name][2]

"""Pickled objects of torch read as what they stand for, and no part of a file spoils the rest."""

import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from safetensors.torch import save_file

import relume
from exact_trees import assert_exact
from torch_support import bits, launch

WHOLE = torch.arange(8.0).reshape(4, 2)


def dump(state, path):
    path.write_bytes(pickle.dumps(state))


def save_distributed_tensors(folder):
    from torch.distributed._shard import sharded_tensor, sharding_spec
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    mesh, rank = init_device_mesh("cpu", (2,)), torch.distributed.get_rank()
    spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    state = {
        "copy": DTensor.from_local(WHOLE, mesh, [Replicate()]),
        "rows": DTensor.from_local(WHOLE.chunk(2)[rank].clone(), mesh, [Shard(0)]),
        "summand": DTensor.from_local(WHOLE, mesh, [Partial()]),
    }
    dump(state, folder / f"{rank}.pkl")
    torch.save(state | {"old": sharded_tensor.ones(spec, 4, 2)}, folder / f"{rank}.pt")
    torch.save({"rows": state["rows"]}, folder / f"rows{rank}.pt")
    with pytest.raises(relume.UnsupportedError, match="one rank's part"):
        relume.load(folder / f"rows{rank}.pt", trust=True)


def test_a_distributed_tensor_is_its_array_or_is_refused_alone(tmp_path):
    launch(2, save_distributed_tensors, tmp_path)
    for file, parts in {"1.pt": ["rows", "summand", "old"], "0.pkl": ["rows", "summand"]}.items():
        with relume.open(tmp_path / file) as checkpoint:
            assert {leaf.shape for leaf in checkpoint.leaves.values()} == {(4, 2)}
            assert_exact(checkpoint.read("copy"), WHOLE.numpy())
        for name in parts:
            target = {"copy": torch.zeros(4, 2), name: torch.zeros(4, 2)}
            with pytest.raises(relume.UnsupportedError, match=f"{name} is only one rank's part"):
                relume.restore(tmp_path / file, target)
            assert not target["copy"].any()


@pytest.mark.parametrize("save", [torch.save, dump])
def test_a_module_and_an_optimizer_that_were_pickled_whole(path, save):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    state = make()
    state["model"](WHOLE).square().sum().backward()
    state["optimizer"].step()
    save(state | {"seen": {WHOLE: 1}}, path)
    with pytest.warns(relume.InexactWarning, match="by position"):
        assert bits(relume.restore(path, make())) == bits(state)
    assert list(relume.load(path)["seen"].values()) == [1]


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="torch 2.7 has no float4")
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_packed_dtype_is_its_bytes_and_fills_a_tensor_of_its_own_kind(path, save):
    data = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    save({"packed": data.view(torch.float4_e2m1fn_x2), "w": WHOLE}, path)
    assert_exact(
        sorted(relume.load(path).items()), [("packed", data.numpy()), ("w", WHOLE.numpy())]
    )
    target = torch.zeros_like(data)
    relume.restore(path, {"packed": target.view(torch.float4_e2m1fn_x2)})
    assert torch.equal(target, data)
    with pytest.raises(relume.ContractError, match="float4"):
        relume.restore(path, {"packed": torch.zeros(2, 3)}, cast=True)


def test_a_tensor_with_no_values_spoils_nothing_and_fills_nothing(path):
    torch.save({"w": WHOLE, "unmade": torch.ones(2, device="meta")}, path)
    assert_exact(relume.load(path)["w"], WHOLE.numpy())
    assert not relume.check(path, {"unmade": torch.ones(2)})


def by_dcp(state, path):
    torch.distributed.checkpoint.save(state, checkpoint_id=path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("save", [torch.save, dump, by_dcp])
def test_rare_kinds_of_tensor_are_read(path, save):
    state = {"fp8": WHOLE.to(torch.float8_e4m3fn).T, "complex": WHOLE * 1j}
    if save is by_dcp:
        state["quantised"], data = torch.quantize_per_tensor(WHOLE, 1, 0, torch.qint8), range(8)
    else:
        state["quantised"] = torch.quantize_per_tensor(WHOLE, 1, 0, torch.quint4x2)
        data = b"\x10\x32\x54\x76"
    save(state, path)
    found = relume.load(path)
    assert np.array_equal(found["fp8"].astype(np.float32), WHOLE.numpy().T)
    assert_exact(found["complex"], state["complex"].numpy())
    assert found["quantised"]["args"][0].tolist() == [*data]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_conjugate_view_is_its_values_or_is_refused_alone(tmp_path):
    state = {"w": WHOLE, "view": (WHOLE * 1j).conj()}
    by_dcp(state, tmp_path / "dcp")
    dump(state, file := tmp_path / "pickle")
    assert_exact(relume.open(file).read("w"), WHOLE.numpy())
    with pytest.raises(relume.UnsupportedError, match=r"^view is .* pass trust=True"):
        relume.load(file)
    for found in (relume.load(tmp_path / "dcp"), relume.load(file, trust=True)):
        assert np.array_equal(found["view"], WHOLE.numpy() * -1j)


def test_a_dtype_of_a_later_torch_is_refused_alone(path):
    state = {"w": WHOLE, "new": WHOLE.to(torch.uint16)}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"uint16", b"posit8"))
    assert_exact(relume.open(path).read("w"), WHOLE.numpy())
    with pytest.raises(relume.UnsupportedError, match="new is a kind of tensor"):
        relume.load(path)


def test_the_first_releases_paths_into_a_pickled_module_still_lead_there(path):
    dump({"model": (model := torch.nn.Sequential(torch.nn.Linear(2, 2)))}, path)
    sources = {"layer": "model/_modules/0/_parameters"}
    layer = relume.restore(path, {"layer": torch.nn.Linear(2, 2)}, sources=sources)["layer"]
    assert bits(layer) == bits(model[0])
    assert relume.open(path).read("model/_modules/0/_parameters/bias").shape == (2,)


def test_six_bit_floats_are_their_bytes(path):
    header = b'{"a":{"dtype":"F6_E2M3","shape":[2,2],"data_offsets":[0,3]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"abc")
    assert_exact(relume.load(path), {"a": np.frombuffer(b"abc", np.uint8)})

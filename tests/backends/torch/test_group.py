"""The engine, and what goes wrong between real ranks."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import relume
from relume_torch import Gradients
from relume_torch._group import TorchEngine
from relume_torch._private.stores import store_of
from torch_support import bits, launch


def messages():
    rank, group = dist.get_rank(), TorchEngine().connect(None, 200)
    large = [bytes([r + 1]) * (9 << 20) + b"end" for r in range(2)]
    assert group.all_gather("large", large[rank]) == large
    for odd in (b"", b"\xff" * 4):
        assert group.all_gather("odd", odd) == [odd, odd]

    # Each rank waits in one thread for what the other sends only after a collective and a round.
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(group.all_gather, f"tag {rank}", b"early")
        dist.all_reduce(torch.ones(1))
        dist.new_group()
        assert group.all_gather(f"tag {1 - rank}", b"late")[1 - rank] == b"early"
        assert waiting.result()[1 - rank] == b"late"

    store, counts = store_of(dist.group.WORLD), []
    for _ in range(30):
        group.all_gather("many", b"x")
        counts.append(store.num_keys())
    assert counts[-1] <= counts[2] + 8

    # A restarted job finds the last life's keys in the store, under the same prefix.
    for life in (b"first", b"second"):
        dist.barrier()
        if rank == 1 and life == b"second":
            with pytest.raises(relume.GroupError, match="rank 0 did not"):
                TorchEngine().connect(None, 0.2).all_gather("life", b"alone")
        dist.barrier()
        assert TorchEngine().connect(None, 200).all_gather("life", life) == [life, life]
    return True


def test_messages_of_any_size_from_any_thread_in_any_life_of_the_job():
    assert launch(2, messages) == [True, True]


def subgroups(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    odd = dist.new_group([1, 3])
    for name, group in {"row": mesh["b"], "column": mesh.get_group("a"), "all": mesh}.items():
        index = {"row": rank // 2, "column": rank % 2, "all": 0}[name]
        relume.save(folder / f"{name}{index}", {"rank": rank}, group=group)
        assert relume.restore(folder / f"{name}{index}", {"rank": -1}, group=group)["rank"] == rank
    if rank % 2:
        relume.save(folder / "odd", {"rank": rank}, group=odd)
    else:
        with pytest.raises(relume.GroupError, match="not in the group"):
            relume.save(folder / "odd", {"rank": rank}, group=odd)
    relume.save(folder / f"alone{rank}", {"rank": rank}, group=False)
    return True


def test_subgroups_and_meshes(tmp_path):
    assert launch(4, subgroups, tmp_path) == [True] * 4
    firsts = {name: relume.load(tmp_path / name)["rank"] for name in ("row1", "odd", "alone3")}
    assert firsts == {"row1": 2, "odd": 1, "alone3": 3}


class Fatal:
    def __init__(self, how):
        self.how = how

    def state_dict(self):
        if self.how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "fails":
            raise KeyError("no state")
        return {}

    def load_state_dict(self, state):
        pass


def faults(folder, victim):
    rank, path = dist.get_rank(), folder / "checkpoint"

    def save(how=None, *, to=path, timeout=200):
        state = {"x": torch.ones(3), "odd": Fatal(how if rank == victim else None)}
        relume.save(to, state, overwrite=True, timeout=timeout)

    if rank == 0:
        with pytest.raises(relume.GroupError, match=r"^rank 1, rank 2 did not.*group=False"):
            save(timeout=0.2)
    dist.barrier()
    relume.save(path, {"x": torch.zeros(3)})
    if rank == 0:
        with pytest.raises(relume.GroupError, match=r"^rank 1, rank 2 did not.*group=False"):
            save(timeout=0.2)
    dist.barrier()

    with pytest.raises(KeyError if rank == victim else relume.GroupError, match="no state"):
        save("fails")
    with pytest.raises(relume.GroupError, match="same path"):
        save(to=folder / f"other{rank == victim}")

    # One path that leads to another folder on each rank is a file system that is not shared.
    (folder / f"disk{rank}").mkdir()
    os.chdir(folder / f"disk{rank}")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(relume.Error, match="share"):
        patch.setattr(os.path, "realpath", os.fspath)
        save(to="/proc/self/cwd/checkpoint")

    dist.barrier()
    with pytest.raises(relume.GroupError) as caught:
        save("dies", timeout=2)
    return str(caught.value)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_never_calls_fails_strays_or_dies_is_named(tmp_path, victim):
    errors = launch(3, faults, tmp_path, victim)
    assert errors.pop(victim) is None
    assert all(f"rank {victim}" in text for text in errors)
    assert list(tmp_path.rglob("manifest.json")) == [tmp_path / "checkpoint" / "manifest.json"]
    assert np.array_equal(relume.load(tmp_path / "checkpoint")["x"], np.zeros(3))


def stage(seed, names):
    torch.manual_seed(seed)
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in names})
    optimizer = torch.optim.Adam(model.parameters())
    return {"model": model, "optimizer": optimizer, "pending": Gradients(model)}


def described(state):
    slots = state["optimizer"].state
    return {name: bits([p, p.grad, slots[p]]) for name, p in state["model"].named_parameters()}


def pipeline(path):
    rank = dist.get_rank()
    names = [["a", "b"], ["c"]][rank]
    state = stage(rank, names)
    sum(layer(torch.randn(3)).sum() for layer in state["model"].values()).backward()
    state["optimizer"].step()
    average = nn.Linear(3, 3)
    relume.save(path, state | {"ema": {rank: average}})
    target = relume.restore(path, stage(9, names) | {"ema": {rank: nn.Linear(3, 3)}})
    assert described(target) == described(state) and bits(target["ema"]) == bits({rank: average})
    return described(state), bits(average)


def test_pipeline_stages_and_one_average_per_replica_unite(path):
    (first, _), (second, average) = launch(2, pipeline, path)
    assert described(relume.restore(path, stage(9, "cab"))) == first | second
    model = relume.restore(path, {"model": nn.Linear(3, 3)}, sources={"model": "ema/1"})["model"]
    assert bits(model) == average


def replicas(path):
    def build():
        return nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))

    model = build()
    model(torch.randn(4, 2) + dist.get_rank()).sum().backward()
    relume.save(path, {"model": model, "own": relume.PerRank(torch.tensor(dist.get_rank()))})
    target = relume.restore(path, {"model": build(), "own": relume.PerRank(None)})
    assert bits(target["model"]) == bits(model) and target["own"].value == dist.get_rank()
    return bits(model.module)


def test_buffers_are_per_rank_and_resize_to_the_first(path):
    first, second = launch(2, replicas, path)
    assert first != second
    assert bits(relume.restore(path, {"model": nn.BatchNorm1d(2)})["model"]) == first
    with pytest.raises(relume.ContractError, match=r"own.*on_resize"):
        relume.restore(path, {"own": relume.PerRank(None)})

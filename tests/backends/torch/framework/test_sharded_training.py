"""Every kind of data parallelism, stopped in the middle of a window, on real gloo ranks."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import relume
from relume_torch import Gradients
from torch_support import GLOO_AVERAGES, STRIDES_MAY_BE_UNEVEN, bits, launch

WINDOW = 3
HIDDEN = 6 if STRIDES_MAY_BE_UNEVEN else 8
CPU = torch.device("cpu")


class Net(nn.Module):
    """It has uneven and empty shards, a tie, and a parameter that is never used."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(5, 5)
        self.block = nn.Sequential(nn.Linear(5, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 5))
        self.again = nn.Linear(5, 5)
        self.again.weight = self.embed.weight
        self.head = nn.Linear(5, 1)
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.head(self.again(self.block(self.embed(x))))


def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def fsdp2(model, on=None, **options):
    on = on or mesh(dist.get_world_size())
    fully_shard(model.block, mesh=on, **options)
    return fully_shard(model, mesh=on, **options)


def with_tp(model):
    both = mesh(dist.get_world_size() // 2, 2)
    parallelize_module(model.block, both["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model.data_rank = both["outer"].get_local_rank()
    return fsdp2(model, both["outer"])


def fsdp1(model, **options):
    model.block = FSDP1(model.block, device_id=CPU, **options)
    return FSDP1(model, device_id=CPU, **options)


def recomputed_and_partly_frozen(wrap, model):
    model.block[0].requires_grad_(False)
    model.block = checkpoint_wrapper(model.block)
    return wrap(model)


def hybrid_fsdp1(model):
    return fsdp1(model, sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh(2, 2))


def bf16(reduce_dtype):
    return partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype))


def ddp(model):
    model.unused.requires_grad_(False)
    return DistributedDataParallel(model)


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": ddp,
    "zero": ddp,
    "fsdp2": fsdp2,
    "fsdp2-bf16": bf16(None),
    "fsdp2-bf16-fp32": bf16(torch.float32),
    "hsdp": lambda model: fsdp2(model, mesh(2, 2)),
    "fsdp2-tp": with_tp,
    "fsdp2-frozen": partial(recomputed_and_partly_frozen, fsdp2),
    "fsdp1": fsdp1,
    "fsdp1-hybrid": hybrid_fsdp1,
    "fsdp1-frozen": partial(recomputed_and_partly_frozen, partial(fsdp1, use_orig_params=True)),
    "fsdp1-orig": partial(fsdp1, use_orig_params=True),
    "fsdp1-zero2": partial(
        fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP
    ),
    "fsdp1-replicas": partial(
        fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD
    ),
    "fsdp1-bf16": partial(fsdp1, mixed_precision=MixedPrecision(torch.bfloat16, torch.float32)),
}


def build(kind, seed):
    torch.manual_seed(seed)
    model = WRAPPERS[kind](Net())
    if kind == "zero":
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = ZeroRedundancyOptimizer(trained, torch.optim.AdamW, lr=0.1)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return {"model": model, "optimizer": optimizer, "gradients": Gradients(model)}


def train(state, start, stop, pattern):
    """Run micro-steps. The pattern says which ones of a window reduce their gradients."""
    model, gradients = state["model"], state["gradients"]
    for step in range(start, stop):
        sync = pattern[step % WINDOW] == "r"
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(sync)
        seed = step * 10 + getattr(model, "data_rank", dist.get_rank())
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(seed))
        with model.no_sync() if hasattr(model, "no_sync") and not sync else nullcontext():
            model(x).float().square().mean().backward()
        gradients.microbatches += 1
        gradients.weight += 1 / 3
        if step % WINDOW == WINDOW - 1:
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            gradients.microbatches, gradients.weight = 0, 0.0


def local_bits(state):
    """Give this rank's own memory, read without relume."""
    optimizer = getattr(state["optimizer"], "optim", state["optimizer"])
    tensors = []
    for parameter in state["model"].parameters():
        tensors += [parameter, *optimizer.state.get(parameter, {}).values()]
    return bits([getattr(tensor, "_local_tensor", tensor) for tensor in tensors])


def resume_in_place(folder, cases):
    for kind, pattern in cases:
        path = folder / f"{kind}-{pattern}"
        unbroken, first = build(kind, 0), build(kind, 0)
        train(unbroken, 0, 9, pattern)
        train(first, 0, 5, pattern)
        relume.save(path, first)
        train(first, 5, 9, pattern)
        assert local_bits(first) == local_bits(unbroken), f"{path.name}: saving changed the run"

        fresh = relume.restore(path, build(kind, 1))
        assert (fresh["gradients"].microbatches, fresh["gradients"].weight) == (2, 2 / 3)
        relume.save(folder / f"{path.name}-again", fresh)
        train(fresh, 5, 9, pattern)
        assert local_bits(fresh) == local_bits(unbroken), f"{path.name}: a new model drifts"

        # A rollback into a model with stale gradients, whose parameters are gathered.
        train(first, 9, 11, pattern)
        with torch.no_grad():
            first["model"](torch.ones(1, 5))
        relume.restore(path, first)
        train(first, 5, 9, pattern)
        assert local_bits(first) == local_bits(unbroken), f"{path.name}: a rollback drifts"

        train(fresh, 9, 10, pattern)
        for state in (fresh, unbroken):
            relume.restore(path, {key: state[key] for key in ("model", "optimizer")})
            train(state, 8, 9, pattern)
        assert local_bits(fresh) == local_bits(unbroken), f"{path.name}: stale gradients survive"
    return True


def arrays(path):
    with relume.open(path) as checkpoint:
        return {name: leaf.read().tobytes() for name, leaf in checkpoint.record.leaves.items()}


TWO_RANKS = [
    *(
        (kind, pattern)
        for kind in ("fsdp2", "fsdp1", "fsdp1-orig")
        for pattern in ("rrr", "uur", "rur")
    ),
    ("ddp", "rrr"),
    ("ddp", "uur"),
    ("zero", "rrr"),
    ("fsdp2-bf16", "uur"),
    ("fsdp2-bf16-fp32", "uur"),
    ("fsdp1-zero2", "uur"),
    ("fsdp1-bf16", "uur"),
    ("fsdp1-frozen", "uur"),
    ("fsdp2-frozen", "uur"),
    ("fsdp1-replicas", "uur"),
]
FOUR_RANKS = [
    # torch 2.7 cannot train with HSDP on gloo.
    *([("hsdp", "rrr"), ("hsdp", "uur")] if GLOO_AVERAGES else []),
    ("fsdp2-tp", "rrr"),
    ("fsdp2-tp", "uur"),
    ("fsdp1-hybrid", "uur"),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    assert launch(2, resume_in_place, folder, TWO_RANKS) == [True] * 2
    assert launch(4, resume_in_place, folder, FOUR_RANKS) == [True] * 4
    return folder


def reshard(folder, sources, kinds):
    for source in sources:
        for kind in kinds:
            state = relume.restore(folder / source, build(kind, 1))
            relume.save(folder / f"{source}-as-{kind}-{dist.get_world_size()}", state)
    flat = relume.restore(folder / "fsdp1-rrr", build("fsdp1", 1))
    relume.save(folder / f"flat-{dist.get_world_size()}", flat)
    zero = relume.restore(folder / "zero-rrr", build("zero", 1))
    relume.save(folder / f"zero-{dist.get_world_size()}", zero)
    for source in ("fsdp2-uur", "fsdp2-bf16-fp32-uur", "ddp-uur", "fsdp1-uur", "fsdp1-orig-rur"):
        state = build(source[:-4], 1)
        before = local_bits(state)
        with pytest.raises(relume.ContractError, match="unreduced") as caught:
            relume.restore(folder / source, state, on_resize="first")
        assert not caught.value.modified
        assert local_bits(state) == before
        del state["gradients"]
        relume.restore(folder / source, state)
    return True


def test_each_mode_resumes_bit_for_bit_and_reduced_state_reshards(saved):
    for kind, pattern in TWO_RANKS + FOUR_RANKS:
        assert arrays(saved / f"{kind}-{pattern}-again") == arrays(saved / f"{kind}-{pattern}")

    sources = ["fsdp2-rrr", "fsdp2-tp-rrr", "fsdp1-rrr"]
    for size in (1, 3):
        kinds = ["plain", "fsdp2", "fsdp1-orig"]
        assert launch(size, reshard, saved, sources, kinds) == [True] * size
        assert arrays(saved / f"zero-{size}") == arrays(saved / "zero-rrr")
        assert arrays(saved / f"flat-{size}") == arrays(saved / "fsdp1-rrr")
        for source in sources:
            for kind in kinds:
                assert arrays(saved / f"{source}-as-{kind}-{size}") == arrays(saved / source)


def true_values(path, kind):
    state = build(kind, 0)
    train(state, 0, 4, "rrr")
    relume.save(path, state)
    model = state["model"]
    with FSDP1.summon_full_params(model, with_grads=True) if "fsdp1" in kind else nullcontext():
        return {
            name.replace("_fsdp_wrapped_module.", ""): bits([parameter, parameter.grad])
            for name, parameter in model.named_parameters()
            if name.endswith(("weight", "bias"))
        }


@pytest.mark.parametrize(("kind", "size"), [("fsdp2-tp", 4), ("fsdp1-orig", 3)])
def test_a_plain_model_gets_the_values_that_torch_itself_gathers(path, kind, size):
    expected = launch(size, true_values, path, kind)[0]
    model = relume.restore(path, build("plain", 1))["model"]
    found = {name: bits([p, p.grad]) for name, p in model.named_parameters() if name != "unused"}
    assert found == expected


def expert_used_once(path):
    class Experts(nn.ModuleList):
        def forward(self, index):
            return self[index](torch.ones(2) + dist.get_rank()).sum()

    def build_experts():
        torch.manual_seed(0)
        experts = Experts(nn.Linear(2, 2) for _ in range(3))
        return DistributedDataParallel(experts, find_unused_parameters=True)

    unbroken, resumed = build_experts(), build_experts()
    with unbroken.no_sync():
        unbroken(dist.get_rank()).backward()
    relume.save(path, {"gradients": Gradients(unbroken)})
    relume.restore(path, {"gradients": Gradients(resumed)})
    for model in (unbroken, resumed):
        model(1).backward()
    return [bits([p.grad for p in model.parameters()]) for model in (unbroken, resumed)]


def test_ddp_reduces_a_gradient_that_only_one_rank_had_before_the_save(path):
    (unbroken, first), (_, second) = launch(2, expert_used_once, path)
    assert unbroken == first == second


def finalized_by_hand(path):
    saved, fresh = build("fsdp2-bf16-fp32", 0), build("fsdp2-bf16-fp32", 1)
    for state in (saved, fresh):
        state["model"].set_manual_backward_finalization(True)
    train(saved, 0, 2, "uur")
    relume.save(path, saved)
    relume.restore(path, fresh)
    with torch.no_grad():
        fresh["model"](torch.ones(1, 5))
    for state in (saved, fresh):
        state["model"].set_requires_gradient_sync(True)
        state["model"].finalize_backward()
    return [[bits(p.grad) for p in state["model"].parameters()] for state in (saved, fresh)]


@pytest.mark.skipif(not hasattr(FSDPModule, "finalize_backward"), reason="it needs torch 2.15")
def test_restored_gradients_are_reduced_by_finalize_backward(path):
    unbroken, resumed = launch(2, finalized_by_hand, path)[0]
    assert resumed == unbroken
    assert unbroken.count(bits(None)) == 1  # the unused parameter


def special_cases(folder):
    state = build("fsdp2", 0)
    train(state, 0, 4, "uur")
    with torch.no_grad():
        state["model"](torch.ones(1, 5))
    relume.save(folder / "gathered", state)
    train(state, 4, 9, "uur")

    with torch.device("meta"):
        model = Net()
    fsdp2(model)
    optimizer = torch.optim.AdamW(model.parameters())
    target = {"model": model, "optimizer": optimizer, "gradients": Gradients(model)}
    collectives = dist.group.WORLD._get_sequence_number_for_group()
    relume.restore(folder / "gathered", target)
    assert dist.group.WORLD._get_sequence_number_for_group() == collectives
    assert model.again.weight is model.embed.weight
    model.unshard()
    assert model.head.weight.grad.shape == (1, 5)
    model.reshard()
    train(target, 4, 9, "uur")
    assert local_bits(target) == local_bits(state)

    replicas = build("ddp", 0)
    train(replicas, 0, 1, "uur")
    relume.save(folder / "replicas", replicas)
    with pytest.raises(relume.ContractError, match="differs from rank to rank"):
        relume.restore(folder / "replicas", {"gradients": build("fsdp2", 0)["gradients"]})
    with pytest.raises(relume.ContractError, match="same kind of parallelism"):
        relume.restore(folder / "gathered", build("plain", 0))

    half = fsdp2(Net(), mesh(2, 1))
    half.set_requires_all_reduce(False)
    half(torch.ones(1, 5)).sum().backward()
    with pytest.raises(relume.UnsupportedError, match="not all-reduced"):
        relume.save(folder / "half", {"model": half, "gradients": Gradients(half)})

    flat = build("fsdp1-orig", 0)["model"]
    with (
        FSDP1.state_dict_type(flat, StateDictType.SHARDED_STATE_DICT),
        pytest.raises(relume.UnsupportedError, match=r"ShardedTensor.*the model that owns it"),
    ):
        relume.save(folder / "pieces", flat.state_dict())
    with pytest.raises(relume.UnsupportedError, match="FullyShardedDataParallel module itself"):
        relume.save(folder / "inner", {"model": flat.module.head})
    with FSDP1.summon_full_params(flat), pytest.raises(relume.UnsupportedError, match="summon"):
        relume.save(folder / "summoned", {"model": flat})

    norms = [
        parallelize_module(nn.LayerNorm(4), mesh(2), SequenceParallel(sequence_dim=0))
        for _ in range(2)
    ]
    norms[0](torch.randn(3, 4) + dist.get_rank()).to_local().square().sum().backward()
    assert norms[0].weight.grad.placements[0].is_partial()
    relume.save(folder / "partial", {"gradients": Gradients(norms[0])})
    relume.restore(folder / "partial", {"gradients": Gradients(norms[1])})
    before, after = (norm.weight.grad for norm in norms)
    assert (after.placements, bits(after.to_local())) == (
        before.placements,
        bits(before.to_local()),
    )
    return True


def test_meta_models_gathered_roots_partial_gradients_and_refusals(tmp_path):
    assert launch(2, special_cases, tmp_path) == [True, True]
    assert not any((tmp_path / name / "manifest.json").exists() for name in ("half", "inner"))

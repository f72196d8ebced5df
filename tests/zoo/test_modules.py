"""What a rehearsal cannot show of other libraries' modules: other targets, options and ranks."""

import os
import sys
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import relume
from torch_support import bits, launch

pytestmark = pytest.mark.filterwarnings("error::relume.InexactWarning")


def four_bit(seed, factor=1, nested=True):
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(seed)
    layer = Linear4bit(64, 64, compress_statistics=nested, quant_type="nf4")
    layer.weight.data *= factor
    return nn.Sequential(layer.to("cpu"))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ["own", "own.pt", "torch.pt"])
def test_a_4_bit_layer_gets_its_scales(tmp_path, name, nested):
    saved, x = four_bit(0, nested=nested), torch.ones(2, 64)
    if name == "torch.pt":
        torch.save(saved.state_dict(), tmp_path / name)
    else:
        relume.save(tmp_path / name, saved)
    for seed in range(1, 6):
        target = relume.restore(tmp_path / name, four_bit(seed, factor=seed, nested=nested))
        assert bits([target, target(x)]) == bits([saved, saved(x)])


@pytest.mark.parametrize("nested", [False, True])
def test_an_omitted_4_bit_base_is_told_from_its_double(path, nested):
    relume.save(path, {"m": four_bit(0, nested=nested)}, omit=["m/**"])
    relume.restore(path, {"m": four_bit(0, nested=nested)})
    with pytest.raises(relume.ContractError, match="same base"):
        relume.restore(path, {"m": four_bit(0, factor=2, nested=nested)})


def test_a_4_bit_layer_gets_its_scales_through_wrappers_and_hooks(path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    relume.save(path, saved := four_bit(0))
    target, x = nn.Sequential(checkpoint_wrapper(four_bit(1)[0])), torch.ones(2, 64)
    target.register_load_state_dict_post_hook(lambda module, keys: None)
    assert bits(relume.restore(path, target)(x)) == bits(saved(x))


def test_a_4_bit_weight_apart_from_its_layer_is_named(path):
    with pytest.warns(relume.InexactWarning, match=r"w: this Params4bit.*quant_state"):
        relume.save(path, {"w": four_bit(0)[0].weight})


def test_a_transformer_has_the_names_of_its_state_dict_and_no_warning(path):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    (saved := LlamaModel(config))(torch.ones(1, 3, dtype=torch.long))
    relume.save(path, saved)
    assert [*relume.load(path)] == [*saved.state_dict()]
    assert bits(relume.restore(path, LlamaModel(config))) == bits(saved)


def int8(seed):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(seed)
    quantize_(model := nn.Sequential(nn.Linear(8, 8)), Int8WeightOnlyConfig())
    return model


def test_int8_weights_come_from_torchs_own_file_and_into_nothing(path, tmp_path):
    saved, x = int8(0), torch.ones(2, 8)
    torch.save(saved.state_dict(), tmp_path / "old.pt")
    assert bits(relume.restore(tmp_path / "old.pt", int8(1))(x)) == bits(saved(x))
    relume.save(path, {"w": saved[0].weight})
    made = relume.restore(path, {"w": None})["w"]
    assert bits(made.dequantize()) == bits(saved[0].weight.dequantize())


def sharded(seed, kind, device="cpu"):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 16))
    if kind == "float8":
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        convert_to_float8_training(model, config=config)
    else:
        quantize_(model, int8_weight_only_quantized_training())
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters(), 0.1, foreach=False)
    return {"model": model, "optimizer": optimizer, "rng": relume.RNG()}


def train(state, kind):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    losses = []
    for _ in range(3):
        state["optimizer"].zero_grad()
        (loss := state["model"](torch.randn(16, 32)).square().mean()).backward()
        state["optimizer"].step()
        if kind == "float8":
            precompute_float8_dynamic_scale_for_fsdp(state["model"])
        losses.append(loss.item())
    return losses


def resume_sharded(path, kind):
    train(state := sharded(0, kind), kind)
    relume.save(path, state)
    wanted = train(state, kind)
    targets = state, sharded(1, kind), sharded(1, kind, "meta")
    return [train(relume.restore(path, target), kind) == wanted for target in targets]


def test_float8_weights_resume_under_fsdp2_and_load_into_a_plain_model(path):
    assert launch(2, resume_sharded, path, "float8") == [[True] * 3] * 2
    plain = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 16))
    relume.restore(path, {"model": plain})
    assert (plain[0].weight.detach().numpy() == relume.load(path)["model"]["0.weight"]).all()


def check_sharded(path):
    return str(relume.check(path, {"model": sharded(0, "int8")["model"]}, on_resize="first"))


def test_int8_shards_resume_under_fsdp2_and_are_not_resharded(path):
    assert launch(2, resume_sharded, path, "int8") == [[True] * 3] * 2
    assert "0.weight" in launch(1, check_sharded, path)[0]


def counted(*values):
    from torchmetrics import CatMetric, SumMetric

    model = nn.ModuleDict({"layer": nn.Linear(1, 1), "sum": SumMetric(), "all": CatMetric()})
    for value in values:
        model["sum"].update(value)
        model["all"].update(value)
    return model


@pytest.mark.parametrize("persistent", [False, True])
def test_a_metric_rolls_back_with_its_cached_result(path, persistent):
    saved, target = counted(1.0, 2.0), counted(5.0)
    for model in (saved, target):
        model["sum"].persistent(persistent)
        model["all"].persistent(persistent)
    relume.save(path, saved)
    assert target["sum"].compute() == 5
    relume.restore(path, target)
    assert (target["sum"].compute(), target["all"].compute().tolist()) == (3, [1, 2])


def test_an_unused_metric_resets_the_target_and_a_file_without_one_leaves_it(path, tmp_path):
    torch.save(counted(1.0).state_dict(), tmp_path / "old.pt")
    target = relume.restore(tmp_path / "old.pt", counted(5.0))
    assert target["sum"].compute() == 5
    relume.save(path, counted())
    assert relume.restore(path, target)["sum"].sum_value == 0


def test_a_model_without_the_metric_loads_with_a_warning(path):
    relume.save(path, counted(1.0))
    with pytest.warns(relume.InexactWarning, match="_metric_state"):
        relume.restore(path, nn.ModuleDict({"layer": nn.Linear(1, 1)}))


def test_another_metric_is_refused(path):
    from torchmetrics import ConfusionMatrix, MaxMetric

    (saved := ConfusionMatrix("multiclass", num_classes=3)).update(*[torch.arange(3)] * 2)
    relume.save(path, {"m": saved})
    for target in (MaxMetric(), ConfusionMatrix("multiclass", num_classes=4)):
        with pytest.raises(relume.ContractError, match="build the metric as it was saved"):
            relume.restore(path, {"m": target})


def test_weights_go_without_a_metrics_state(path, tmp_path):
    saved = counted(1.0)
    relume.save(path, saved)
    counted().load_state_dict({k: torch.from_numpy(v) for k, v in relume.load(path).items()})
    assert relume.open(path).read("sum._metric_state")["sum_value"] == 1
    with pytest.warns(relume.InexactWarning, match="_metric_state.*default format"):
        relume.save(tmp_path / "m.safetensors", saved)
    counted().load_state_dict(load_file(tmp_path / "m.safetensors"))
    restored = relume.restore(tmp_path / "m.safetensors", counted())
    assert torch.equal(restored["layer"].weight, saved["layer"].weight)


def test_a_checkpoint_from_before_metrics_were_saved_is_named(path):
    @dataclass
    class Nothing:
        pass

    # The first release saved a metric as an object with no parts.
    relume.save(path, {"m": Nothing()})
    with pytest.warns(relume.InexactWarning, match="lacks the state of.*the metric"):
        relume.restore(path, {"m": counted()["sum"]})


def resume_metric(path, values, persistent=False):
    saved, target = counted(*values[dist.get_rank()]), counted(7.0)
    for model in (saved, target):
        model["sum"].persistent(persistent)
    relume.save(path, {"m": saved}, overwrite=True)
    return relume.restore(path, {"m": target})["m"]["sum"].compute().item()


@pytest.mark.parametrize("values", [([2.0], [2.0]), ([], [1.0, 3.0])])
def test_a_sum_over_ranks_is_not_resized_to_one_ranks_share(path, values):
    assert launch(2, resume_metric, path, values) == [4, 4]
    for policy, persistent in (("error", False), ("first", False), ("error", True)):
        launch(2, resume_metric, path, values, persistent)
        (target := counted(9.0))["sum"].persistent(persistent)
        with pytest.warns(relume.InexactWarning, match=r"_metric_state keeps.*on_resize"):
            relume.restore(path, {"m": target}, on_resize=policy)
        assert target["sum"].sum_value == 9
    launch(2, resume_metric, path, values)
    assert relume.restore(path, {"m": counted(9.0)}, on_resize="keep")["m"]["sum"].sum_value == 9


def save_under_zero3(path):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", TORCHDYNAMO_DISABLE="1")
    import deepspeed
    import deepspeed.comm.torch

    # Its shared-memory all-reduce needs a compiler, and gloo does the same.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    model = nn.Linear(8, 8)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100}
    config = {"train_batch_size": 1, "zero_optimization": zero}
    weight = bits(model.weight)
    deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )
    with pytest.raises(relume.UnsupportedError, match=r"model/weight.*held elsewhere.*gathered"):
        relume.save(path, {"model": model})
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        relume.save(path, {"model": model})
    return weight


def test_zero3_is_refused_unless_its_parameters_are_gathered(path):
    (weight,) = launch(1, save_under_zero3, path)
    assert bits(relume.restore(path, {"model": nn.Linear(8, 8)})["model"].weight) == weight

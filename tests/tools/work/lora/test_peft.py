import copy
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

import relume
from relume_tools import export_lora, fuse_lora, merge_lora, split_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 6)
        self.block = nn.ModuleDict({"wide": nn.Linear(6, 9), "square": nn.Linear(6, 6)})
        self.c_attn, self.c_proj = Conv1D(12, 6), Conv1D(6, 6)
        self.conv = nn.Conv2d(3, 5, 2)
        self.lm_head = nn.Linear(6, 7)


def adapted(**options):
    """Give a base model, and a copy with adapters that have been trained."""
    torch.manual_seed(0)
    base = Net()
    options = {"r": 4, "lora_alpha": 10, "target_modules": ["wide", "square"]} | options
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return base, model


def assert_merged(fused, model):
    expected = copy.deepcopy(model).merge_and_unload().state_dict()
    torch.testing.assert_close({name: torch.as_tensor(x) for name, x in fused.items()}, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"target_modules": ["c_attn", "c_proj"]},
        {"target_modules": ["c_proj"], "fan_in_fan_out": True},
        {"target_modules": ["c_attn", "c_proj", "lm_head"]},
        {"target_modules": ["embed", "conv"]},
        {"rank_pattern": {"wide": 2}, "alpha_pattern": {"^block.square": 3}},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
    ],
    ids=str,
)
def test_fused_weights_agree_with_peft(ok, options):
    base, model = adapted(**options)
    config = model.peft_config["default"]
    fused = fuse_lora(model.state_dict(), config=config)
    Net().load_state_dict(fused)
    assert_merged(fused, model)
    assert_merged(fuse_lora(*split_lora(model.state_dict()), config=config), model)

    model.save_pretrained("adapter", save_embedding_layers=False)
    assert_merged(fuse_lora(base.state_dict(), "adapter"), model)

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0)
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    relume.save("live", {"model": model, "optimizer": optimizer, "step": 1})
    ok("lora", "fuse", "live", "a", "--config", "adapter/adapter_config.json")
    assert_merged(relume.load("a")["model"], model)

    relume.save("small", {"model": model, "optimizer": optimizer}, omit=["model"])
    relume.save("base", {"net": base})
    ok("lora", "fuse", "base", "b", "--adapters", "small", "--config", "adapter")
    assert_merged(relume.load("b")["net"], model)


def test_split_merge_and_export_of_a_live_model(tmp_path):
    _, model = adapted()
    state = model.state_dict()
    base, adapters = split_lora(state)
    assert len(adapters) == 4 and not any("lora" in name for name in base)
    torch.testing.assert_close(dict(merge_lora(base, adapters)), dict(state))
    *_, fused = export_lora(model, tmp_path, 5, config=model.peft_config["default"])
    assert_merged(relume.load(fused), model)


def test_alpha_is_never_guessed_and_nor_is_a_square_layout(run, ok):
    _, model = adapted(use_rslora=True)
    relume.save("live", model)
    assert "--alpha" in run("lora", "fuse", "live", "a").refusal()
    assert "is square" in run("lora", "fuse", "live", "a", "--alpha", 10).refusal()
    ok("lora", "fuse", "live", "a", "--alpha", 10, "--rslora", "--no-fan-in-fan-out")
    assert_merged(relume.load("a"), model)


@pytest.mark.parametrize("targets", [["wide", "c_proj"], ["c_proj", "lm_head"]])
def test_a_config_that_may_be_wrong_about_a_square_weight_is_not_believed(targets):
    _, model = adapted(target_modules=targets)
    config = model.peft_config["default"]
    with pytest.raises(relume.ContractError, match="is square"):
        fuse_lora(model.state_dict(), config=config)
    assert_merged(fuse_lora(model.state_dict(), config=config, fan_in_fan_out=True), model)


def test_one_of_several_adapters_must_be_named():
    _, model = adapted()
    model.add_adapter("other", LoraConfig(r=2, target_modules=["wide"], init_lora_weights=False))
    with pytest.raises(relume.ContractError, match="default, other"):
        fuse_lora(model.state_dict(), config=model.peft_config["other"])
    with pytest.raises(relume.ContractError, match="has rank 4"):
        fuse_lora(model.state_dict(), config=model.peft_config["other"], name="default")
    model.set_adapter("other")
    assert_merged(
        fuse_lora(model.state_dict(), config=model.peft_config["other"], name="other"), model
    )


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}])
def test_variants_are_refused_by_their_weights_alone(options):
    _, model = adapted(**options)
    with pytest.raises(relume.UnsupportedError, match="variant"):
        fuse_lora(model.state_dict(), config={"lora_alpha": 10})


def test_pissa_is_fused_only_into_its_own_base(tmp_path):
    base, model = adapted(init_lora_weights="pissa")
    model.save_pretrained(tmp_path)
    assert_merged(fuse_lora(model.state_dict(), config=tmp_path), model)
    with pytest.raises(relume.UnsupportedError, match="changed the base"):
        fuse_lora(base.state_dict(), tmp_path)


def test_an_omitted_base_must_be_given_and_must_be_the_same(path):
    _, model = adapted()
    relume.save(path, {"model": model}, omit=["model"])
    with pytest.raises(relume.ContractError, match="was omitted"):
        fuse_lora(path, config=model.peft_config["default"])
    with pytest.raises(relume.ContractError, match="fingerprint differs"):
        fuse_lora(Net().state_dict(), path, config=model.peft_config["default"])


@pytest.fixture
def config_file(run):
    base, model = adapted()
    model.save_pretrained("adapter")
    relume.save("base", base)
    return model, Path("adapter/adapter_config.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(config_file, encoding):
    model, file = config_file
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_merged(fuse_lora("base", "adapter"), model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "only plain LoRA"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"a_later_variant": True}, "a_later_variant"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"alpha_pattern": {"(": 1}}, "not a LoRA config"),
        (None, "not valid JSON"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(run, config_file, change, message):
    _, file = config_file
    file.write_text(json.dumps(json.loads(file.read_text()) | change) if change else "{")
    assert message in run("lora", "fuse", "base", "out", "--adapters", "adapter").refusal()

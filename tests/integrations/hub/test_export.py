import json
from pathlib import Path

import pytest

import relume
from command_fixtures import ok, run  # noqa: F401

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from safetensors.torch import load_file  # noqa: E402

from hub_models import MODELS, make, output  # noqa: E402
from torch_support import bits  # noqa: E402

# ruff: noqa: F811
QWEN, GPT2 = "Qwen3MoeForCausalLM", "GPT2LMHeadModel"


def config_of(model):
    return {"config.json": model.config.to_json_string().encode()}


def loaded(name, folder):
    model, findings = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(findings.values()), findings
    return model


@pytest.mark.parametrize("name", MODELS)
def test_the_folder_is_what_save_pretrained_writes(ok, name):
    model = make(name)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 1}
    relume.save("a", state, files=config_of(model))
    assert "transformers" in ok("export", "a", "b").out
    assert torch.equal(output(loaded(name, "b")), output(model))
    model.save_pretrained("c")
    # What the class would compute again is kept, since it may have been changed.
    ours, computed = load_file("b/model.safetensors"), model._keys_to_ignore_on_save or ()
    ours = {key: tensor for key, tensor in ours.items() if key not in computed}
    assert bits(ours) == bits(load_file("c/model.safetensors"))


def test_a_run_gives_its_ema_with_the_files_in_its_folder(ok):
    from tokenizers import Tokenizer, models

    model, ema = make(QWEN), torch.optim.swa_utils.AveragedModel(make(QWEN, seed=1))
    with relume.Run("r") as run:
        run.save(1, {"model": model, "ema": ema})
    model.config.save_pretrained("r")
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("r")
    Path("r/train.log").touch()
    ok("export", "r", "b", "--max-shard-size", "2KB", "--dtype", "bfloat16")
    assert bits(loaded(QWEN, "b").state_dict()) == bits(ema.module.bfloat16().state_dict())
    assert transformers.AutoTokenizer.from_pretrained("b").convert_tokens_to_ids("b") == 1
    assert Path("b/model.safetensors.index.json").exists() and not Path("b/train.log").exists()


def test_a_plain_state_dict_takes_the_files_of_its_base(ok):
    make(QWEN, seed=1).bfloat16().save_pretrained("base")
    torch.save({"model": make(QWEN).state_dict(), "epoch": 2}, "a.pt")
    ok("export", "a.pt", "b", "--files", "base")
    assert load_file("b/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    assert bits(loaded(QWEN, "b")) == bits(make(QWEN))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 40}, "wte.weight is [32, 8], and should be [40, 8]"),
        ({"n_layer": 2}, "h.1.ln_1.weight is missing"),
        ({"n_layer": 0}, "has no place"),
    ],
)
def test_the_config_of_another_model_is_refused(run, ok, changes, message):
    relume.save("a", {"model": make(GPT2)}, files=config_of(make(GPT2, **changes)))
    assert message in run("export", "a", "b").refusal()
    assert not Path("b").exists()
    make(GPT2).config.save_pretrained("own")
    ok("export", "a", "b", "--files", "own")
    assert bits(loaded(GPT2, "b")) == bits(make(GPT2))


def test_a_config_that_only_lies_there_is_left_alone_and_refuses_nothing(ok):
    relume.save("a", {"model": make(QWEN)})
    make(QWEN).config.save_pretrained("b")
    make(GPT2).config.save_pretrained("c")
    config = Path("b/config.json").read_bytes()
    ok("export", "a", "b", "--format", "safetensors", "--dtype", "bfloat16")
    assert "model.layers.0.mlp.experts.11.up_proj.weight" in load_file("b/model.safetensors")
    assert Path("b/config.json").read_bytes() == config
    assert "only the weights" in ok("export", "a", "c", "--format", "safetensors").err
    assert bits(load_file("c/model.safetensors")) == bits(make(QWEN))


def test_files_that_can_do_nothing_are_refused(run):
    relume.save("a", {"model": make(GPT2)})
    assert "save_pretrained" in run("export", "a", "b", "--files", "a").refusal()
    assert run("export", "a", "b.safetensors", "--files", "a").code == 2


def test_a_config_of_the_users_own_changes_nothing(ok):
    relume.save("a", {"model": make(GPT2)}, files={"config.json": b"lr: 3"})
    assert "config.json" in ok("export", "a", "b").err
    assert relume.open("b").format == "relume"


LAYERS = {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "plain": peft.LoraConfig(r=2, lora_alpha=6, **LAYERS),
    "dora": peft.LoraConfig(r=2, use_dora=True, modules_to_save=["lm_head"], **LAYERS),
    "biases": peft.LoraConfig(r=2, bias="all", trainable_token_indices=[3], **LAYERS),
    "ia3": peft.IA3Config(feedforward_modules=[], **LAYERS),
    "loha": peft.LoHaConfig(r=2, **LAYERS),
    "lokr": peft.LoKrConfig(r=2, **LAYERS),
}


def base():
    return make(QWEN, attention_bias=True)


@torch.no_grad()
def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize("method", ADAPTERS)
def test_an_adapter_comes_out_of_a_checkpoint_that_omits_its_base(ok, method):
    model = trained(peft.get_peft_model(base(), ADAPTERS[method]))
    with relume.Run("r") as run:
        run.save(1, {"model": model}, omit=["model"])
    model.peft_config["default"].save_pretrained("r")
    assert "PEFT" in ok("export", "r", "b").out
    assert torch.equal(output(peft.PeftModel.from_pretrained(base(), "b")), output(model))
    assert bits(load_file("b/adapter_model.safetensors")) == bits(
        peft.get_peft_model_state_dict(model)
    )


def test_an_adapter_that_was_added_in_place_needs_its_config(run, ok):
    model = base()
    model.add_adapter(peft.LoraConfig(r=2, **LAYERS), "tuned")
    relume.save("a", {"model": trained(model)}, files=config_of(model))
    assert "--files" in run("export", "a", "b").refusal()
    peft.LoraConfig(r=4, **LAYERS).save_pretrained("wrong")
    assert "r=4" in run("export", "a", "b", "--files", "wrong").refusal()
    model.peft_config["tuned"].save_pretrained("right")
    ok("export", "a", "b", "--files", "right")
    assert torch.equal(output(peft.PeftModel.from_pretrained(base(), "b")), output(model))


def test_fused_weights_leave_the_adapters_config_behind(ok):
    model = trained(peft.get_peft_model(base(), peft.LoraConfig(r=2, **LAYERS)))
    with relume.Run("r") as run:
        run.save(1, {"model": model})
    for config in (model.peft_config["default"], model.config):
        config.save_pretrained("r")
    ok("lora", "fuse", "r", "fused")
    ok("export", "fused", "b", "--files", "r")
    torch.testing.assert_close(output(loaded(QWEN, "b")), output(model))


def test_a_second_adapter_has_a_folder_of_its_own(ok):
    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, **LAYERS))
    model.add_adapter("other", peft.LoraConfig(r=1, **LAYERS))
    model.set_adapter("other")
    trained(model).save_pretrained("theirs")
    names = ["adapter_config.json", "other/adapter_config.json"]
    relume.save("a", {"model": model}, files={name: Path("theirs", name) for name in names})
    ok("export", "a", "b")
    assert torch.equal(output(peft.PeftModel.from_pretrained(base(), "b/other")), output(model))


def test_another_method_of_peft_is_refused(run):
    config = json.dumps({"peft_type": "PROMPT_TUNING"}).encode()
    relume.save("a", {"model": make(GPT2)}, files={"adapter_config.json": config})
    assert "save_pretrained" in run("export", "a", "b").refusal()

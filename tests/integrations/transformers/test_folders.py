"""A checkpoint is a folder that the libraries load, and that the commands read."""

from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

import relume
from relume_tools._cli import main
from torch_support import bits
from trainer_support import gpt2, lora, outcome, signal_at, tokenizer, train

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def mixtral():
    """transformers 5 fuses its experts as it loads."""
    transformers.set_seed(0)
    config = transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=2, **SIZES)
    return transformers.MixtralForCausalLM(config)


def neox():
    """transformers 5 renames its head as it loads."""
    transformers.set_seed(0)
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES))


def bert():
    """Two of its weights are tied."""
    transformers.set_seed(0)
    return transformers.BertLMHeadModel(transformers.BertConfig(is_decoder=True, **SIZES))


def injected():
    model = gpt2()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    return model


def prompt():
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    return peft.get_peft_model(gpt2(), config)


ADAPTERS = {
    "lora": lora,
    "dora with a trained norm": lambda: lora(use_dora=True, modules_to_save=["ln_f"]),
    "on the embedding": lambda: lora(target_modules=["c_attn", "lm_head"]),
    "injected": injected,
    "a prompt encoder": prompt,
}


def relume_command(*arguments, status=0):
    with redirect_stdout(StringIO()) as text, redirect_stderr(text):
        assert main([str(argument) for argument in arguments]) == status, text.getvalue()
    return text.getvalue()


def logits(model):
    with torch.no_grad():
        return bits(model.eval()(input_ids=torch.arange(8)[None]).logits)


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def copies_of(weight, folder):
    files = {file.stat().st_ino: file for file in folder.rglob("*") if file.is_file()}
    return sum(
        file.read_bytes().count(weight.detach().numpy().tobytes()) for file in files.values()
    )


@pytest.mark.parametrize("model", [gpt2, mixtral, neox, bert])
def test_from_pretrained_loads_a_checkpoint_as_it_is(tmp_path, model):
    trainer, folder = train(tmp_path, model=model, max_steps=3), tmp_path / "checkpoint-3"
    assert bits(loaded(folder)) == bits(trainer.model)
    assert AutoTokenizer.from_pretrained(folder)("w1 w2").input_ids == [5, 6]
    assert copies_of(trainer.model.get_input_embeddings().weight, folder) == 1
    relume.open(folder).verify()


def test_renamed_weights_have_the_names_that_the_stock_trainer_gives_them(tmp_path):
    train(tmp_path / "ours", model=neox, max_steps=1)
    train(tmp_path / "stock", Trainer, model=neox, max_steps=1)
    ours = relume.load(tmp_path / "ours/checkpoint-1/model.safetensors.index.json")
    assert ours.keys() == relume.load(tmp_path / "stock/checkpoint-1/model.safetensors").keys()


@pytest.mark.parametrize("model", [mixtral, neox])
def test_a_stock_folder_with_converted_weights_is_taken_over(tmp_path, model):
    stock = train(tmp_path / "stock", Trainer, model=model, max_steps=4)
    ours = train(
        tmp_path / "ours", model=model, max_steps=4, resume=tmp_path / "stock/checkpoint-3"
    )
    assert outcome(ours) == outcome(stock)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("model", ADAPTERS.values(), ids=ADAPTERS)
def test_peft_loads_a_checkpoint_as_it_is(tmp_path, model):
    train(tmp_path / "ours", model=model, max_steps=3, callbacks=[signal_at(2)])
    ours = train(tmp_path / "ours", model=model, max_steps=3, resume=True)
    stock = train(tmp_path / "stock", Trainer, model=model, max_steps=3)
    assert outcome(ours) == outcome(stock)
    folders = [tmp_path / name / "checkpoint-3" for name in ("ours", "stock")]
    first, second = (peft.PeftModel.from_pretrained(gpt2(), folder) for folder in folders)
    assert bits(peft.load_peft_weights(folders[0])) == bits(peft.load_peft_weights(folders[1]))
    assert logits(first) == logits(second) != logits(gpt2())


def test_an_adapter_is_stored_once_and_its_base_not_at_all(tmp_path):
    block = train(tmp_path, model=lora, max_steps=3).model.transformer.h[0]
    assert copies_of(block.attn.c_attn.lora_B["default"].weight, tmp_path) == 1
    assert copies_of(block.mlp.c_fc.weight, tmp_path) == 0


def test_a_second_adapter_is_in_a_folder_of_its_own(tmp_path):
    def model():
        tuned = lora()
        tuned.add_adapter("ref", peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True))
        return tuned

    trainer = train(tmp_path, model=model, max_steps=3)
    saved = peft.load_peft_weights(tmp_path / "checkpoint-3" / "ref")
    assert bits(saved) == bits(peft.get_peft_model_state_dict(trainer.model, adapter_name="ref"))


def test_export_gives_a_folder_without_the_training_state(tmp_path):
    trainer = train(tmp_path / "run", max_steps=3)
    relume_command("export", tmp_path / "run", tmp_path / "hub")
    assert bits(loaded(tmp_path / "hub")) == bits(trainer.model)
    assert AutoTokenizer.from_pretrained(tmp_path / "hub").get_vocab() == tokenizer().get_vocab()
    assert [file.name for file in (tmp_path / "hub").glob("*.safetensors")] == ["model.safetensors"]
    assert "--overwrite" in relume_command("export", tmp_path / "run", tmp_path / "hub", status=1)

    options = "--dtype", "bfloat16", "--max-shard-size", "2KB"
    relume_command("export", tmp_path / "run", tmp_path / "half", *options)
    half = AutoModelForCausalLM.from_pretrained(tmp_path / "half", dtype="auto")
    assert bits(half) == bits(trainer.model.to(torch.bfloat16))


def test_the_commands_work_on_the_output_folder(tmp_path):
    unbroken = train(tmp_path / "run", model=lora)
    assert "loss" in relume_command("ls", tmp_path / "run")
    relume_command("verify", tmp_path / "run")
    relume_command("stats", tmp_path / "run")
    relume_command("copy", tmp_path / "run", tmp_path / "copy")
    relume_command("export", tmp_path / "copy", tmp_path / "hub")
    assert logits(peft.PeftModel.from_pretrained(gpt2(), tmp_path / "hub")) == logits(
        unbroken.model
    )

    relume_command("rewind", tmp_path / "copy", "6")
    assert relume.Run(tmp_path / "copy").steps() == [3, 6]
    assert outcome(train(tmp_path / "copy", model=lora, resume=True)) == outcome(unbroken)

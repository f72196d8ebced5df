"""Trainers killed twice, for real, end with the bits of the stock Trainer's unbroken run."""

import runpy
import signal
import sys
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM, Trainer

from killed_runs import as_launched, launch
from relume_integrations.transformers import resumable
from relume_tools._cli import main
from torch_support import bits
from trainer_support import (
    At,
    arguments,
    checkpoints_in,
    examples,
    gpt2,
    lora,
    make_trainer,
    outcome,
    signal_at,
    tokenizer,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "huggingface_lora.py"


def plain(folder, wrap, model=gpt2):
    return make_trainer(folder, wrap(Trainer), model, per_device_train_batch_size=2)


def adapter(folder, wrap):
    return plain(folder, wrap, lora)


def qlora(folder, wrap):
    gpt2().save_pretrained(folder / "base")
    quantised = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(
        folder / "base", quantization_config=quantised, device_map={"": "cpu"}
    )
    return plain(folder, wrap, lambda: lora(base, fan_in_fan_out=False))


def sft(folder, wrap):
    import datasets
    import trl

    return wrap(trl.SFTTrainer)(
        model=lora(),
        args=arguments(folder, trl.SFTConfig, bf16=False, max_length=8, loss_type="nll"),
        train_dataset=datasets.Dataset.from_list(examples()),
        processing_class=tokenizer(),
    )


def sharded(folder, wrap, model=gpt2):
    """Accelerate chooses FSDP only on an accelerator, so it is told here what it would choose."""
    from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

    trainer = plain(folder, wrap, model)
    state = trainer.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    state.distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    return trainer


def sharded_adapter(folder, wrap):
    return sharded(folder, wrap, lora)


def job(name, folder, is_stock, stop=None):
    """Give the step that training began at, how it ended, and whether the model was sharded."""
    if (size := dist.get_world_size()) > 1:
        as_launched()
    trainer = globals()[name](folder, (lambda kind: kind) if is_stock else resumable)
    seen = []
    for step in range(1, 13):
        trainer.add_callback(At(step, lambda step=step: seen.append(step)))
    if stop and (stop[1] == signal.SIGKILL or dist.get_rank() == size - 1):
        trainer.add_callback(signal_at(*stop))
    if is_stock:
        trainer.args.save_strategy = "no"
    trainer.train(resume_from_checkpoint=not is_stock)
    is_sharded = any(hasattr(weight, "placements") for weight in trainer.model.parameters())
    return seen[0] - 1, outcome(trainer), is_sharded


def killed_twice(size, make, folder):
    def run(place, is_stock=False, stop=None):
        return launch(size, job, make.__name__, folder / place, is_stock, stop)

    _, expected, is_sharded = run("stock", is_stock=True)[0]
    assert run("run", stop=(4, signal.SIGKILL)) == [None] * size
    assert run("run", stop=(8, signal.SIGKILL)) == [None] * size
    start, ended, _ = run("run")[0]
    assert start in (3, 6)
    assert ended == expected
    assert is_sharded == make.__name__.startswith("sharded")
    return ended[1][0]


def weights_in(folder, make):
    if make in (plain, sharded):
        return bits(AutoModelForCausalLM.from_pretrained(folder))
    return bits(peft.PeftModel.from_pretrained(gpt2(), folder))


@pytest.mark.parametrize("make", [plain, sft, qlora])
def test_one_process(tmp_path, make):
    ended = killed_twice(1, make, tmp_path)
    found = weights_in(tmp_path / "run/checkpoint-12", make)
    compared = [name for name in found if make is not qlora or "lora" in name]
    assert compared and all(found[name] == ended[name] for name in compared)


@pytest.mark.parametrize("make", [plain, adapter])
def test_ddp(tmp_path, make):
    ended = killed_twice(2, make, tmp_path)
    assert weights_in(tmp_path / "run/checkpoint-12", make) == ended


@pytest.mark.parametrize("make", [sharded, sharded_adapter])
def test_fsdp(tmp_path, make):
    ended = killed_twice(2, make, tmp_path)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "hub")]) == 0
    assert weights_in(tmp_path / "hub", make) == ended


def test_a_signal_to_one_rank_stops_all_and_fewer_ranks_go_on(tmp_path):
    launch(2, job, "plain", tmp_path, False, (4, signal.SIGTERM))
    assert checkpoints_in(tmp_path) == [3, 4]
    assert launch(1, job, "plain", tmp_path, False)[0][0] == 4


def tune_distilgpt2(folder):
    """Say whether the model could be had."""
    huggingface_hub.constants.HF_HUB_OFFLINE = False
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        return False
    sys.argv[1:] = [str(folder), "--steps", "4"]
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    return True


def test_the_example_tunes_distilgpt2(tmp_path):
    if launch(1, tune_distilgpt2, tmp_path) == [False]:
        pytest.skip("distilbert/distilgpt2 cannot be downloaded")
    final = peft.load_peft_weights(tmp_path / "final")
    assert bits(peft.load_peft_weights(tmp_path / "checkpoint-4")) == bits(final)
    assert all(weight.any() for weight in final.values())

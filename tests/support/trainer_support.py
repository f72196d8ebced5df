"""Tiny random transformers, and Trainers for them that shuffle, drop out and report to nobody."""

import gc
import os
import signal
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import Trainer, TrainerCallback, TrainingArguments

from relume_integrations.transformers import resumable
from torch_support import bits

WORDS = ["[PAD]", "[UNK]", "[EOS]", "[MASK]", *(f"w{number}" for number in range(28))]
Resumable = resumable(Trainer)


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    special = dict(zip(("pad_token", "unk_token", "eos_token", "mask_token"), WORDS, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def gpt2(seed=0):
    """Its head is tied to its embedding."""
    transformers.set_seed(seed)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(vocab_size=32, bos_token_id=2, eos_token_id=2, **sizes)
    return transformers.GPT2LMHeadModel(config)


def lora(base=None, **options):
    from peft import LoraConfig, get_peft_model

    defaults = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
    config = LoraConfig(r=2, lora_dropout=0.1, **defaults | options)
    return get_peft_model(base or gpt2(), config)


def examples(count=20):
    rows = torch.randint(4, 32, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in rows.tolist()]


def arguments(folder, kind=TrainingArguments, **options):
    """An epoch has five steps."""
    defaults = {
        "max_steps": 12,
        "save_steps": 3,
        "logging_steps": 1,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(output_dir=str(folder), **defaults | options)


def make_trainer(
    folder, kind=Resumable, model=gpt2, callbacks=(), collator=None, data=examples, **options
):
    return kind(
        model=model(),
        args=arguments(folder, **options),
        train_dataset=data(),
        eval_dataset=examples(4),
        data_collator=collator() if collator else transformers.default_data_collator,
        processing_class=tokenizer(),
        callbacks=list(callbacks),
    )


def train(folder, *parts, resume=None, **options):
    trainer = make_trainer(folder, *parts, **options)
    # Each `train` collects garbage, which takes longer than the training if it walks every import.
    gc.freeze()
    try:
        trainer.train(resume_from_checkpoint=resume)
    finally:
        gc.unfreeze()
    return trainer


def outcome(trainer):
    state = trainer.optimizer.state_dict()["state"]
    return bits([trainer.model.state_dict(), state, trainer.state.global_step])


def checkpoints_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*[0-9]"))


class Crash(Exception):
    pass


class At(TrainerCallback):
    """Acts at the end of one step, before that step is saved."""

    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            self.act()


def crash_at(step):
    def crash():
        raise Crash

    return At(step, crash)


def signal_at(step, number=signal.SIGTERM):
    return At(step, lambda: os.kill(os.getpid(), number))

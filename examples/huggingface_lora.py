"""Fine-tune distilgpt2 with LoRA in Hugging Face's Trainer. Kill it at any time, and run it again.

    python examples/huggingface_lora.py FOLDER

It needs `relume[transformers]` and `peft`, and downloads the model (350 MB) on its first run.
"""

import argparse

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

from relume_integrations.transformers import resumable

Trainer = resumable(Trainer)

LINES = [
    "A checkpoint is only as good as the resume that follows it.",
    "The job was killed at night, and went on in the morning.",
    "Half a file is worse than none.",
    "Save the optimizer as well as the weights.",
    "The order of the data is part of the state.",
    "Two runs that agree in every bit are the same run.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--base", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--keep", type=int, default=2)
    options = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.base)
    tokenizer.pad_token = tokenizer.eos_token
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    trainer = Trainer(
        model=get_peft_model(AutoModelForCausalLM.from_pretrained(options.base), config),
        args=TrainingArguments(
            output_dir=options.folder,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            learning_rate=3e-3,
            logging_steps=2,
            save_steps=2,
            save_total_limit=options.keep,
            report_to=[],
        ),
        train_dataset=[tokenizer(line) for line in LINES],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=True)
    # After SIGTERM, `train` returns early.
    if trainer.state.global_step == options.steps:
        trainer.save_model(f"{options.folder}/final")


if __name__ == "__main__":
    main()

"""Fine-tune distilgpt2 with LoRA, and keep the frozen base out of the checkpoints.

    python examples/peft_distilgpt2.py FOLDER

It needs `peft` and `transformers`, and downloads the model (350 MB) on its first run.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import relume

BASE = "distilbert/distilgpt2"
TEXT = "A checkpoint is only as good as the resume that follows it."


def make_state() -> dict[str, Any]:
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    return {"model": model, "optimizer": optimizer, "rng": relume.RNG()}


def train(folder: Path, state: dict[str, Any], steps: int) -> None:
    model, optimizer = state["model"].train(), state["optimizer"]
    tokens = AutoTokenizer.from_pretrained(BASE)(TEXT, return_tensors="pt").input_ids
    # A checkpoint has no alpha in it. With this file in the run, `relume lora fuse` finds it.
    model.peft_config["default"].save_pretrained(str(folder))
    with relume.Run(folder, keep_last=2) as run:
        start, _ = run.resume(state)
        for step in range(start, steps):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            # Frozen parameters under `model` are stored as a fingerprint. The adapters are stored.
            run.save(step + 1, state, omit=["model"], metrics={"loss": loss.item()})
            print(f"step {step + 1}: loss {loss.item():.4f}")


def share_of_full_size(folder: Path, model: torch.nn.Module) -> float:
    run = relume.Run(folder)
    saved = sum(file.stat().st_size for file in Path(run.path(run.steps()[-1])).iterdir())
    return saved / sum(p.nbytes for p in model.parameters())


def show_refusal(folder: Path, state: dict[str, Any]) -> None:
    """Change one number of the base, and try to resume."""
    weight = state["model"].get_input_embeddings().weight
    original = weight[0, 0].item()
    weight[0, 0] += 1
    try:
        relume.Run(folder).resume(state)
    except relume.ContractError as error:
        print(f"A different base is refused: {error}")
    weight[0, 0] = original


def main(folder: Path, steps: int = 3) -> dict[str, Any]:
    state = make_state()
    train(folder, state, steps)
    print(f"A checkpoint is {share_of_full_size(folder, state['model']):.2%} of the full model.")
    show_refusal(folder, state)
    return state


if __name__ == "__main__":
    main(Path(sys.argv[1]))

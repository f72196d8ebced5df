"""Trains distilgpt2 three times, each in a process of its own: unbroken, killed, and resumed."""

import multiprocessing
import os
import shutil
import signal
import sys

import torch
import xxhash
from torch.optim.swa_utils import AveragedModel
from transformers import GPT2LMHeadModel

import relume
from relume_torch import Gradients

WINDOW, SAVE_AT, STOP = 2, 3, 7


def make_optimizer(state, saved):
    parameters = list(state["model"].parameters())
    groups = [{"params": [p for p in parameters if p.ndim == ndim]} for ndim in (1, 2)]
    groups[0]["weight_decay"] = 0.0
    return torch.optim.AdamW(groups, lr=1e-4, fused=True)


def make_scheduler(state, saved):
    return torch.optim.lr_scheduler.LinearLR(state["optimizer"], 0.1)


def digest(state):
    model, optimizer, total = state["model"], state["optimizer"], xxhash.xxh3_128()
    tensors = [*model.state_dict().values(), *state["ema"].state_dict().values()]
    for parameter in model.parameters():
        tensors += [parameter.grad, *optimizer.state[parameter].values()]
    for tensor in [*tensors, torch.get_rng_state()]:
        total.update(tensor.contiguous().numpy())
    plain = optimizer.state_dict()["param_groups"], state["scheduler"].state_dict()
    total.update(repr(plain).encode())
    return total.hexdigest()


def train(source, folder, seed, *, kill=False):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = GPT2LMHeadModel.from_pretrained(source).train()
    block = model.transformer.h[-1]
    state = {
        "model": model,
        "ema": AveragedModel(block),
        "optimizer": relume.Build(make_optimizer),
        "scheduler": relume.Build(make_scheduler),
        "pending": Gradients(model),
        "rng": relume.RNG(),
    }
    with relume.Run(folder, background=False) as run:
        start, state = run.resume(state)
        assert model.lm_head.weight is model.transformer.wte.weight
        for done in range(start + 1, STOP + 1):
            tokens = torch.randint(50_000, (1, 4))
            model(tokens, labels=tokens).loss.backward()
            state["pending"].microbatches += 1
            if state["pending"].microbatches == WINDOW:
                state["optimizer"].step()
                state["optimizer"].zero_grad()
                state["scheduler"].step()
                state["ema"].update_parameters(block)
                state["pending"].microbatches = 0
            if kill and done == SAVE_AT:
                run.save(done, state)
                os.kill(os.getpid(), signal.SIGKILL)
    print(f"from {start}: {digest(state)}", flush=True)


if __name__ == "__main__":
    # Forking spares each process the imports. No torch thread has started yet.
    import torch._dynamo

    for seed, kill in ((0, False), (0, True), (1, False)):
        process = multiprocessing.get_context("fork").Process(
            target=train, args=(*sys.argv[1:], seed), kwargs={"kill": kill}
        )
        process.start()
        process.join()
        if process.exitcode:
            print(f"exit {process.exitcode}", flush=True)
    shutil.rmtree(sys.argv[2])

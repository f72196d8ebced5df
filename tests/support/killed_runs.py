"""Trains in real processes that are killed, and then to the end."""

import os
import signal
from multiprocessing import forkserver

import torch.distributed as dist

import torch_support

# One process imports the trainers, which takes far longer than any of these runs.
_SERVER = forkserver.ForkServer()
_SERVER.set_forkserver_preload(
    [
        "pytest",
        "peft",
        "bitsandbytes",
        "lightning",
        "torchao.quantization",
        "torchdata.stateful_dataloader",
        "torchtitan.components.checkpointer",
        "torchtitan.components.dataloader",
        "torch.distributed.fsdp",
        "relume_integrations.lightning",
        "relume_integrations.transformers",
        "relume_tools._cli",
        "relume_torch._framework.framework",
        "trl.trainer.sft_trainer",
        "transformers.models.gpt2.modeling_gpt2",
    ]
)


def launch(size, function, *arguments):
    return torch_support.launch(size, function, *arguments, server=_SERVER)


def die():
    """Kill this rank, once every rank has come this far."""
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def as_launched():
    """Set the variables that a launcher gives each rank, in one that `launch` started."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", GROUP_RANK="0")


def after_kills(size, train, folder, kills, *arguments):
    """Call `train(folder, kill_at, *arguments)` for each kill, and give what a last call gives."""
    for kill_at in kills:
        assert launch(size, train, folder, kill_at, *arguments) == [None] * size
    return launch(size, train, folder, None, *arguments)

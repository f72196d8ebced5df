"""An FSDP2 job that is killed on 4 ranks in the middle of a save, and resumed on 3."""

import os
import pickle
import signal

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import relume
from torch_support import bits, launch

KILLED_AT, LAST = 4, 6


def assert_resumes_exactly(paths, scratch, prepare=None):
    """Run the job, and check every bit of what it resumes and of what it saves afterwards.

    Args:
        paths: The run's path or URL on each of the 4 ranks.
        scratch: A local folder.
        prepare: Each rank first calls `prepare(rank)`, to enter its mount or to set up its
            client. It must be a function of a support module, or a partial of one.
    """
    paths, witness = [str(path) for path in paths], scratch / "states.pickle"
    assert launch(4, _train_until_killed, paths, prepare, witness) == [None] * 4
    states = pickle.loads(witness.read_bytes())
    assert states[KILLED_AT - 1] != states[KILLED_AT]
    for start, resumed, last, saved, steps in launch(3, _resume_and_finish, paths, prepare):
        assert start in (KILLED_AT - 1, KILLED_AT)
        assert resumed == states[start]
        assert saved == last != resumed
        assert steps == [(LAST - 1, "complete"), (LAST, "complete")]


def _open_run(paths, prepare):
    rank = dist.get_rank()
    if prepare:
        prepare(rank)
    return relume.Run(paths[rank], keep_last=2, timeout=200)


def _make_state(seed):
    torch.manual_seed(seed)
    # Neither 3 nor 4 divides these sizes, and one rank of 4 has no row of the last layer.
    layers = [torch.nn.Linear(257, 514), torch.nn.Tanh(), torch.nn.Linear(514, 5)]
    model = torch.nn.Sequential(*layers)
    for module in (layers[0], layers[2], model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def _train(state, step):
    generator = torch.Generator().manual_seed(step * 100 + dist.get_rank())
    state["model"](torch.randn(8, 257, generator=generator)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def _train_until_killed(paths, prepare, witness):
    run, states = _open_run(paths, prepare), {}
    start, state = run.resume(_make_state(seed=0))
    assert start == 0
    for step in range(1, KILLED_AT + 1):
        _train(state, step)
        states[step] = bits(state)
        if dist.get_rank() == 0:
            witness.write_bytes(pickle.dumps(states))
        run.save(step, state)
    # The last save is still in flight.
    try:
        dist.barrier()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def _resume_and_finish(paths, prepare):
    with _open_run(paths, prepare) as run:
        start, state = run.resume(_make_state(seed=1))
        resumed = bits(state)
        for step in range(start + 1, LAST + 1):
            _train(state, step)
            run.save(step, state)
        saved = run.resume(_make_state(seed=2))[1]
        steps = [(each.step, each.status) for each in run.history()]
    return start, resumed, bits(state), bits(saved), steps

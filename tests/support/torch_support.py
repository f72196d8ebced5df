"""Bit-for-bit comparison of torch states, and real gloo ranks that start quickly."""

import gc
import multiprocessing
import runpy
import socket
import traceback
import warnings
from datetime import timedelta
from multiprocessing import forkserver
from unittest.mock import patch

import torch
import torch.distributed as dist

from relume_torch._private.stores import LIBUV_TAKES_A_SOCKET

GLOO_AVERAGES = torch.__version__ >= "2.8"
"""In torch 2.7, gloo gives FSDP2 the sum of the ranks' gradients where it asks for the mean."""
STRIDES_MAY_BE_UNEVEN = torch.__version__ >= "2.8"
"""Whether torch can shard one axis twice, as for FSDP2 over tensor parallelism, unevenly."""


def bits(value):
    """Give a copy of a tree that compares equal only if every type and bit is."""
    if isinstance(value, torch.Tensor):
        if hasattr(value, "full_tensor"):
            value = value.full_tensor()
        if value.layout is torch.sparse_coo:
            return bits((value._indices(), value._values(), value.shape, value.is_coalesced()))
        if value.layout is not torch.strided:
            return value.layout, bits(value.to_dense())
        plain = value.detach().resolve_conj().resolve_neg().cpu()
        plain = plain.clone(memory_format=torch.contiguous_format)
        return value.dtype, tuple(value.shape), plain.view(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [bits(part) for part in value]
    if hasattr(value, "state_dict"):
        return bits(value.state_dict())
    return type(value), value


# multiprocessing's own server keeps the imports of whichever test started it, so this is another.
_SERVER = forkserver.ForkServer()
_SERVER.set_forkserver_preload(
    [
        "pytest",
        "relume_torch._framework.framework",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.tensor.parallel",
    ]
)


def launch(size, function, *arguments, server=_SERVER):
    """Run a test module's function on each rank, and give the results in rank order.

    A rank that dies gives None. The ranks are forked from a server that has imported torch.
    """
    context = multiprocessing.get_context("forkserver")
    task = function.__code__.co_filename, function.__name__, arguments
    ranks, outcomes = [], []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for rank in range(size):
            receiver, sender = context.Pipe(duplex=False)
            where = rank, size, port, None if rank else listener
            process = context.Process(target=_run, args=(*where, sender, *task))
            with patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
                process.start()
            ranks.append((process, receiver))
            sender.close()
    try:
        for rank, (_, receiver) in enumerate(ranks):
            assert receiver.poll(300), f"rank {rank} hangs"
            try:
                outcomes.append(receiver.recv())
            except EOFError:
                outcomes.append((None, None))
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
    failures = [f"rank {rank}: {text}" for rank, (_, text) in enumerate(outcomes) if text]
    assert not failures, "\n".join(failures[:2])
    return [result for result, _ in outcomes]


def _run(rank, size, port, listener, sender, file, name, arguments):
    # A collection would walk, and so copy, all that the server has imported.
    gc.freeze()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    patience = timedelta(seconds=200)
    try:
        descriptor = listener.detach() if listener else None
        server = {"master_listen_fd": descriptor, "use_libuv": LIBUV_TAKES_A_SOCKET}
        store = dist.TCPStore("127.0.0.1", port, size, rank == 0, patience, **server)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
        result = runpy.run_path(file)[name](*arguments)
    except BaseException:
        sender.send((None, traceback.format_exc()))
        return
    sender.send((result, None))
    # The others may still need this rank's store and sockets. The parent ends it.
    multiprocessing.parent_process().join()

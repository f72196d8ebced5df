"""The parts of a job's store that older releases of torch keep private, or lack."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

LIBUV_TAKES_A_SOCKET = torch.__version__ >= "2.8"
"""Whether the default server can listen on a socket that it is given. In torch 2.7 it cannot."""


def store_of(group: Any) -> Any:
    """Give a process group's own store. torch 2.7 and 2.8 have no `get_group_store`."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)


def second_connection(store: Any) -> Any:
    """Give None for a store that cannot make one. None can in torch 2.7."""
    with suppress(AttributeError, RuntimeError):
        return store.clone()
    return None

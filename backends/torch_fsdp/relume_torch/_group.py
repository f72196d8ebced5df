"""The groups of torch.distributed. Messages go through the job's store, never its collectives."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from xxhash import xxh3_128_hexdigest

from relume import GroupError
from relume.plugin import Group
from relume_torch._mailbox import TorchMailbox
from relume_torch._private.stores import store_of


class TorchEngine:
    """Connects torch's groups. It owns one mailbox for each, made at first use and gone with it."""

    def __init__(self) -> None:
        self._mailboxes: WeakKeyDictionary[object, dict[str, TorchMailbox]] = WeakKeyDictionary()

    def connect(self, native: object | None, timeout: float) -> Group | None:
        if not (dist.is_available() and dist.is_initialized()):
            return None
        if native is None:
            native = dist.group.WORLD
        if isinstance(native, DeviceMesh):
            ranks = sorted(native.mesh.flatten().tolist())
            if dist.get_rank() not in ranks:
                raise _outsider()
            # A mesh has no store of its own, so it gets a prefix in the world's.
            name = xxh3_128_hexdigest(repr(ranks).encode())
            rank, size = ranks.index(dist.get_rank()), len(ranks)
            native = dist.group.WORLD
        elif isinstance(native, dist.ProcessGroup):
            name, rank, size = "all", native.rank(), native.size()
        elif type(native) is int and native == dist.GroupMember.NON_GROUP_MEMBER:
            raise _outsider()
        else:
            return None
        assert native is not None
        store = dist.PrefixStore(f"relume/{name}", store_of(native))  # type: ignore[attr-defined]
        known = self._mailboxes.setdefault(native, {})
        return known.setdefault(name, TorchMailbox(store, rank, size)).group(timeout)


def _outsider() -> GroupError:
    return GroupError(
        f"rank {dist.get_rank()} is not in the group that it passed; call relume on members only"
    )

"""Finds the group that a call means, and gives it tags of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from relume._data.errors import UnsupportedError
from relume._plugins import registry
from relume._plugins.roles import Group
from relume._ranks.rounds import MailboxGroup


def connect(group: object, timeout: float) -> Group | None:
    if group is False:
        return None
    if hasattr(group, "all_gather") and isinstance(getattr(group, "rank", None), int):
        return cast(Group, group)
    for spec in registry.engines():
        found: Group | None = registry.implementation(spec).connect(group, timeout)
        if found is not None and (found.size > 1 or group is not None):
            return found
    if group is not None:
        raise UnsupportedError(
            f"group={group!r} is not a process group that an installed backend knows; pass None "
            f"for the job's own processes, or False to act alone{registry.faults()}"
        )
    return None


def with_tags_under(prefix: str, group: Group) -> Group:
    """Give a group whose calls meet no others, such as for a save in flight."""
    if isinstance(group, MailboxGroup):
        return replace(group, prefix=group.prefix + prefix)
    return _Prefixed(prefix, group)


class _Prefixed:
    """Any other group, with a prefix on each tag."""

    def __init__(self, prefix: str, group: Group) -> None:
        self._prefix, self._group = prefix, group
        self.rank, self.size = group.rank, group.size

    def all_gather(self, tag: str, data: bytes) -> Sequence[bytes]:
        return self._group.all_gather(self._prefix + tag, data)

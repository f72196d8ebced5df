"""Records the real operations of a save, and builds each state that a loss of power could leave.

The model promises no more than POSIX does. A write lasts only once its file is synced, and until
then may be kept, lost or torn. A new, moved or removed name lasts only once its folder is synced,
and until then may be kept or lost, in any combination. A rename is atomic.
"""

import os
import shutil
from collections import Counter
from itertools import product
from pathlib import Path
from threading import Lock

from fault_trials import Relume, identify, make_state, verdict, verifies
from fault_trials.operations import intercepted
from thread_ranks import Job

_FOLDER = None


def snapshot(root):
    """Give each path under a folder with its content, or None for a folder."""
    return {str(p): p.read_bytes() if p.is_file() else _FOLDER for p in sorted(root.rglob("*"))}


def record(root, action):
    """Give the operations with which an action changes what is under `root`, in their order."""
    trace, lock = [], Lock()

    def around(operation, perform):
        with lock:
            result = perform()
            if operation.name in ("write", "pwrite"):
                data, start = operation.arguments
                operation = operation._replace(
                    name="write", arguments=(bytes(data[:result]), start)
                )
            if operation.name in _Disk.CHANGES:
                trace.append(operation)
        return result

    with intercepted(root, around):
        action()
    return trace


class _File:
    def __init__(self, content=b""):
        self.synced, self.writes = content, []

    def content(self, writes):
        data = bytearray(self.synced)
        for chunk, start in writes:
            data += bytes(max(0, start + len(chunk) - len(data)))
            data[start : start + len(chunk)] = chunk
        return bytes(data)

    def possible_contents(self):
        fates = [
            [(chunk, start), (chunk[: len(chunk) // 2], start), (b"", 0)]
            for chunk, start in self.writes
        ]
        return {self.content(writes) for writes in product(*fates)}


class _Disk:
    CHANGES = ("mkdir", "create", "link", "rename", "replace", "unlink", "rmdir")
    CHANGES += ("write", "posix_fallocate", "fsync")

    def __init__(self, start):
        self.names = {
            path: data if data is _FOLDER else _File(data) for path, data in start.items()
        }
        self.synced_names, self.changes = dict(self.names), []

    def apply(self, operation):
        name, path, arguments = operation
        if name == "write":
            self.names[path].writes.append(arguments)
        elif name == "posix_fallocate":
            self.names[path].writes.append((b"", sum(arguments)))
        elif name == "fsync" and (file := self.names.get(path)):
            file.synced, file.writes = file.content(file.writes), []
        elif name == "fsync":
            for change in [change for change in self.changes if change[0] == path]:
                _change_names(self.synced_names, *change[1:])
                self.changes.remove(change)
        else:
            added, removed = {}, [path] * (name in ("rename", "replace", "unlink", "rmdir"))
            if name in ("mkdir", "create"):
                added[path] = _FOLDER if name == "mkdir" else _File()
            elif name in ("link", "rename", "replace"):
                added[os.fspath(arguments[0])] = self.names[path]
            _change_names(self.names, added, removed)
            self.changes.append((os.path.dirname(next(iter(added), path)), added, removed))

    def without_a_crash(self):
        return {path: file and file.content(file.writes) for path, file in self.names.items()}

    def after_a_crash(self):
        for kept in product([False, True], repeat=len(self.changes)):
            names = dict(self.synced_names)
            for is_kept, (_, added, removed) in zip(kept, self.changes, strict=True):
                if is_kept:
                    _change_names(names, added, removed)
            choices = [file.possible_contents() if file else [_FOLDER] for file in names.values()]
            for contents in product(*choices):
                yield frozenset(zip(names, contents, strict=True))


def _change_names(names, added, removed):
    names.update(added)
    for path in removed:
        names.pop(path, None)


def lay_down(root, state):
    shutil.rmtree(root)
    root.mkdir()
    for path, content in sorted(state):
        # What was in a folder goes with the folder's name.
        if Path(path).parent.is_dir():
            Path(path).mkdir() if content is _FOLDER else Path(path).write_bytes(content)


def crash_states(root, action, edit=lambda trace: trace):
    """Give the states that a crash could leave during an action, and those after it."""
    disk, during = _Disk(snapshot(root)), set()
    for operation in edit(record(root, action)):
        during.update(disk.after_a_crash())
        disk.apply(operation)
    if disk.without_a_crash() != snapshot(root):
        raise RuntimeError("the save changed files through an operation that was not recorded")
    return during, set(disk.after_a_crash())


def power_losses(root, *, overwrite, ranks=1, nbytes=64, edit=lambda trace: trace, tool=None):
    """Load every state that a crash during or after one real save could leave.

    `edit` may change the recorded operations, to show that a broken protocol would be caught.
    """
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    path, tool = root / "run" / "checkpoint", tool or Relume()
    states = {"old": make_state(0, 64), "new": make_state(1, nbytes)}
    if overwrite:
        tool.save(path, states["old"])

    def save(rank, group):
        tool.save(path, states["new"], overwrite, group)

    during, afterwards = crash_states(root, lambda: Job(ranks).run(save), edit)
    outcomes = Counter()
    for state in during | afterwards:
        lay_down(root, state)
        before = "old" if overwrite else "refused"
        allowed = {"new"} if state in afterwards else {"new", before}
        found = identify(tool, path, states)
        must_verify = state in afterwards or found == ("old" if overwrite else "new")
        outcomes["lost" if must_verify and not verifies(path) else verdict(found, allowed)] += 1
    return outcomes

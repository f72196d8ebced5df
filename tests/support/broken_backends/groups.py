"""A sound group on a shared folder, and one variant for each way in which groups go wrong."""

import os
import tempfile
import time
from pathlib import Path
from threading import Event, Lock, Thread

import relume
from broken_backends.catalogue import backend
from relume.plugin import GroupSpec, Mailbox

JOINED = {}


class FolderMailbox(Mailbox):
    def __init__(self, rank, size, folder):
        super().__init__(rank, size)
        self.folder = folder

    def file(self, key):
        return self.folder / key.replace("/", " ")

    def post(self, key, data):
        self.file(f"{key} new").write_bytes(data)
        self.file(f"{key} new").rename(self.file(key))

    def collect(self, keys, timeout):
        files, deadline = [*map(self.file, keys)], time.monotonic() + timeout
        while not all(map(Path.exists, files)) and time.monotonic() < deadline:
            time.sleep(0.002)
        return [file.read_bytes() if file.exists() else None for file in files]

    def discard(self, key):
        self.file(key).unlink(missing_ok=True)


class Kit:
    def __init__(self, engine):
        self.engine = engine

    def join(self, rank, size, ports):
        (folder := Path(tempfile.gettempdir(), f"{self.engine} {ports}")).mkdir(exist_ok=True)
        JOINED[self.engine] = FolderMailbox(rank, size, folder)

    def total(self, number):
        return sum(map(int, JOINED[self.engine].group(60).all_gather("sum", b"%d" % number)))


@backend()
class ToyGroup:
    @classmethod
    def roles(cls):
        return {
            "groups": (GroupSpec(name=cls.__name__, factory=cls, kit=lambda: Kit(cls.__name__)),)
        }

    def connect(self, native, timeout):
        mailbox = JOINED.get(type(self).__name__)
        if native is not None or mailbox is None:
            return None
        group = type(self)()
        group.sound, group.rank, group.size = mailbox.group(timeout), mailbox.rank, mailbox.size
        return group

    def all_gather(self, tag, data):
        return self.sound.all_gather(tag, data)


def network():
    return Path("/proc/self/ns/net").resolve().name


# This module is imported before the ranks are forked.
HOST_NETWORK = network()


class ExposedKit(Kit):
    listens_everywhere = True

    def join(self, rank, size, ports):
        own = network()
        assert own != HOST_NETWORK, "it is on the host's network"
        super().join(rank, size, ports)
        assert set(JOINED[self.engine].group(60).all_gather("net", own.encode())) == {own.encode()}


@backend()
class ListensEverywhere(ToyGroup):
    @classmethod
    def roles(cls):
        name = cls.__name__
        return {"groups": (GroupSpec(name=name, factory=cls, kit=lambda: ExposedKit(name)),)}


@backend()
class CannotBeIsolated(ListensEverywhere):
    """Its ranks begin with a second thread, so the system refuses them a network."""

    @classmethod
    def roles(cls):
        if os.environ.get("THREAD_AFTER_FORK"):
            os.register_at_fork(after_in_child=lambda: Thread(target=Event().wait).start())
        return super().roles()


@backend("4.1", "takes any object")
class TakesAnyNativeGroup(ToyGroup):
    def connect(self, native, timeout):
        return super().connect(None, timeout)


@backend("4.2", "and gathered")
class PutsItselfFirst(ToyGroup):
    def all_gather(self, tag, data):
        gathered = super().all_gather(tag, data)
        return gathered[self.rank :] + gathered[: self.rank]


@backend("4.2", "and gathered")
class StripsPadding(ToyGroup):
    def all_gather(self, tag, data):
        return [message.rstrip(b"\0") for message in super().all_gather(tag, data)]


@backend("4.3", "what a thread gathered")
class IgnoresTags(ToyGroup):
    lock = Lock()

    def all_gather(self, tag, data):
        with self.lock:
            return super().all_gather("one", data)


@backend("4.4", "must raise UnsupportedError")
class ActsAlone(ToyGroup):
    def connect(self, native, timeout):
        if group := super().connect(native, timeout):
            group.size = 1
        return group


@backend("4.5", "does not name rank 1")
class NamesNobody(ToyGroup):
    def all_gather(self, tag, data):
        try:
            return super().all_gather(tag, data)
        except relume.GroupError:
            raise relume.GroupError("timed out") from None


class AlwaysQuiet(FolderMailbox):
    def all_quiet(self, tag, is_quiet, timeout):
        return True


@backend("4.6", "due and stop_requested")
class HearsNoSignal(ToyGroup):
    def connect(self, native, timeout):
        if mailbox := JOINED.get(type(self).__name__):
            mailbox.__class__ = AlwaysQuiet
            return mailbox.group(timeout)
        return None

"""A sound zip of .npy files, and variants whose faults show only at scale, in a race or a crash."""

import errno
import io
import os
import tarfile
import tempfile
import threading
import zipfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import ClassVar

import numpy as np

import relume
from broken_backends.catalogue import backend
from broken_backends.formats import ToyFormat, Unchecked
from relume.plugin import FormatSpec, Reader, decode_manifest, encode_manifest, foreign_record


class ZipReader(Reader):
    allow_pickle = False

    def __init__(self, format, location):
        self.format, self.location = format, location
        with ExitStack() as opened, self.damage():
            self.stream = opened.enter_context(location.open())
            self.archive = zipfile.ZipFile(self.stream)
            record, _ = decode_manifest(self.archive.read(format.mark()), location)
            self.opened = opened.pop_all()
        self.members = format.members(record)
        super().__init__(record, self.fetch, location)

    def fetch(self, leaf):
        with self.damage():
            data = io.BytesIO(self.archive.read(self.members[leaf.name]))
            values = np.load(data, allow_pickle=self.allow_pickle)
            return values.view(leaf.dtype).reshape(leaf.shape)

    def close(self):
        self.opened.close()

    def is_damage(self, error):
        return getattr(error, "errno", None) in (None, errno.EINVAL)

    @contextmanager
    def damage(self):
        try:
            yield
        except relume.Error:
            raise
        except Exception as error:
            if not self.is_damage(error):
                raise
            raise relume.CorruptError(f"{self.location} is damaged: {error!a}") from error


@backend()
class ToyZip:
    """The manifest comes first, under a name by which the file is known."""

    reader = ZipReader
    amendments: ClassVar = {}

    @classmethod
    def mark(cls):
        return f"{cls.__name__}.json"

    @classmethod
    def roles(cls):
        spec = FormatSpec(
            name=cls.__name__,
            factory=cls,
            capabilities=ToyFormat.capabilities,
            recognise=lambda at: 100 if at.head[30:].startswith(cls.mark().encode()) else 0,
        )
        return {"formats": (replace(spec, **cls.amendments),)}

    def open(self, location, *, trust):
        return self.reader(self, location)

    def members(self, record):
        return {leaf.name: f"{index}.npy" for index, leaf in enumerate(record.stored)}

    def write(self, location, record, *, overwrite, team):
        members = self.members(record)
        with self.staged(location, overwrite) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(self.mark(), encode_manifest(record))
            for leaf in record.stored:
                with archive.open(members[leaf.name], "w") as member:
                    np.save(member, self.dump(leaf))

    def dump(self, leaf):
        return np.frombuffer(leaf.read().tobytes(), np.uint8)

    @contextmanager
    def staged(self, location, overwrite):
        with location.staged(overwrite=overwrite) as path, open(path, "wb") as file:
            yield file


@backend("2.14", "with a pickle as 0.npy")
class AllowsPickles(ToyZip):
    class reader(ZipReader):
        allow_pickle = True


@backend("2.20", "element 8388608 of float32[3, 1733, 1741]")
class ZeroesTheTailOfAChunk(ToyZip):
    def dump(self, leaf):
        data = super().dump(leaf).copy()
        if data.size > 32 << 20:
            data[32 << 20 :] = 0
        return data


@backend("2.20", "of float32[3, 3, 3, 3]")
class TransposesKernels(ToyZip):
    def dump(self, leaf):
        values = leaf.read()
        is_kernel = leaf.shape == (3, 3, 3, 3)
        return np.frombuffer((values.T if is_kernel else values).tobytes(), np.uint8)


@backend("2.21", "the restored state")
class ShortensNames(ToyZip):
    def members(self, record):
        return {leaf.name: ascii(leaf.name[:255]) for leaf in record.stored}


@backend("2.21", "should have the bytes")
class CountsInOneByte(ToyZip):
    def members(self, record):
        return {leaf.name: f"{index % 256}.npy" for index, leaf in enumerate(record.stored)}


@backend("2.22", "two threads")
class SharesOneFilePosition(ToyZip):
    class reader(ZipReader):
        concurrent = True

        def read(self, requests):
            for leaf, box, out in requests:
                info = self.archive.getinfo(self.members[leaf.name])
                end = info.header_offset + len(info.FileHeader()) + info.file_size
                # On one line, so that threads must be made to switch inside it.
                _, data = self.stream.seek(end - leaf.nbytes), self.stream.read(leaf.nbytes)
                out[...] = np.ndarray(leaf.shape, leaf.dtype, data.ljust(leaf.nbytes))[box.slices()]


@backend("2.22", "another thread")
class ReadsOnItsOwnThread(ToyZip):
    class reader(ZipReader):
        def __init__(self, format, location):
            super().__init__(format, location)
            self.thread = threading.get_ident()

        def read(self, requests):
            if threading.get_ident() != self.thread:
                raise RuntimeError("it was opened on another thread")
            super().read(requests)


@backend("2.22", "two saves at once")
class KeepsItsDataOnItself(Unchecked):
    def commit(self, location, data, overwrite):
        self.data = data
        with location.staged(overwrite=overwrite) as path, open(path, "wb") as file:
            file.write(self.data)


@backend("2.23", "after close(), the files ['checkpoint'] are still open")
class NeverCloses(ToyZip):
    class reader(ZipReader):
        def close(self):
            pass


@backend("2.23", "more bytes of memory")
class RemembersEveryLeaf(ToyZip):
    class reader(ZipReader):
        seen: ClassVar = []

        def fetch(self, leaf):
            self.seen.append(super().fetch(leaf))
            return self.seen[-1]


class ByHand(ToyZip):
    """It commits without `staged`, and soundly."""

    @contextmanager
    def staged(self, location, overwrite):
        location.parent.make_folder()
        with tempfile.NamedTemporaryFile(dir=location.parent.path, delete=False) as file:
            try:
                yield file
                self.sync(file)
                self.publish(file.name, location, overwrite)
            finally:
                self.clean(file.name)

    def sync(self, file):
        file.flush()
        os.fsync(file)

    def publish(self, name, location, overwrite):
        location.publish(name, overwrite=overwrite)

    def clean(self, name):
        with suppress(FileNotFoundError):
            os.remove(name)


@backend("2.23", "a failed save and a good one leave")
class LeavesItsDebris(ByHand):
    def clean(self, name):
        pass


@backend("2.24", "it replaced a rival that came just before os.rename")
class LooksAndThenRenames(ByHand):
    def publish(self, name, location, overwrite):
        if not overwrite and os.path.exists(location.path):
            raise relume.ExistsError(f"{location} exists")
        location.publish(name, overwrite=True)


@backend("2.25", "checkpoint has not been synced")
class NeverSyncs(ByHand):
    def sync(self, file):
        file.flush()


@backend("2.25", "was written to after its sync")
class SyncsBeforeFlushing(ToyFormat):
    def commit(self, location, data, overwrite):
        location.parent.make_folder()
        with open(name := f"{location}.tmp", "wb", buffering=1 << 20) as file:
            file.write(data)
            os.fsync(file)
        location.publish(name, overwrite=overwrite)


@backend("2.25", "at the commit")
class SyncsAfterPublishing(NeverSyncs):
    def publish(self, name, location, overwrite):
        super().publish(name, location, overwrite)
        location.sync()


@backend("2.25", "new folder is a folder that has not been synced")
class ForgetsTheFolder(ByHand):
    def publish(self, name, location, overwrite):
        (os.replace if overwrite else os.link)(name, location.path)


@backend("2.25", "which may be on another file system")
class WritesInTheTemporaryFolder(ToyZip):
    @contextmanager
    def staged(self, location, overwrite):
        location.parent.make_folder()
        with tempfile.NamedTemporaryFile(delete=False) as file:
            yield file
        location.publish(file.name, overwrite=overwrite)


@backend("2.25", "cannot be synced must raise OSError")
class SwallowsAFailedSync(ByHand):
    def sync(self, file):
        with suppress(OSError):
            super().sync(file)


@backend("2.26", "must raise CorruptError, and raised OSError: [Errno 22]")
class TrustsEveryErrno(ToyZip):
    class reader(ZipReader):
        def is_damage(self, error):
            return not getattr(error, "errno", None)


@backend("2.26", "must raise CorruptError, and raised NotImplementedError")
class MissesAnErrorOfZipfile(ToyZip):
    class reader(ZipReader):
        def is_damage(self, error):
            return super().is_damage(error) and not isinstance(error, NotImplementedError)


@backend("2.26", "after a flip of bit 0")
class ChecksOnlyLargeLeaves(ToyFormat):
    def decode(self, manifest, location):
        record = super().decode(manifest, location)
        for leaf in record.stored:
            leaf.checksum = leaf.checksum if leaf.nbytes > 16 else None
        return record


@backend("2.27", "must raise OSError")
class CallsEveryErrorDamage(ToyZip):
    class reader(ZipReader):
        def is_damage(self, error):
            return True


@backend("2.28", "sure of a file of 'torch'")
class ClaimsEveryZip(ToyZip):
    # Only the clause's own sample, or it would take the files of the other toys too.
    amendments: ClassVar = {"recognise": lambda at: 90 if b"archive/data.pkl" in at.head else 0}


@backend("2.29", "the state of rank 0")
class NamesMembersByPath(ToyZip):
    def members(self, record):
        return {leaf.name: ascii(leaf.path) for leaf in record.stored}


@backend("2.30", "the state made from Sources")
class IgnoresLaterAxes(ToyFormat):
    class reader(Reader):
        def read(self, requests):
            for leaf, box, out in requests:
                corner = box._replace(offset=(*box.offset[:1], *[0] * len(box.offset[1:])))
                super().read([(leaf, corner, out)])


@backend("2.31", "the files that came back")
class DropsItsFiles(ToyZip):
    def check_file_names(self, names):
        pass

    def write_with_files(self, location, record, files, *, overwrite, team):
        self.write(location, record, overwrite=overwrite, team=team)


@backend("2.32", "it calls a save debris")
class CallsEverythingDebris(ToyZip):
    amendments: ClassVar = {"is_debris": lambda at: b"CallsEverythingDebris" in at.head}


@backend("2.33", "no rank's share has")
class SharesLeaveAGap(ToyFormat):
    class reader(Reader):
        def verify_share(self, rank, ranks):
            each = len(self.record.stored) // ranks
            return self.verify(self.record.stored[rank * each : (rank + 1) * each])


@backend("2.33", "which is_name_of_a_save")
class TrustsAFixedName(ToyZip):
    amendments: ClassVar = {"is_name_of_a_save": lambda name: name == "checkpoint"}


@backend("2.1", "the format that model.TOY is saved in")
class HasASuffixThatNeverMatches(ToyZip):
    amendments: ClassVar = {"suffixes": (".TOY",)}


@backend("2.14", "with a pickle as 1.npy")
class AllowsPicklesForOddDtypes(ToyZip):
    class reader(ZipReader):
        def fetch(self, leaf):
            self.allow_pickle = leaf.dtype.kind == "V"
            return super().fetch(leaf)


@backend("2.23", "more open files")
class ClosesOnlyAfterASuccess(ByHand):
    @contextmanager
    def staged(self, location, overwrite):
        location.parent.make_folder()
        folder = os.open(location.parent.path, os.O_RDONLY)
        with super().staged(location, overwrite) as file:
            yield file
        os.close(folder)


@backend("2.24", "CorruptError")
class HasOneTemporaryName(ByHand):
    @contextmanager
    def staged(self, location, overwrite):
        location.parent.make_folder()
        with open(f"{location}.tmp", "wb") as file:
            yield file
            self.sync(file)
        self.publish(file.name, location, overwrite)


@backend("2.33", "which a resume could drop in silence")
class TakesTheOptimizerForBookkeeping(ToyZip):
    amendments: ClassVar = {"step_of": lambda entry: None, "bookkeeping": ("optimizer",)}


class NamelessReader(ZipReader):
    def arrays(self):
        return [self.fetch(leaf) for leaf in self.record.stored]

    def name_after(self, target):
        self.record, self._fetch = (
            foreign_record(dict(zip(target, self.arrays(), strict=False))),
            None,
        )


@backend("2.34", "into 11 other names must raise")
class DropsTheArraysLeftOver(ToyZip):
    reader = NamelessReader


@backend("2.34", "named by position['c']")
class SortsPositionsAsText(ToyZip):
    class reader(NamelessReader):
        def arrays(self):
            return [self.fetch(leaf) for leaf in sorted(self.record.stored, key=repr)]


@backend("2.10", "what a failed save left at a URL")
class WritesStraightToTheStore(ToyZip):
    def staged(self, location, overwrite):
        if location.fs:
            return location.fs.open(location.path, "wb")
        return super().staged(location, overwrite)


@backend("2.14", "with a pickle as 0.npy")
class RemembersTrust(ToyZip):
    has_trusted = False

    def open(self, location, *, trust):
        reader = super().open(location, trust=trust)
        reader.allow_pickle = self.has_trusted = self.has_trusted or trust
        return reader


@backend("2.17", "the failed save left a checkpoint")
class CommitsUnlessTheDiskFails(ToyZip):
    @contextmanager
    def staged(self, location, overwrite):
        failure = None
        with super().staged(location, overwrite) as file:
            try:
                yield file
            except MemoryError as error:
                failure = error
        if failure:
            raise failure


@backend("2.20", "of float64[1024, 2048]")
class TakesAFullBlockForAnEmptyTail(ToyZip):
    def dump(self, leaf):
        data = super().dump(leaf).copy()
        if data.size % 2**20 == 0:
            data[-(2**20) :] = 0
        return data


@backend("2.20", "so [123, 45] is")
class TakesArraysThatBeginAlikeForOne(ToyZip):
    def write(self, location, record, *, overwrite, team):
        self.seen = {}
        super().write(location, record, overwrite=overwrite, team=team)

    def dump(self, leaf):
        data = super().dump(leaf)
        return self.seen.setdefault((data.size, data[:4096].tobytes()), data)


@backend("2.21", "the restored state['a__b']")
class JoinsKeysWithUnderscores(ToyZip):
    def members(self, record):
        return {leaf.name: ascii(leaf.name.replace("/", "__")) for leaf in record.stored}


@backend("2.22", "tarfile.py")
class SharesATarFile(ToyFormat):
    """The seek and the read are both in the standard library."""

    class reader(Reader):
        concurrent = True

        def __init__(self, record, fetch, location):
            super().__init__(record, fetch, location)
            with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
                for leaf in record.stored:
                    info = tarfile.TarInfo(leaf.name)
                    info.size = leaf.nbytes
                    archive.addfile(info, io.BytesIO(fetch(leaf).tobytes()))
            self.archive = tarfile.open(fileobj=io.BytesIO(stream.getvalue()))
            self.members = {info.name: info for info in self.archive}

        def read(self, requests):
            for leaf, box, out in requests:
                data = self.archive.extractfile(self.members[leaf.name]).read()
                out[...] = np.ndarray(leaf.shape, leaf.dtype, data)[box.slices()]


@backend("2.22", "each with a checkpoint")
class HasOneScratchForAllReaders(ToyZip):
    class reader(ZipReader):
        def fetch(self, leaf):
            self.format.scratch = super().fetch(leaf)
            return self.format.scratch


@backend("2.23", "save 2 of arrays that change in place")
class RemembersWhatAnArrayHeld(ToyZip):
    seen: ClassVar = {}

    def dump(self, leaf):
        array, data = leaf.array.value, super().dump(leaf)
        return self.seen.setdefault(id(array), (array, data))[1] if leaf.nbytes < 2**20 else data


@backend("2.26", "verifying after a flip")
class VerifiesAPathOnce(ToyFormat):
    class reader(Reader):
        verified: ClassVar = set()

        def verify(self, leaves):
            damage = [] if str(self._where) in self.verified else super().verify(leaves)
            self.verified.add(str(self._where))
            return damage


@backend("2.27", "must raise OSError")
class CallsAFailedLargeReadShort(ToyZip):
    class reader(ZipReader):
        def fetch(self, leaf):
            if leaf.nbytes < 4 << 20:
                return super().fetch(leaf)
            with suppress(OSError):
                return super().fetch(leaf)
            raise relume.CorruptError(f"{self.location} is cut short")


@backend("2.25", "checkpoint has not been synced")
class SyncsOnlySmallFiles(ByHand):
    def sync(self, file):
        file.flush()
        if file.tell() < 4 << 20:
            os.fsync(file)


@backend("2.33", "does not read back")
class HasSharesThatFindDamageEverywhere(ToyFormat):
    class reader(Reader):
        def verify_share(self, rank, ranks):
            return [f"{self._where} is damaged; use another copy"]

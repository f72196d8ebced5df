"""A sound format of one file, and one variant for each way in which formats go wrong."""

import os
import pickle
import random
import re
import sys
from contextlib import suppress
from typing import ClassVar

import hypothesis
import numpy as np

import relume
from broken_backends.catalogue import backend
from relume.plugin import Box, FormatSpec, Reader, decode_manifest, encode_manifest


@backend()
class ToyFormat:
    """A line with its name, a line with the manifest, and then the data of each leaf."""

    capabilities = frozenset({"write", "overwrite", "contract", "checksums", "remote"})
    checksums = True
    reader = Reader

    @classmethod
    def roles(cls):
        mark = f"{cls.__name__}\n".encode()
        spec = FormatSpec(
            name=cls.__name__,
            factory=cls,
            capabilities=cls.capabilities,
            recognise=lambda location: 100 if location.head.startswith(mark) else 0,
        )
        return {"formats": (spec,)}

    def open(self, location, *, trust):
        manifest, _, data = self.load(location).partition(b"\n")[2].partition(b"\n")
        record = self.decode(manifest, location)
        if len(data) != sum(leaf.nbytes for leaf in record.stored):
            raise relume.CorruptError(f"{location} is cut short")
        arrays, start = {}, 0
        for leaf in record.stored:
            arrays[leaf.name] = np.ndarray(leaf.shape, leaf.dtype, data[start:]).copy()
            start += leaf.nbytes
        return self.reader(record, lambda leaf: arrays[leaf.name], location)

    def write(self, location, record, *, overwrite, team):
        parts = [f"{type(self).__name__}\n".encode(), self.encode(record), b"\n"]
        self.commit(location, b"".join([*parts, *map(self.dump, record.stored)]), overwrite)

    def load(self, location):
        return location.read()

    def decode(self, manifest, location):
        return decode_manifest(manifest, location)[0]

    def encode(self, record):
        return encode_manifest(record, checksums=self.checksums)

    def dump(self, leaf):
        return leaf.read().tobytes()

    def commit(self, location, data, overwrite):
        with location.staged(overwrite=overwrite) as path, open(path, "wb") as file:
            file.write(data)


class Unchecked(ToyFormat):
    """With no checksum to give a fault away, only the suite's own comparison can."""

    checksums = False


@backend("2.1", "must make 'checkpoint' alone")
class LeavesALockFile(ToyFormat):
    def commit(self, location, data, overwrite):
        super().commit(location, data, overwrite)
        open(f"{location}.lock", "w").close()


@backend("2.2", "expected the keys")
class DropsEmptyContainers(ToyFormat):
    def encode(self, record):
        record.tree = {key: item for key, item in record.tree.items() if item != {}}
        return super().encode(record)


@backend("2.2", "expected the type tuple, found list")
class ListsTuples(ToyFormat):
    def encode(self, record):
        record.tree = {
            k: [*item] if type(item) is tuple else item for k, item in record.tree.items()
        }
        return super().encode(record)


@backend("2.3", "of float64")
class Downcasts(Unchecked):
    def dump(self, leaf):
        values = leaf.read()
        with np.errstate(all="ignore"):
            return (values.astype("f4").astype("f8") if leaf.dtype == "f8" else values).tobytes()


@backend("2.3", "should have the bytes")
class LosesNanPayloads(Unchecked):
    def dump(self, leaf):
        values = leaf.read()
        return (
            np.where(np.isnan(values), np.nan, values) if leaf.dtype == "f2" else values
        ).tobytes()


@backend("2.3", "should have the bytes")
class IgnoresStrides(Unchecked):
    def dump(self, leaf):
        return leaf.read().tobytes("A")


@backend("2.4", "the restored arrays")
class SkipsZeros(ToyFormat):
    class reader(Reader):
        def read(self, requests):
            super().read([r for r in requests if any(self._fetch(r[0]).tobytes())])


@backend("2.4", "the restored arrays")
class FillsACopyOfStridedTargets(ToyFormat):
    class reader(Reader):
        def read(self, requests):
            super().read([(leaf, box, np.asarray(out, order="C")) for leaf, box, out in requests])


@backend("2.5", "KeyError")
class CachesInMemory(ToyFormat):
    cache: ClassVar = {}

    def commit(self, location, data, overwrite):
        stub = data.partition(b"\n")[0] + b"\n" + os.urandom(len(data))
        self.cache[stub] = data
        super().commit(location, stub, overwrite)

    def load(self, location):
        return self.cache[location.read()]


@backend("2.5", "FileNotFoundError")
class RemembersItsPath(ToyFormat):
    def commit(self, location, data, overwrite):
        super().commit(location, data + b"\0" + location.path.encode(), overwrite)

    def load(self, location):
        with open(location.read().rpartition(b"\0")[2], "rb") as file:
            return file.read().rpartition(b"\0")[0]


@backend("2.6", "must raise VersionError")
class IgnoresTheVersion(ToyFormat):
    def decode(self, manifest, location):
        return super().decode(re.sub(rb"\d+", b"1", manifest, count=1), location)


@backend("2.6", "does not declare contract")
class HidesItsContract(ToyFormat):
    capabilities = ToyFormat.capabilities - {"contract"}


@backend("2.7", "what trains")
class ForgetsWhatTrains(ToyFormat):
    def encode(self, record):
        for leaf in record.leaves.values():
            leaf.trainable = None
        return super().encode(record)


@backend("2.8", "and has 00000000")
class ReadsEachLeafOnce(ToyFormat):
    class reader(Reader):
        def read(self, requests):
            super().read(requests)
            for leaf, _, _ in requests:
                self._fetch(leaf)[...] = 0


@backend("2.9", "flags and generators after a save")
class DrawsFromTheGlobalGenerator(ToyFormat):
    def commit(self, location, data, overwrite):
        self.token = random.random()
        super().commit(location, data, overwrite)


@backend("2.10", "FileNotFoundError")
class ReadsOnlyDisks(ToyFormat):
    def load(self, location):
        with open(location.path, "rb") as file:
            return file.read()


@backend("2.11", "the target that holds")
class IgnoresOffsets(ToyFormat):
    class reader(Reader):
        def read(self, requests):
            super().read([(leaf, Box.whole(box.shape), out) for leaf, box, out in requests])


@backend("2.12", "the target that holds")
class WritesOneRanksShards(Unchecked):
    capabilities = ToyFormat.capabilities | {"sharded"}

    def write(self, location, record, *, overwrite, team):
        whole = {leaf.name: self.own_part(leaf).tobytes() for leaf in record.stored if leaf.array}
        by_rank = team.exchange("gather", whole, dict[str, bytes])
        if team.rank == 0:
            self.gathered = {name: data for held in by_rank[::-1] for name, data in held.items()}
            super().write(location, record, overwrite=overwrite, team=team)

    def own_part(self, leaf):
        values = np.zeros(leaf.shape, leaf.dtype)
        for box in leaf.boxes:
            values[box.slices()] = leaf.array.get(box)
        return values

    def dump(self, leaf):
        return self.gathered[leaf.name]


@backend("2.13", "must raise CorruptError")
class ClaimsChecksums(Unchecked):
    pass


@backend("2.13", "checksums that are not declared")
class HidesItsChecksums(ToyFormat):
    capabilities = ToyFormat.capabilities - {"checksums"}


@backend("2.14", "ran code")
class Unpickles(ToyFormat):
    def commit(self, location, data, overwrite):
        super().commit(location, b"Unpickles\n" + pickle.dumps(data), overwrite)

    def load(self, location):
        return pickle.loads(location.read().partition(b"\n")[2])


@backend("2.15", "must raise ExistsError")
class CommitsOverARival(ToyFormat):
    def commit(self, location, data, overwrite):
        super().commit(location, data, overwrite=True)


@backend("2.16", "old data is still on the disk")
class KeepsABackup(ToyFormat):
    def commit(self, location, data, overwrite):
        with suppress(FileNotFoundError):
            os.link(location.path, f"{location}.old")
        super().commit(location, data, overwrite)


@backend("2.17", "raised nothing")
class SwallowsWriteErrors(ToyFormat):
    def commit(self, location, data, overwrite):
        with suppress(OSError):
            super().commit(location, data, overwrite)


@backend("2.17", "CorruptError")
class WritesInPlace(ToyFormat):
    def commit(self, location, data, overwrite):
        with open(location.path, "wb") as file:
            file.write(data)


@backend("2.18", "the old checkpoint is gone")
class RemovesBeforeRenaming(ToyFormat):
    def commit(self, location, data, overwrite):
        with location.staged(overwrite=overwrite) as path, open(path, "wb") as file:
            file.write(data)
            location.remove()


@backend("2.19", "checkpoint")
class CachesByPath(ToyFormat):
    cache: ClassVar = {}

    def load(self, location):
        return self.cache.setdefault(location.path, location.read())


@backend("2.3", "Skipped")
class Skips(ToyFormat):
    def dump(self, leaf):
        import pytest

        return pytest.skip("too hard") if leaf.dtype == "f8" else super().dump(leaf)


@backend("2.3", "UnsatisfiedAssumption")
class Assumes(ToyFormat):
    def dump(self, leaf):
        hypothesis.assume(leaf.shape)
        return super().dump(leaf)


@backend("2.3", "SystemExit")
class Exits(ToyFormat):
    def dump(self, leaf):
        sys.exit(0)


@backend("2.3", "of float64")
class WeakensHypothesis(Downcasts):
    def __init__(self):
        hypothesis.settings.register_profile("lax", max_examples=1, phases=[])
        hypothesis.settings.load_profile("lax")


@backend("2.3", "with status 0")
class EndsTheProcess(ToyFormat):
    def dump(self, leaf):
        os._exit(0)

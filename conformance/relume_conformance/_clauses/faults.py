"""Clauses that tell damage, a CorruptError, from a failure of the storage, an OSError."""

import errno
import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import relume
from relume.plugin import Location
from relume_conformance._clauses.storage import Stored, files, store_to_last
from relume_conformance._harness.compare import refused, same
from relume_conformance._harness.disk import before_each_read
from relume_conformance._harness.errors import Failure, explain
from relume_conformance._harness.subject import Subject
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import noise

_TEXT = re.compile(rb"[ -~]{12,}")
_BITS = (0, 7, 3, 6, 5, 1, 2, 4)
"""First those that make the smallest and the largest change, and that set a zip's method."""


class Change(NamedTuple):
    """A flipped bit, or with no `bit` the place at which a file ends too early."""

    file: Path
    at: int
    bit: int | None

    def __repr__(self) -> str:
        harm = "a cut" if self.bit is None else f"a flip of bit {self.bit}"
        return f"{harm} at byte {self.at} of {self.file.name}"


@contextmanager
def changed(change: Change) -> Iterator[None]:
    """Change a file as a disk does, under the same inode and time, and put it right afterwards."""
    file, at, bit = change
    data, status = file.read_bytes(), file.stat()

    def write(start: int, content: bytes, size: int) -> None:
        with file.open("r+b") as stream:
            stream.seek(start)
            stream.write(content)
            stream.truncate(size)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    if bit is None:
        write(at, b"", at)
    else:
        write(at, bytes([data[at] ^ 1 << bit]), len(data))
    try:
        yield
    finally:
        write(at, data[at:], len(data))


def flips_in_data(stored: Stored) -> dict[Change, str]:
    """Give flips at both ends of each array that is stored as it is, with the array's name."""
    flips = {}
    for file, data in files(stored.path).items():
        for name, array in stored.arrays.items():
            first, last = data.find(array.tobytes()[:16]), data.rfind(array.tobytes()[-16:])
            if first >= 0:
                flips[Change(file, first, 0)] = name
            if last >= 0:
                flips[Change(file, last + min(16, array.nbytes) - 1, 6)] = name
    return flips


def _flips_in_headers(stored: Stored, chance: random.Random) -> list[Change]:
    """Give a flip of each bit that is neither data nor text, and some in text, in a good order."""
    binary, text = [], []
    for file, data in files(stored.path).items():
        rest = set(range(len(data)))
        for array in stored.arrays.values():
            if (start := data.find(array.tobytes())) >= 0:
                rest -= set(range(start, start + array.nbytes))
        printable = {at for run in _TEXT.finditer(data) for at in range(*run.span())}
        # Long runs of zeros are padding.
        rest -= {at for run in re.finditer(rb"\0{32,}", data) for at in range(*run.span())[12:-12]}
        binary += [(file, at) for at in sorted(rest - printable)]
        text += [Change(file, at, chance.randrange(8)) for at in sorted(printable)]
    chance.shuffle(binary)
    chance.shuffle(text)
    flips = [Change(file, at, bit) for bit in _BITS for file, at in binary]
    for index, flip in enumerate(text):
        flips.insert(8 * index, flip)
    return flips


def _opened(subject: Subject, path: Path) -> relume.Checkpoint:
    """Open a checkpoint without the help of other formats, which would each look at it first."""
    reader = subject.implementation.open(Location(path), trust=False)
    return relume.Checkpoint(str(path), subject.name, reader, reader.record.tree)


def damage_anywhere(trial: Trial) -> None:
    def never_wrong(change: Change) -> None:
        with changed(change):
            try:
                if not trial.subject.spec.recognise(Location(small.path)):
                    return
                with _opened(trial.subject, small.path) as checkpoint:
                    loaded = checkpoint.read()
            except relume.Error:
                return
            except Exception as error:
                problem = f"{change} must raise CorruptError, and raised {explain(error)}"
                raise Failure(problem) from error
        same(whole, loaded, f"what loads after {change}")

    def is_noticed(change: Change) -> None:
        name = in_data[change]
        array = large.arrays[name]
        with changed(change), suppress(relume.CorruptError), relume.open(large.path) as checkpoint:
            for end in (slice(0, 1), slice(-1, None)) if array.ndim else ():
                with suppress(relume.CorruptError):
                    part = checkpoint.read(relume.Source(name)[end])
                    same(array[end], part, f"a part of {name} after {change}")
            for turn in ("reading", "reading again"):
                with refused(relume.CorruptError, f"{turn} after {change}"):
                    checkpoint.read(name)
            with refused(relume.CorruptError, f"verifying after {change}"):
                checkpoint.verify()

    chance = random.Random(trial.seed)
    small = store_to_last(trial, [noise(0, (9,)), noise(1, (2, 3))])
    whole = relume.load(small.path)
    # A folder's format is slow to open, and its files are left to its library.
    budget = trial.examples * (100 if small.path.is_file() else 3)
    sizes = {file: len(data) for file, data in files(small.path).items()}
    cuts = [Change(file, at, None) for file, size in sizes.items() for at in range(size)]
    trial.each(chance.sample(cuts, min(len(cuts), budget // 10)), never_wrong)
    if not trial.subject.declares("checksums"):
        trial.undeclared = "checksums"
        return
    flips = _flips_in_headers(small, chance)
    trial.each(flips[:budget], never_wrong)
    trial.note = f"{len(flips[:budget])} of {len(flips)} flips in headers"

    large = store_to_last(trial, [noise(0, (3,)), noise(1, (1100, 1001)), noise(2, ())])
    same(large.arrays, large.read(), "the arrays before any damage")
    with relume.open(large.path) as checkpoint:
        checkpoint.verify()
    in_data = flips_in_data(large)
    trial.each(in_data, is_noticed)
    if not in_data:
        trial.not_shown.append("flips at the ends of arrays, whose bytes were not found in a file")


class Outage(NamedTuple):
    """The reads that fail, counted from the opening of a checkpoint."""

    first: int
    is_lasting: bool
    task: str


def failing_storage(trial: Trial) -> None:
    def use(task: str, listener: Callable[[], object]) -> Any:
        path = stored.path
        with before_each_read(path.parent, listener), _opened(trial.subject, path) as checkpoint:
            if task == "read a part":
                return checkpoint.read(relume.Source(next(iter(stored.arrays)))[500:600])
            return getattr(checkpoint, task)()

    def check(outage: Outage) -> None:
        def fail() -> None:
            number = next(reads)
            if number == outage.first or (number > outage.first and outage.is_lasting):
                raise failure

        code = errno.EIO if outage.is_lasting else errno.ECONNRESET
        reads, failure = count(), OSError(code, "the storage failed")
        try:
            found = use(outage.task, fail)
        except OSError:
            return
        except Exception as error:
            if not _is_hidden_by_a_library(failure, error):
                problem = f"a read that fails with {errno.errorcode[code]} must raise OSError"
                raise Failure(f"{problem}, and raised {explain(error)}") from error
            trial.not_shown = ["some failures, which the format's library reports as damage"]
        else:
            same(sound[outage.task], found, f"the result of {outage.task!r} though a read failed")

    stored = store_to_last(trial, [noise(0, (1100, 1001)), noise(1, (2, 3))])
    chance, sound = random.Random(trial.seed), {}
    for task in ("read", "read a part", "verify"):
        sound[task] = use(task, listener := mock.Mock())
        reads = range(listener.call_count)
        chosen = {*reads[:2], *reads[-2:], *chance.sample(reads, min(len(reads), trial.examples))}
        trial.each([Outage(at, at % 2 == 0, task) for at in sorted(chosen)], check)
    if not trial.ran:
        trial.not_shown.append("the format reads its files without Python's help")


def _is_hidden_by_a_library(failure: OSError, error: BaseException) -> bool:
    """Say whether the backend got another error in its place, as it does from `zipfile`."""
    seen = error.__context__
    while isinstance(seen, relume.Error):
        seen = seen.__context__
    if seen is None or isinstance(seen, OSError):
        return False
    return isinstance(error, relume.Error) and seen.__context__ is failure

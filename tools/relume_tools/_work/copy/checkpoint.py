"""Copies one checkpoint. It is verified before it is committed, and never replaced by damage."""

import errno
from contextlib import suppress
from pathlib import Path

from relume import Checkpoint, CorruptError, ExistsError, NotFoundError, UnsupportedError
from relume.plugin import LifeCycle, Location
from relume_tools._state.folders import formats, holds_checkpoint, is_named_by_a_save, life_cycle
from relume_tools._work.copy.files import (
    Job,
    copy_file,
    copy_folder,
    copy_others,
    differs,
    files_under,
    index_last,
)
from relume_tools._work.copy.transfer import CHUNK
from relume_tools._work.verify import damage_in


def copy_checkpoint(checkpoint: Checkpoint, source: Location, target: Location, job: Job) -> None:
    if target.fs and not {"remote", "remote_read"} & set(formats()[checkpoint.format].capabilities):
        raise UnsupportedError(
            f"the format {checkpoint.format!r} cannot be read from a store such as {target}; "
            "put it there with `relume convert`"
        )
    if cycle := life_cycle(checkpoint.format):
        _CommittedCopy(checkpoint, cycle, source, target, job).run()
    else:
        _copy_plainly(checkpoint, source, target, job)


def _stem(prefix: Location) -> str:
    """A prefix may be named by its index."""
    return prefix.name.removesuffix(".index")


def prefix_files(prefix: Location) -> list[str]:
    """Name the files of a checkpoint that is no file or folder, but the start of their names."""
    stem = _stem(prefix)
    starts = (f"{stem}.index", f"{stem}.data-")
    return index_last(name for name in prefix.parent.names if name.startswith(starts))


def _require_sound(checkpoint: Checkpoint, job: Job) -> None:
    if damage := damage_in(checkpoint, progress=job.progress):
        raise CorruptError(damage[0])


def _copy_plainly(checkpoint: Checkpoint, source: Location, target: Location, job: Job) -> None:
    size = source.size()
    if size is not None and (source.name.endswith(".index.json") or ".data-0" in source.name):
        raise UnsupportedError(
            f"{source} is one of several files of a checkpoint; name their folder or their prefix"
        )
    _require_sound(checkpoint, job)
    if size is not None and not source.name.endswith(".index"):
        copy_file(source, target, job, overwrite=job.overwrite)
    elif source.names:
        copy_folder(source, target, job)
    else:
        for name in prefix_files(source):
            file = target.parent / (_stem(target) + name.removeprefix(_stem(source)))
            copy_file(source.parent / name, file, job, overwrite=job.overwrite)


class _AsIfCommitted(Location):
    """A copy's folder as it will be once its last file is in: that name leads to the source's."""

    def __init__(self, folder: Location, last: str, original: Location) -> None:
        super().__init__(folder)
        self._folder, self._last, self._original = folder, last, original

    def __truediv__(self, name: str) -> Location:
        return self._original if name == self._last else self._folder / name


class _CommittedCopy:
    """One copy of a checkpoint whose format lists its files, of which the last commits it.

    The bulk is in files with names that are unique to one save. They grow in place, beside any
    checkpoint that they are to replace, and the source's own checksums then vouch for them.
    """

    def __init__(
        self, original: Checkpoint, cycle: LifeCycle, source: Location, target: Location, job: Job
    ) -> None:
        self._original, self._cycle, self._job = original, cycle, job
        self._source, self._target = source, target
        *self._names, self._last = cycle.own_files(self._source)
        self._manifest = (self._source / self._last).read()
        self._bulk = [name for name in self._names if is_named_by_a_save(name)]

    def run(self) -> None:
        source, target, job, last = self._source, self._target, self._job, self._last
        is_committed = self._cycle.is_committed(target)
        is_same = is_committed and (target / last).read() == self._manifest
        replaced = [] if is_same else self._files_to_replace(is_committed)
        self._original.verify([], files=True)
        try:
            self._copy_bulk(is_committed=is_same)
        except (CorruptError, NotFoundError, FileNotFoundError):
            # The source is damaged or was pruned, so there will be nothing to go on with.
            if not is_same:
                self._discard(set(self._bulk) - set(replaced))
            raise
        for name in self._names:
            if name not in self._bulk:
                copy_file(source / name, target / name, job, overwrite=job.overwrite)
        own = {*self._names, last}
        others = [name for name in files_under(source, source.names, job) if name not in own]
        copy_others(source, target, others, job)
        if not is_same:
            self._commit(overwrite=is_committed)
        for name in set(replaced) - own - set(others):
            (target / name).remove()

    def _files_to_replace(self, is_committed: bool) -> list[str]:
        """Refuse a target that holds anything but debris, or a checkpoint to overwrite."""
        target = self._target
        if target.size() is not None:
            raise ExistsError(f"{target} is a file, and the checkpoint is a folder; choose another")
        format = formats()[self._original.format]
        if not is_committed:
            # An interrupted copy has the bulk, and may have the weights of a `files=` too.
            if not any(map(is_named_by_a_save, target.names)) and holds_checkpoint(target):
                raise ExistsError(f"{target} holds a checkpoint in another format; choose another")
            return []
        if not format.recognise(target):
            raise ExistsError(f"{target / self._last} belongs to another program; choose another")
        if not self._job.overwrite:
            raise differs(target)
        try:
            return self._cycle.own_files(target)
        except CorruptError:
            return [name for name in target.names if is_named_by_a_save(name)]

    def _copy_bulk(self, *, is_committed: bool) -> None:
        """Go on from what is there. If that proves wrong and the source does not, start again."""
        source, target, job = self._source, self._target, self._job
        for resume in (True, False):
            if resume and is_committed:
                job.found += sum((target / name).size() or 0 for name in self._bulk)
            else:
                self._send_bulk(resume=resume)
            if not (damage := self._damage_in_copy()):
                return
            _require_sound(self._original, job)
        raise OSError(errno.EIO, f"{source} is sound, and its copy is not: {damage[0]}")

    def _send_bulk(self, *, resume: bool) -> None:
        for name in self._bulk:
            file, copy = self._source / name, self._target / name
            if (size := file.size()) is None:
                continue  # Verifying tells whether it was pruned or lost.
            # Not every small file is covered by the checksums of the arrays.
            if size <= CHUNK:
                copy_file(file, copy, self._job, overwrite=True)
            else:
                self._job.send(file, copy, size, resume=resume)

    def _damage_in_copy(self) -> list[str]:
        format = self._original.format
        folder = _AsIfCommitted(self._target, self._last, self._source / self._last)
        reader = formats()[format].load().open(folder, trust=False)
        with Checkpoint(str(self._target), format, reader, reader.record.tree) as copy:
            return damage_in(copy, progress=self._job.progress)

    def _discard(self, names: set[str]) -> None:
        with suppress(OSError):
            for name in names:
                (self._target / name).remove()
            if not self._target.listing():
                self._cycle.clear_debris(self._target)

    def _commit(self, *, overwrite: bool) -> None:
        source, target = self._source, self._target
        # An overwrite of the source would have had the copy verified against another manifest.
        if (source / self._last).read() != self._manifest:
            raise ExistsError(f"{source} was saved anew while it was copied; copy it again")
        target.make_folder()
        if not target.fs:
            # The names of the data must be durable before a manifest that needs them can be.
            target.sync()
        with (target / self._last).staged(overwrite=overwrite) as scratch:
            Path(scratch).write_bytes(self._manifest)
        self._job.sent += len(self._manifest)

"""Saving: describe the state, agree on it across ranks, and hand it to a format."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from relume._data.collector import collecting
from relume._data.errors import ExistsError, UnsupportedError
from relume._data.leaf import Leaf
from relume._data.record import Record
from relume._data.values import is_plain
from relume._formats.detect import format_to_write, recognise, require
from relume._live.limits import Sizes
from relume._plugins import registry
from relume._plugins.specs import FormatSpec
from relume._ranks.team import Team
from relume._save.agree import agree_on_record
from relume._save.capture import capture, unpacked
from relume._save.files import Files, take_files
from relume._save.replicas import with_replicas_proved
from relume._save.snapshot import Snapshot
from relume._storage.location import Location, PathLike
from relume._storage.retries import retrying_for


def save(
    path: PathLike,
    state: object,
    *,
    format: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    files: Files | None = None,
    overwrite: bool = False,
    trainable: Iterable[str] | None = None,
    omit: Iterable[str] = (),
    group: object = None,
    timeout: float = 600,
) -> None:
    """Write a checkpoint, durably and atomically. The state itself does not change.

    In a distributed job, every rank makes the same call.

    Args:
        path: Where to write: a local path, or an fsspec URL such as `s3://bucket/name`.
        state: What to save. It is usually a dict of models, optimizers, arrays and plain values.
        format: The name of a format. The default is `relume`, unless the path has another format's
            suffix, such as `.safetensors`.
        metadata: A dict of plain values, which `open(path).metadata` gives back.
        files: More files for the checkpoint's folder, as `{name: bytes or the path of a file}`.
        overwrite: Replace the checkpoint that is there, in one atomic step.
        trainable: Patterns of the arrays that train, such as `["model/head"]`. It is for NumPy and
            plain JAX, whose arrays do not say so themselves.
        omit: Patterns of frozen parameters to leave out, such as the base model under LoRA. Only a
            fingerprint of each is stored, which a restore compares with its target.
        group: None for the job's own processes, False to act alone, or a process group.
        timeout: Seconds to wait for the other ranks at each step, and to retry a failing store.

    Raises:
        ExistsError: Something is at the path already, and may not be replaced.
        UnsupportedError: The state holds an object that cannot be saved. The message names it.
    """
    team = Team(group, timeout, "save")
    with team.failing_together():
        location = Location(path)

    def write() -> int:
        if isinstance(state, Snapshot) and trainable is None and not omit:
            snapshot = state
        else:
            snapshot = capture(state, trainable=trainable, omit=omit)
        return _write(location, snapshot, format, metadata, files, overwrite, team)

    saving(location, team, timeout, write)


def saving(location: Location, team: Team, timeout: float, write: Callable[[], int]) -> None:
    """Do a save, and tell the log and the listeners. `write` gives the size of the state."""
    began = time.perf_counter()
    registry.emit("save_started", path=str(location), rank=team.rank)
    try:
        # All that `write` makes is freed as it returns, so the collector has no catching up to do.
        with team.failing_together(), collecting(False), retrying_for(timeout):
            nbytes = write()
    except BaseException as error:
        registry.emit("save_failed", path=str(location), rank=team.rank, error=error)
        raise
    seconds = time.perf_counter() - began
    registry.log.info("saved %s: %.1f MB in %.2f s", location, nbytes / 1e6, seconds)
    registry.emit(
        "save_committed", path=str(location), rank=team.rank, nbytes=nbytes, seconds=seconds
    )


def _write(
    location: Location,
    snapshot: Snapshot,
    format: str | None,
    metadata: Mapping[str, Any] | None,
    files: Files | None,
    overwrite: bool,
    team: Team,
) -> int:
    spec = format_to_write(location, format)
    if not spec.packs:
        snapshot = unpacked(snapshot)
    if team.size > 1:
        remedy = "save in the default format and convert, or pass group=False on one rank"
        require(spec, "sharded", "be written by several ranks", remedy)
    if any(leaf.omitted for leaf in snapshot.record.leaves.values()):
        require(spec, "contract", "omit leaves", "use the default format")
    metadata = dict(metadata or {})
    # A cycle would keep `is_plain` from ending.
    Sizes().check(metadata, 0, "")
    if not is_plain(metadata):
        raise UnsupportedError("metadata may hold only plain values; put the rest in the state")
    contents = take_files(files, spec)
    if team.rank == 0:
        check_vacant(location, spec, overwrite)

    def write(record: Record) -> None:
        record.metadata = deepcopy(metadata)
        writer = registry.implementation(spec)
        if contents:
            writer.write_with_files(location, record, contents, overwrite=overwrite, team=team)
        else:
            writer.write(location, record, overwrite=overwrite, team=team)
        team.exchange("committed")

    return agree_and_write(location, snapshot, spec, team, write)


def agree_and_write(
    location: Location,
    snapshot: Snapshot,
    spec: FormatSpec,
    team: Team,
    write: Callable[[Record], None],
) -> int:
    def attempt(digests: dict[Leaf, str]) -> int:
        step, whole = saving_to(location), not spec.writes_by_share
        record, nbytes = agree_on_record(snapshot, digests, team, step, whole=whole)
        write(record)
        return nbytes

    if team.size == 1:
        return attempt({})
    return with_replicas_proved(attempt, snapshot.record, team, may_guess=spec.writes_by_share)


def saving_to(location: Location) -> str:
    """Name the step at which the ranks agree, so that they meet only if their paths do."""
    where = str(location) if location.fs else os.path.realpath(location.path)
    return f"saving to {where!a}"


def check_vacant(location: Location, spec: FormatSpec, overwrite: bool) -> None:
    """Refuse early. The format's atomic commit has the last word, and judges its own debris."""
    found = None
    with suppress(OSError):
        found = recognise(location)
    if location.size() is not None:
        if not overwrite:
            remedy = (
                "pass overwrite=True to replace it" if found is spec else "save to another path"
            )
            raise ExistsError(f"{location} already exists; {remedy}")
    elif found and found is not spec:
        raise ExistsError(f"{location} holds a checkpoint in {found.name!r} format; save elsewhere")
    if overwrite and "overwrite" not in spec.capabilities and location.exists():
        require(spec, "overwrite", f"overwrite {location} atomically", "save to a new path")

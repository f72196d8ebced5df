"""Restoring: check everything first, then change the target in a fixed order."""

import gc
import time
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any, Literal

from relume._contracts.reconstruction import reconstruct
from relume._data.collector import collecting
from relume._data.record import Fields, Record
from relume._data.report import Report
from relume._formats.checkpoint import Checkpoint, open
from relume._formats.reader import Reader
from relume._plugins import registry
from relume._ranks.team import Team
from relume._restore.job import FreshJob, Job
from relume._restore.options import Options, Policy, SourcesOption, Unexpected
from relume._storage.location import Location, PathLike
from relume._storage.retries import retrying_for


class Opened(Location):
    """The place of a checkpoint that is open already. `restore` reads that one, and closes it."""

    def __init__(self, place: Location, checkpoint: Checkpoint) -> None:
        super().__init__(place)
        self.checkpoint = checkpoint


def restore(
    path: PathLike,
    target: Any,
    *,
    sources: SourcesOption = None,
    keep: Iterable[str] = (),
    grow: Iterable[str] = (),
    unexpected: Unexpected = "error",
    cast: bool | Literal["saved"] = False,
    trainable: Iterable[str] | None = None,
    check_trainable: bool | Literal["saved"] = True,
    on_resize: Policy | Mapping[str, Policy] = "error",
    donate: bool = False,
    trust: bool = False,
    group: object = None,
    timeout: float = 600,
) -> Any:
    """Load a checkpoint into objects that you have made, and give them back.

    Models, optimizers and mutable arrays are filled in place. Numbers, tuples and JAX arrays cannot
    be, so always use the result. In a distributed job, every rank makes the same call.

    Args:
        path: A checkpoint in any format, or a run's folder for its newest step.
        target: The objects to fill, laid out as the saved state was. A top-level item that it
            leaves out is not read. Any part of it may be a `Build`.
        sources: Where to find what was saved under another name, as `{target prefix: saved
            prefix}`. Or a function `f(target_path, saved_paths)` that gives a saved path, or None
            for the default. For one array, a `Source` may stand for the saved path.
        keep: Patterns of what keeps its present value and is not read, such as `["model/head"]` for
            a new head.
        grow: Patterns of arrays that may be larger than the saved ones, such as an embedding with
            new rows. The saved values fill the leading corner. The rest of a weight keeps its
            values, and the rest of its optimizer state is zero.
        unexpected: "error", "warn" or "ignore", for saved values that the target has no place for.
            Only the top-level items in use are looked at.
        cast: True converts to the target's dtype. "saved" gives immutable targets the saved one.
        trainable: Patterns of the arrays that train, as for `save`.
        check_trainable: True refuses a change in which parameters are frozen. False allows it, to
            fine-tune. "saved" freezes and unfreezes the target as it was saved.
        on_resize: What per-rank values become when the number of ranks has changed: an "error",
            "keep" the target's, take the "first" rank's, or `{pattern: one of those}`.
        donate: Free each immutable array of the target as its replacement arrives, to save memory.
        trust: Allow code that the file names to run, as unpickling does.
        group: None for the job's own processes, False to act alone, or a process group.
        timeout: Seconds to wait for the other ranks at each step, and to retry a failing store.

    Returns:
        The restored state, laid out as the target is.

    Raises:
        NotFoundError: There is no checkpoint at the path.
        ContractError: The checkpoint does not fit the target. The message lists the differences.
        CorruptError: The checkpoint is damaged. The error's `modified` says whether the target has
            been touched.
    """
    team, began = Team(group, timeout, "restore"), time.perf_counter()
    with team.failing_together():
        where = str(Location(path))
        options = Options(
            sources=sources,
            keep=keep,
            grow=grow,
            unexpected=unexpected,
            cast=cast,
            trainable=trainable,
            check_trainable=check_trainable,
            on_resize=on_resize,
            donate=donate,
            trust=trust,
        )
    registry.emit("restore_starting", path=where, rank=team.rank)
    with team.failing_together(), collecting(False) as collects, retrying_for(timeout):
        state, report = _restore(path, target, options, team, collects)
    seconds = time.perf_counter() - began
    remarks = "".join(f"; {remark}" for remark in report._remarks())
    registry.log.info(
        "restored %s: %.1f MB in %.2f s%s", where, report.nbytes / 1e6, seconds, remarks
    )
    registry.emit("restore_finished", path=where, rank=team.rank, report=report)
    return state


def _restore(
    path: PathLike, target: object, options: Options, team: Team, collects: bool
) -> tuple[Any, Report]:
    job = None
    try:
        checkpoint = (
            path.checkpoint if isinstance(path, Opened) else open(path, trust=options.trust)
        )
        with checkpoint:
            job = Job(checkpoint, target, options, team, collects)
            with closing(job):
                reconstruct(job)
            return job.state, job.report
    except BaseException as error:
        with suppress(AttributeError):
            error.modified = job is not None and job.modified  # type: ignore[attr-defined]
        raise


def check(path: PathLike, target: Any, **options: Any) -> Report:
    """Say whether a checkpoint fits a target: a dry run of `restore`, with the same options.

    It changes nothing and calls no `Build`.

    Returns:
        A `Report`. Its `ok` is the answer, and `print(report)` shows the differences.
    """
    timeout = options.pop("timeout", 600)
    team = Team(options.pop("group", None), timeout, "restore")
    with team.failing_together(), retrying_for(timeout):
        parsed = Options(**options)
        with (
            collecting(False),
            open(path, trust=parsed.trust) as checkpoint,
            closing(Job(checkpoint, target, parsed, team, collects=False)) as job,
        ):
            return job.dry_run()


def build_fresh(target: Any) -> Any:
    """Start a run that has no checkpoint: give the target with each `Build` in it called.

    They are called in order, with `saved=None`, and nothing else changes.
    """
    nothing = Checkpoint("nothing", "", Reader(Record(Fields(), {})), Fields())
    keep_all, alone = Options(keep=[""]), Team(False, 0, "")
    with closing(FreshJob(nothing, target, keep_all, alone, gc.isenabled())) as job:
        reconstruct(job)
    return job.state

"""Restoring: check everything first, then change the target in a fixed order."""

import gc
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from relume._data.collector import collecting
from relume._data.errors import ContractError
from relume._data.items import Build
from relume._data.record import Fields, Record
from relume._data.report import Report
from relume._formats import checkpoint as _checkpoint
from relume._formats.checkpoint import Checkpoint
from relume._formats.reader import Reader
from relume._formats.saved_tree import ABSENT
from relume._live.walk import CONTENT, Node
from relume._plugins import registry
from relume._plugins.roles import Stage
from relume._ranks.team import Team
from relume._restore.match import Matcher
from relume._restore.plan import Options, Plan, Policy, Unexpected
from relume._restore.sources import SourcesOption
from relume._restore.transfer import transfer
from relume._restore.verdict import judge
from relume._storage.location import Location, PathLike


def restore(
    path: PathLike,
    target: Any,
    *,
    sources: SourcesOption = None,
    keep: Iterable[str] = (),
    unexpected: Unexpected = "error",
    cast: bool | Literal["saved"] = False,
    trainable: Iterable[str] | None = None,
    check_trainable: bool = True,
    on_resize: Policy | Mapping[str, Policy] = "error",
    donate: bool = False,
    trust: bool = False,
    group: object = None,
    timeout: float = 600,
) -> Any:
    """Fill the target in place, and return it with new values for what is immutable.

    Args:
        path: A checkpoint in any format.
        target: A tree like the one saved. Any part of it may be a `Build`.
        sources: `{target prefix: saved prefix}`, or `f(target_path, saved_paths)` that gives a
            saved path, or None for the default.
        keep: Patterns of target leaves that keep their values and are not read.
        unexpected: What to do about saved leaves, under the items in use, that nothing takes.
        cast: True converts to the target's dtype. "saved" gives immutable targets the saved one.
        trainable: Patterns that say which leaves train, for trees that do not know.
        check_trainable: Refuse a change in which leaves train. Turn it off to fine-tune.
        on_resize: What per-rank values become when the number of ranks has changed.
        donate: Free each immutable array of the target as its replacement arrives.
        trust: Allow code that the file names to run.
        group: None for the job's own processes, False to act alone, or a process group.
        timeout: Seconds to wait for the other ranks at each step.
    """
    team, began = Team(group, timeout, "restore"), time.perf_counter()
    with team.failing_together():
        where = str(Location(path))
        options = Options(
            sources=sources, keep=keep, unexpected=unexpected, cast=cast, trainable=trainable,
            check_trainable=check_trainable, on_resize=on_resize, donate=donate, trust=trust,
        )  # fmt: skip
    registry.emit("restore_starting", path=where, rank=team.rank)
    with team.failing_together(), collecting(False) as collects:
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
        with _checkpoint.open(path, trust=options.trust) as checkpoint:
            job = _Restore(Plan(checkpoint, options, team), target)
            return job.run(collects), job.plan.report
    except BaseException as error:
        with suppress(AttributeError):
            error.modified = job is not None and job.modified  # type: ignore[attr-defined]
        raise


def check(path: PathLike, target: Any, **options: Any) -> Report:
    """Say what `restore` would find, given its options. It changes nothing and calls no Build."""
    team = Team(options.pop("group", None), options.pop("timeout", 600), "restore")
    with team.failing_together():
        parsed = Options(**options)
        with collecting(False), _checkpoint.open(path, trust=parsed.trust) as checkpoint:
            job = _Restore(Plan(checkpoint, parsed, team), target)
            job.examine(job.root)
    job.plan.report.unchecked = [node.path for node in job.plan.builds]
    return job.plan.report


def build_fresh(target: Any) -> Any:
    """Call each `Build` of a target in order, with `saved=None`, and change nothing else."""
    nothing = Checkpoint("nothing", "", Reader(Record(Fields(), {})), Fields())
    return _Restore(Plan(nothing, Options(keep=[""]), Team(False, 0, "")), target).run(
        gc.isenabled()
    )


class _Restore:
    def __init__(self, plan: Plan, target: object) -> None:
        self.plan = plan
        self.root = plan.walk.root(target)
        self.modified = False
        self._matcher = Matcher(plan)
        self._warned = 0

    def examine(self, node: Node | None) -> bool:
        """Check a new part of the target, and say whether any rank has a Build left to call."""
        if node:
            known, self.plan.builds = self.plan.builds, []
            self._matcher.run(node)
            for build in self.plan.builds:
                self._saved_for(build)
            self.plan.builds += known
        return judge(self.plan, self._matcher.arrays, self.root)

    def run(self, collects: bool) -> Any:
        plan = self.plan
        node: Node | None = self.root
        while True:
            builds_left = self.examine(node)
            if not plan.report.ok:
                raise ContractError(str(plan.report))
            for text in plan.report.warnings[self._warned :]:
                warnings.warn(f"{plan.report.path}: {text}", stacklevel=4)
            self._warned = len(plan.report.warnings)
            self._load(Stage.MODEL)
            if not builds_left:
                break
            # A Build may run collectives, so no rank enters one after another has failed.
            plan.team.exchange("loaded")
            with collecting(collects):
                node = self._build(plan.builds.pop(0)) if plan.builds else None
        # A scheduler's constructor sets its optimizer's rate, so both load after every Build.
        for stage in [*Stage][1:]:
            self._load(stage)
        plan.team.exchange("restored")
        # A branch may hold its scope, and the cycle would keep the replaced arrays alive.
        vars(self._matcher).clear()
        return self.root.value

    def _saved_for(self, node: Node) -> Checkpoint | None:
        plan = self.plan
        wanted, entry = plan.sources.find(node.path)
        tree = entry.value if entry else plan.saved.subtree(wanted)
        if tree is not ABSENT:
            return Checkpoint(plan.checkpoint.path, plan.checkpoint.format, plan.reader, tree)
        if not (plan.keeps(node, None) or plan.sources.opaque or plan.sources.below(node.path)):
            plan.findings.missing.append((node, wanted))
        return None

    def _build(self, node: Node) -> Node:
        built = node.value.f(self.root.value, self._saved_for(node))
        content = self.plan.walk.root(built, node.keys, node.path, node.stage)
        content.fresh = True
        node.children, node.rebuild = {CONTENT: content}, lambda children: children[CONTENT]
        return content

    def _load(self, stage: Stage) -> None:
        plan = self.plan
        loads, plan.loads[stage] = plan.loads[stage], []
        donate = plan.options.donate
        self.modified |= any(donate or load.array.storage is not None for load in loads)
        transfer(plan.reader, loads, plan.spared)
        self._settle(self.root, stage)

    def _settle(self, node: Node, stage: Stage) -> bool:
        """Rebuild, from the leaves up, what has new parts. Say whether the node is complete."""
        if node.stage > stage:
            return False
        if node.children is None or node.rebuild is None:
            return type(node.value) is not Build
        children = node.children
        complete = True
        for child in children.values():
            complete &= self._settle(child, stage)
        if node.due or any(child.fresh for child in children.values()):
            self.modified |= node.branch is not None or not isinstance(node.value, tuple)
            value = node.rebuild({key: child.value for key, child in children.items()})
            # A container may be the temporary content of a branch, which must hear of any change.
            node.fresh = node.fresh or value is not node.value or node.branch is None
            node.value, node.due = value, False
            for child in children.values():
                child.fresh = False
        if complete:
            node.rebuild = None
        return complete

"""One restore, as the steps that the reconstruction contract puts in order."""

from collections.abc import Sequence
from typing import Any

from relume._contracts.reconstruction import Stage
from relume._data.collector import collecting
from relume._data.errors import ContractError
from relume._data.report import Report
from relume._data.warn import warn
from relume._formats.checkpoint import Checkpoint
from relume._formats.reshaping.derived import DerivedReader
from relume._formats.saved_tree import ABSENT
from relume._live.walk import Walk
from relume._ranks.team import Team
from relume._restore.apply import Applier
from relume._restore.context import Context
from relume._restore.match import Matcher
from relume._restore.options import Options
from relume._restore.plan import Construct, Keep, Plan
from relume._restore.verdict import Verdict


class Job:
    """Hands each plan from the matcher to the verdict and the applier.

    Making one matches the target, and changes nothing. `collects` is the user's own setting of
    the cycle collector, which their Builds run under.
    """

    def __init__(
        self, checkpoint: Checkpoint, target: object, options: Options, team: Team, collects: bool
    ) -> None:
        self._checkpoint, self._team, self._collects = checkpoint, team, collects
        if options.sources is None:
            checkpoint._reader.name_after(target)
        reader = DerivedReader(checkpoint._reader)
        context = Context.of(reader.record, options, team.rank, team.size)
        self._walk = Walk()
        root = self._walk.root(target)
        self._verdict = Verdict(checkpoint.path, context, reader, team, root)
        self._matcher = Matcher(context, reader, self._walk, warn=self.report.warnings.append)
        self._warned = 0
        self._unjudged = self._matcher.match(root)
        self._applier = Applier(reader, self._unjudged, donate=options.donate)

    @property
    def report(self) -> Report:
        return self._verdict.report

    @property
    def state(self) -> Any:
        return self._applier.state

    @property
    def modified(self) -> bool:
        return self._applier.modified

    def dry_run(self) -> Report:
        builds = self.first_builds()
        self._verdict.judge(self._unjudged, builds)
        self.report.unchecked += [place.node.path for place in builds]
        return self.report

    def first_builds(self) -> Sequence[Construct]:
        return self._unjudged.builds

    def build(self, place: Construct) -> Sequence[Construct]:
        saved = None if place.saved is ABSENT else self._checkpoint._part(place.saved)
        with collecting(self._collects):
            built = place.node.value.f(self.state, saved)
        self._unjudged = self._matcher.match(self._walk.in_place_of(place.node, built))
        self._applier.add_built(place, self._unjudged)
        return self._unjudged.builds

    def judge(self, unbuilt: Sequence[Construct]) -> bool:
        plan, self._unjudged = self._unjudged, Plan(Keep(None))
        any_left = self._verdict.judge(plan, unbuilt)
        if not self.report.ok:
            raise ContractError(str(self.report))
        self._warn()
        return any_left

    def load(self, stage: Stage) -> None:
        self._applier.load(stage)
        # A branch may warn as it is rebuilt, too.
        self._warn()

    def meet(self, step: str) -> None:
        self._team.exchange(step)

    def close(self) -> None:
        self._matcher.close()

    def _warn(self) -> None:
        for text in self.report.warnings[self._warned :]:
            warn(f"{self.report.path}: {text}")
        self._warned = len(self.report.warnings)


class FreshJob(Job):
    """Only calls a target's Builds. Nothing is loaded, so nothing can have been left behind."""

    def _warn(self) -> None:
        pass

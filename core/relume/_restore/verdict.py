"""Judges a round of matching as a whole, across ranks, and reports every difference at once."""

from collections.abc import Sequence

import msgspec

from relume._contracts import trainable
from relume._data.errors import GroupError, listing
from relume._data.leaf import Leaf
from relume._data.report import Report
from relume._formats.reader import Reader
from relume._live.node import Node
from relume._ranks.team import Team
from relume._restore.bases import (
    Fingerprints,
    Partials,
    base_problems,
    fingerprints_of,
    partials_of,
)
from relume._restore.context import Context
from relume._restore.leftovers import Leftovers, Unbuilt
from relume._restore.overlap import Overlaps
from relume._restore.plan import Construct, Findings, Plan
from relume._restore.transfer import cast_problems
from relume._restore.wording import factory_warnings, missing_problems, resize_problems

_ROUNDS_ALWAYS_AUDITED = 16


class _Claims(msgspec.Struct, array_like=True, frozen=True):
    """What one rank accounts for. Most ranks send the same, which is then decoded once.

    `used_patterns` and `unbuilt` are given only in a round that may be audited.
    """

    taken: bytes
    used_patterns: tuple[str, ...]
    unbuilt: tuple[tuple[str, str], ...]
    has_unbuilt: bool
    has_omitted: bool
    identity: str


class Verdict:
    """Owns the report of one restore, and adds each round to it. All ranks reach the same `ok`.

    An audit looks for patterns that match nothing and saved leaves that nothing takes. It goes
    over the whole checkpoint, so with thousands of Builds only some rounds have one: the first
    few, then each power of two, and always the last.
    """

    def __init__(
        self, path: str, context: Context, reader: Reader, team: Team, target: Node
    ) -> None:
        self.report = Report(path)
        self._context, self._reader, self._team = context, reader, team
        self._leftovers = Leftovers(context, target)
        self._overlaps = Overlaps(reader)
        self._round = 0

    def judge(self, plan: Plan, unbuilt: Sequence[Construct]) -> bool:
        """Add a round to the report, and say whether any rank has a Build left to call."""
        report, findings = self.report, plan.findings
        self._leftovers.add(findings)
        self._round += 1
        is_due = self._round <= _ROUNDS_ALWAYS_AUDITED or self._round.bit_count() == 1
        claims = self._exchange_claims(findings, unbuilt, in_full=is_due or not unbuilt)
        any_left = any(claim.has_unbuilt for claim in claims)

        check_trainable = self._context.options.check_trainable
        report.warnings += findings.warnings
        report.warnings += factory_warnings(findings.without_factory)
        report.unchecked += findings.unchecked
        # What `on_resize` has yet to settle stays only because the restore is refused.
        unsettled = {item.label for item in findings.resized}
        report.kept += [path for path in findings.kept if path not in unsettled]
        report.cast += findings.cast
        report.problems += findings.problems
        report.problems += missing_problems(findings.missing, self._context.saved)
        report.problems += trainable.problems(findings.trainable_changes, check_trainable)
        report.problems += resize_problems(findings.resized, self._team.size)
        if any(claim.has_omitted for claim in claims):
            report.problems += base_problems(findings.omitted, self._fingerprints(findings))
        if is_due or not any_left:
            self._audit(claims)
        if report.ok:
            self._probe(plan)
            report.problems += cast_problems(self._reader, plan.fills)
        if report.ok:
            report.problems += self._overlaps.problems(plan.fills, findings.unwritten)
        self._exchange_problems()
        report.redirected = self._context.sources.redirected
        report._sources = self._context.sources.named
        return any_left

    def _exchange_claims(
        self, findings: Findings, unbuilt: Sequence[Construct], *, in_full: bool
    ) -> list[_Claims]:
        context = self._context
        told_patterns, told_places = (context.patterns, unbuilt) if in_full else ((), ())
        own = _Claims(
            taken=self._leftovers.message() if self._team.size > 1 else b"",
            used_patterns=tuple(text for patterns in told_patterns for text in patterns.used()),
            unbuilt=tuple((place.node.path, place.saved_path) for place in told_places),
            has_unbuilt=bool(unbuilt),
            has_omitted=bool(findings.omitted),
            identity=context.record.identity,
        )
        claims: list[_Claims] = self._team.exchange("claim", own, _Claims)
        first = claims[0].identity
        if others := [f"rank {i}" for i, claim in enumerate(claims) if claim.identity != first]:
            raise GroupError(
                f"rank 0 and {listing(others)} opened different checkpoints (here, "
                f"{self.report.path}); pass every rank the same one, or group=False to act alone"
            )
        self._leftovers.hear({claim.taken for claim in claims} - {own.taken})
        return claims

    def _fingerprints(self, findings: Findings) -> Fingerprints:
        own, types = partials_of(findings.omitted), (Partials, Fingerprints)
        return self._team._combine("fingerprints", own, fingerprints_of, types)

    def _audit(self, claims: list[_Claims]) -> None:
        used = [text for claim in claims for text in claim.used_patterns]
        unbuilt = [pair for claim in claims for pair in claim.unbuilt]
        for patterns in self._context.patterns:
            self.report.problems += patterns.problems(used, [path for path, _ in unbuilt])
        self._judge_leftovers(unbuilt)

    def _judge_leftovers(self, unbuilt: Unbuilt) -> None:
        # With a function for sources, what is yet to be built may take any saved path.
        if unbuilt and self._context.sources.opaque:
            return
        if not (left := self._leftovers.find(unbuilt)):
            return
        text = f"in the checkpoint, but unexpected in the target: {listing(left)}"
        unexpected = self._context.options.unexpected
        if unexpected == "error" and all(map(self._context.saved.is_optional, left)):
            unexpected = "warn"
        if unexpected == "error":
            self.report.problems.append(f"{text}; add them, or pass unexpected='ignore'")
            return
        self.report.skipped += left
        self._leftovers.pass_over(left)
        if unexpected == "warn":
            self.report.warnings.append(text)

    def _probe(self, plan: Plan) -> None:
        """Find the damage that shows without reading data, while the target is still untouched."""
        wanted = [
            (fill.source, box)
            for fill in plan.fills
            if type(fill.source) is Leaf
            for box in fill.array.boxes
        ]
        self._reader.probe(wanted)
        self.report.nbytes += sum([fill.source.nbytes for fill in plan.fills])

    def _exchange_problems(self) -> None:
        report = self.report
        by_rank = self._team.exchange("judge", report.problems, list[str])
        failed = next((rank for rank, problems in enumerate(by_rank) if problems), None)
        if report.ok and failed is not None:
            report.problems += [f"on rank {failed}: {text}" for text in by_rank[failed]]

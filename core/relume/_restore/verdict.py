"""Judges a round of matching as a whole, across ranks, and words every difference at once."""

from collections.abc import Iterator

import msgspec

from relume._data.boxes import Box
from relume._data.digests import fingerprint, partial_fingerprint
from relume._data.errors import GroupError, listing, nearest
from relume._data.paths import join, loosen
from relume._data.record import Leaf
from relume._formats.saved_tree import Entry
from relume._live.walk import Node
from relume._restore.match_arrays import ArrayMatcher
from relume._restore.plan import Findings, Plan

_MISSING_NAMED_ALONE = 20
Partials = dict[str, list[tuple[Box, int]]]
Unbuilt = list[tuple[str, str]]
"""The path and the saved path of each Build that is yet to be called."""


class _Claims(msgspec.Struct, array_like=True):
    """What one rank accounts for. Ranks mostly send the same `taken`, which is decoded once."""

    taken: bytes
    used: list[str]
    unbuilt: Unbuilt
    identity: str
    partials: Partials


def judge(plan: Plan, arrays: ArrayMatcher, root: Node) -> bool:
    """Add this round's problems, on every rank, and say whether any rank has a Build to call."""
    findings, plan.findings = plan.findings, Findings()
    report, team = plan.report, plan.team
    options = (plan.keep, plan.trainable, plan.on_resize, plan.sources.patterns)
    unbuilt = [(node.path, plan.sources.find(node.path)[0]) for node in plan.builds]
    taken = (
        msgspec.msgpack.encode([sorted(plan.taken), sorted(plan.passed_over)])
        if team.size > 1
        else b""
    )
    used = [text for patterns in options for text in patterns.used()]
    own = _Claims(taken, used, unbuilt, plan.record.identity, _partials(plan, findings))
    claims = team.exchange("claim", own, _Claims)

    first = claims[0].identity
    if others := [f"rank {rank}" for rank, claim in enumerate(claims) if claim.identity != first]:
        raise GroupError(
            f"rank 0 and {listing(others)} opened different checkpoints (here, {report.path}); "
            "pass every rank the same one, or group=False to act alone"
        )
    used = [text for claim in claims for text in claim.used]
    unbuilt = [pair for claim in claims for pair in claim.unbuilt]
    report.problems += _missing(plan, arrays, findings)
    report.problems += _changes(findings)
    report.problems += _other_bases(findings, [claim.partials for claim in claims])
    for patterns in options:
        report.problems += patterns.problems(used, [path for path, _ in unbuilt])
    if not (unbuilt and plan.sources.opaque):
        elsewhere = {claim.taken for claim in claims} - {taken}
        _judge_unexpected(plan, [*_left_over(plan, root, elsewhere, unbuilt)])
    if report.ok:
        wanted = [(load.source, load.array.boxes) for load in findings.loads]
        plan.reader.probe(
            [(leaf, box) for leaf, boxes in wanted if type(leaf) is Leaf for box in boxes]
        )
        report.nbytes += sum(leaf.nbytes for leaf, _ in wanted)

    verdicts = team.exchange("judge", report.problems, list[str])
    if report.ok and (failed := [rank for rank, problems in enumerate(verdicts) if problems]):
        report.problems += [f"on rank {failed[0]}: {text}" for text in verdicts[failed[0]]]
    report.redirected = plan.sources.redirected
    return bool(unbuilt)


def _missing(plan: Plan, arrays: ArrayMatcher, findings: Findings) -> Iterator[str]:
    missing = [
        (node, wanted)
        for node, wanted in findings.missing
        if not (plan.record.foreign and arrays.is_filled(node))
    ]
    saved = plan.saved
    items = {loosen(path).partition("/")[0] for path in saved.entries} if missing else set()
    named: dict[str, str] = {}
    for node, wanted in missing:
        if loosen(wanted).partition("/")[0] in items:
            named[node.label] = wanted
        else:
            named[join("", node.keys[0]) if node.keys else node.label] = wanted.partition("/")[0]
    remedy = "name it in keep=, or say where it is with sources="
    for label, wanted in [*named.items()][:_MISSING_NAMED_ALONE]:
        depth = wanted.count("/")
        peers = [path for path in saved.entries if path and path.count("/") == depth]
        hint = nearest(wanted, peers) or nearest(wanted, saved.terminals)
        place = "" if wanted == label else f" at {wanted!r}"
        yield f"{label}: missing from the checkpoint{place}{hint}; {remedy}"
    if rest := [*named][_MISSING_NAMED_ALONE:]:
        yield f"also missing: {listing(rest)}"


def _changes(findings: Findings) -> Iterator[str]:
    remedy = "freeze the same parameters as before, or pass check_trainable=False to fine-tune"
    for change, ids in (
        ("trainable now, but frozen when saved", findings.now_trainable),
        ("frozen now, but trainable when saved", findings.now_frozen),
    ):
        if ids:
            yield f"{change}: {listing(ids, 200)}; {remedy}"
    if findings.resized:
        yield (
            f"the number of ranks changed for the per-rank values {listing(findings.resized)}; "
            "pass on_resize='keep' or 'first'"
        )


def _partials(plan: Plan, findings: Findings) -> Partials:
    partials: Partials = {}
    for node, entry in findings.omitted:
        array, leaf = node.array, entry.value
        assert array
        if array.abstract or array.dtype != leaf.dtype:
            found = "no values" if array.abstract else f"the dtype {array.dtype}"
            plan.refuse(
                node, f"it was omitted as {leaf.dtype}, and has {found}; load the base first"
            )
        else:
            boxes = [box for box in array.boxes if box.size]
            parts = [(box, partial_fingerprint(array, box)) for box in boxes]
            partials[_key(node, entry)] = parts
    return partials


def _key(node: Node, entry: Entry) -> str:
    return f"{node.path} <- {entry.value.name}"


def _other_bases(findings: Findings, by_rank: list[Partials]) -> Iterator[str]:
    differing = []
    for node, entry in findings.omitted:
        held = [partials[key] for partials in by_rank if (key := _key(node, entry)) in partials]
        parts = {part for parts in held for part in parts}
        replicas_differ = len(dict(parts)) < len(parts)
        found = fingerprint(dict(parts).values())
        if replicas_differ or (held and found != entry.value.fingerprint):
            differing.append(node.label)
    if differing:
        yield (
            f"omitted from the checkpoint, and the target's values are not the ones it was saved "
            f"with: {listing(differing)}; load the same base weights first"
        )


def _left_over(plan: Plan, root: Node, others: set[bytes], unbuilt: Unbuilt) -> Iterator[str]:
    """Give the saved paths, under the items and sources in use, that no rank accounts for."""
    taken, passed_over, sources = (
        plan.taken | set(plan.report.skipped),
        set(plan.passed_over),
        plan.sources,
    )
    for data in others:
        paths, subtrees = msgspec.msgpack.decode(data)
        taken.update(paths)
        passed_over.update(subtrees)
    items = (
        root.children.values()
        if isinstance(root.value, dict) and root.children is not None
        else [root]
    )
    own = loosen if plan.record.foreign else str
    items_in_use = {own(item.path) for item in items if not sources.wanted(item.path, ask=False)}
    sources_in_use, passed_over = set(map(loosen, sources.in_use)), set(map(own, passed_over))
    awaited = {loosen(path) for pair in unbuilt for path in (*pair, *sources.below(pair[0]))}
    for path, entry in plan.saved.terminals.items():
        if path in taken or entry.value is None or _has_ancestor(own(path), passed_over):
            continue
        in_use = _has_ancestor(own(path), items_in_use) or _has_ancestor(
            loosen(path), sources_in_use
        )
        if in_use and not _has_ancestor(loosen(path), awaited) and plan.keep.match(path) is None:
            yield path


def _judge_unexpected(plan: Plan, left: list[str]) -> None:
    if not left:
        return
    text = f"in the checkpoint, but unexpected in the target: {listing(left)}"
    if plan.options.unexpected == "error":
        plan.report.problems.append(f"{text}; add them, or pass unexpected='ignore'")
        return
    plan.report.skipped += left
    if plan.options.unexpected == "warn":
        plan.report.warnings.append(text)


def _has_ancestor(path: str, ancestors: set[str]) -> bool:
    while path not in ancestors and path:
        path = path[: max(path.rfind("/"), 0)]
    return path in ancestors

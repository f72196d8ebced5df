"""The options of a restore, and all that matching finds out before anything changes."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from relume._data.paths import Patterns
from relume._data.report import Report
from relume._formats.checkpoint import Checkpoint
from relume._formats.saved_tree import Entry, SavedTree
from relume._live.walk import Node, Walk
from relume._plugins.roles import Stage
from relume._ranks.team import Team
from relume._restore.sharing import Sharing
from relume._restore.sources import Sources, SourcesOption
from relume._restore.transfer import Load

Unexpected = Literal["error", "warn", "ignore"]
Policy = Literal["error", "keep", "first"]


@dataclass(kw_only=True)
class Options:
    sources: SourcesOption = None
    keep: Iterable[str] = ()
    unexpected: Unexpected = "error"
    cast: bool | Literal["saved"] = False
    trainable: Iterable[str] | None = None
    check_trainable: bool = True
    on_resize: Policy | Mapping[str, Policy] = "error"
    donate: bool = False
    trust: bool = False

    def __post_init__(self) -> None:
        by_pattern = self.on_resize if isinstance(self.on_resize, Mapping) else {"": self.on_resize}
        for name, value, choices in (
            ("unexpected", self.unexpected, get_args(Unexpected)),
            ("cast", self.cast, (False, True, "saved")),
            *(("on_resize", policy, get_args(Policy)) for policy in by_pattern.values()),
        ):
            if value not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")


@dataclass
class Findings:
    """What the latest round of matching adds, to be judged together."""

    missing: list[tuple[Node, str]] = field(default_factory=list)
    """Each target node that the checkpoint lacks, and the saved path that was looked for."""
    resized: list[str] = field(default_factory=list)
    now_trainable: list[str] = field(default_factory=list)
    now_frozen: list[str] = field(default_factory=list)
    omitted: list[tuple[Node, Entry]] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)


class Plan:
    def __init__(self, checkpoint: Checkpoint, options: Options, team: Team) -> None:
        self.checkpoint, self.options, self.team = checkpoint, options, team
        self.reader = checkpoint._reader
        self.record = self.reader.record
        self.saved = SavedTree(self.record.tree, team.rank, team.size)
        self.sources = Sources(options.sources, self.saved, foreign=self.record.foreign)
        self.keep = Patterns("keep", options.keep)
        self.trainable = Patterns("trainable", options.trainable or ())
        policies = options.on_resize
        self.on_resize = Patterns("on_resize", policies if isinstance(policies, Mapping) else ())
        self.walk = Walk()
        self.sharing = Sharing(self.reader)
        self.report = Report(checkpoint.path)
        self.findings = Findings()
        self.loads: dict[Stage, list[Load]] = {stage: [] for stage in Stage}
        self.builds: list[Node] = []
        self.taken: set[str] = set()
        """The saved paths that are accounted for."""
        self.passed_over: set[str] = set()
        """The saved subtrees that are accounted for as a whole."""
        self.spared: set[Hashable] | None = set() if options.donate else None
        """When donating: the memory of the arrays that stay in the target."""

    def refuse(self, node: Node, problem: object) -> None:
        self.report.problems.append(f"{node.label}: {problem}")

    def keeps(self, node: Node, entry: Entry | None) -> bool:
        """Say whether a node stays as it is, by `keep` or by `on_resize`."""
        pattern = self.on_resize.match(node.path) if self.on_resize else None
        if self.keep and self.keep.match(node.path) is not None:
            return True
        if entry is None or entry.resized is None:
            return False
        policy = self.options.on_resize
        if isinstance(policy, Mapping):
            default: Policy = "first" if entry.resized.resize == "first" else "error"
            policy = default if pattern is None else policy[pattern]
        elif entry.resized.resize == "first" and policy == "error":
            policy = "first"
        change = f"saved by {entry.resized.size} ranks, restored on {self.team.size}"
        if entry.resized.resize == "never":
            self.refuse(
                node,
                f"it is per rank and unreduced, so no on_resize can carry it over ({change}); "
                "resume on the same number of ranks, or leave it out of the target",
            )
        elif policy == "error":
            self.findings.resized.append(f"{node.label} ({change})")
        return policy != "first" or entry.resized.resize == "never"

    def spare(self, node: Node) -> None:
        if self.spared is not None:
            for part in node.walk():
                self.spared.update(part.array.memory() if part.array else ())

    def add(self, load: Load) -> None:
        if self.options.donate and load.array.replaces is not None:
            self.walk.require(load.nodes[0], "donate")
        self.loads[load.nodes[0].stage].append(load)
        self.findings.loads.append(load)

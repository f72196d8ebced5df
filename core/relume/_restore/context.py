"""What all the rounds of one restore have in common."""

from dataclasses import dataclass

from relume._contracts.trainable import Trainable
from relume._data.patterns import Patterns
from relume._data.record import Record
from relume._formats.saved_tree import SavedTree
from relume._restore.keep import Keeping
from relume._restore.options import Options
from relume._restore.sources import Sources


@dataclass(frozen=True)
class Context:
    """The checkpoint as this rank sees it, and the options, ready to answer for any path."""

    record: Record
    saved: SavedTree
    options: Options
    sources: Sources
    keeping: Keeping
    trainable: Trainable
    grow: Patterns

    @classmethod
    def of(cls, record: Record, options: Options, rank: int, size: int) -> "Context":
        saved = SavedTree(record.tree, rank, size)
        return cls(
            record=record,
            saved=saved,
            options=options,
            sources=Sources(options.sources, saved, record),
            keeping=Keeping(options),
            trainable=Trainable(options.trainable),
            grow=Patterns("grow", options.grow),
        )

    @property
    def patterns(self) -> list[Patterns]:
        """All the options' patterns. Each must match something, on some rank."""
        keep, on_resize = self.keeping.keep, self.keeping.on_resize
        return [keep, self.trainable.patterns, on_resize, self.sources.patterns, self.grow]

    @property
    def may_reshape(self) -> bool:
        return self.sources.may_derive or bool(self.grow)

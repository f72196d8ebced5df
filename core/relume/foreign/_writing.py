"""Writing another tool's folder, from one rank or from all."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from relume import InexactWarning, UnsupportedError
from relume.plugin import Keys, Leaf, Location, Ranked, Record, Team, spell

_PATHS_SHOWN = 5


@contextmanager
def staged_together(location: Location, team: Team) -> Iterator[Path]:
    """Give every rank of a team the same new folder, which becomes `location` in one rename.

    It is `Location.staged` for a format with several writers, on a file system that they share,
    and never overwrites. Rank 0 publishes the folder as it leaves the block, or removes it after
    an error on any rank. So each other rank must sync its files and then call `Team.gather`, and
    rank 0 must not leave before that call returns.
    """
    with ExitStack() as stack:
        scratch = ""
        if team.rank == 0:
            scratch = stack.enter_context(location.staged(overwrite=False))
            Path(scratch).mkdir()
        # Inside the staging, so that rank 0 removes nothing while another rank still writes.
        with team.failing_together():
            folder = Path(team.exchange("staging", scratch, str)[0])
            if folder.name not in Location(folder.parent).names:
                raise UnsupportedError(
                    f"rank {team.rank} does not see {folder}, which rank 0 has made; save to a "
                    "file system that all ranks share"
                )
            yield folder


def warn_of_losses(
    record: Record, tool: str, losses: Mapping[str, Iterable[str]], per_rank: Collection[str] = ()
) -> None:
    """Raise one `InexactWarning` for all that only relume will restore from another tool's format.

    `losses` gives the paths for each thing that `tool` does, as in `{"sees None for": ["epoch"]}`.
    The record's omitted leaves are added, and so are its values that differ by rank, but for those
    under the top-level keys in `per_rank`. With no path at all, there is no warning.
    """
    differing = [keys for keys in _differing(record.tree, ()) if not {*keys[:1]} & {*per_rank}]
    losses = {
        **losses,
        "sees None for the omitted": [leaf.path for leaf in record.leaves.values() if leaf.omitted],
        "gives every rank the first one's": map(spell, differing),
    }
    clauses = []
    for loss, found in losses.items():
        if paths := [ascii(path or "the root") for path in dict.fromkeys(found)]:
            more = f" and {len(paths) - _PATHS_SHOWN} more" if len(paths) > _PATHS_SHOWN else ""
            clauses.append(f"{loss} {', '.join(paths[:_PATHS_SHOWN])}{more}")
    if clauses:
        message = f"{tool} by itself {'; it '.join(clauses)}. Only relume restores those exactly"
        warnings.warn(message, InexactWarning, stacklevel=2)


def _differing(node: Any, keys: Keys) -> Iterator[Keys]:
    # A buffer is left out, since every tool takes the first rank's.
    if type(node) is Ranked and len(node.values) > 1 and node.resize != "first":
        yield keys
    elif isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if type(child) is not Leaf:
                yield from _differing(child, (*keys, key))

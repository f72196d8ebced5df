"""Words the findings that are best told together."""

from collections.abc import Iterator, Sequence

from relume._data.errors import listing, nearest
from relume._data.paths import join
from relume._formats.saved_tree import SavedTree, loosen_foreign
from relume._restore.plan import Missing, Resized

_MISSING_NAMED_ALONE = 20


def missing_problems(missing: Sequence[Missing], saved: SavedTree) -> Iterator[str]:
    if not missing:
        return
    saved_items = {_item_of(loosen_foreign(path)) for path in saved.entries}
    wanted_by_label: dict[str, str] = {}
    for node, wanted in missing:
        if _item_of(loosen_foreign(wanted)) in saved_items:
            wanted_by_label[node.label] = wanted
        else:
            # A whole item is missing, which says more than a line for each of its leaves.
            item = join("", node.keys[0]) if node.keys else node.label
            wanted_by_label[item] = _item_of(wanted)

    labels = list(wanted_by_label)
    remedy = "name it in keep=, or say where it is with sources="
    for label in labels[:_MISSING_NAMED_ALONE]:
        wanted = wanted_by_label[label]
        peers = [path for path in saved.entries if path and path.count("/") == wanted.count("/")]
        hint = nearest(wanted, peers) or nearest(wanted, saved.terminals)
        place = "" if wanted == label else f" at {wanted!r}"
        yield f"{label}: missing from the checkpoint{place}{hint}; {remedy}"
    if rest := labels[_MISSING_NAMED_ALONE:]:
        yield f"also missing: {listing(rest)}"


def resize_problems(resized: Sequence[Resized], size: int) -> Iterator[str]:
    to_settle = []
    for label, saved_size, has_remedy in resized:
        change = f"saved by {saved_size} ranks, restored on {size}"
        if has_remedy:
            to_settle.append(f"{label} ({change})")
        else:
            yield (
                f"{label}: it is per rank and unreduced, so no on_resize can carry it over "
                f"({change}); resume on the same number of ranks, or leave it out of the target"
            )
    if to_settle:
        yield (
            f"the number of ranks changed for the per-rank values {listing(to_settle)}; "
            "pass on_resize='keep' or 'first'"
        )


def factory_warnings(labels: Sequence[str]) -> Iterator[str]:
    if labels:
        yield (
            f"the defaultdicts {listing(labels)} come back with no factory, since only a built-in "
            "type is stored as one; put each in the target, or set its default_factory afterwards"
        )


def _item_of(path: str) -> str:
    return path.partition("/")[0]

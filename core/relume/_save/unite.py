"""Unites the ranks' snapshots into one record, and gives each box exactly one writer."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from relume._data.boxes import Box, tiles
from relume._data.digests import checksum_of, fingerprint
from relume._data.errors import ContractError, UnsupportedError
from relume._data.record import Leaf, Record, variant_name
from relume._formats.codec import Decoder, Json, encode
from relume._ranks.team import Team
from relume._save.capture import Snapshot

_SAMPLED_ELEMENTS = 1024
_dump = msgspec.json.encode

Holdings = dict[Box, list[int]]


class _Offer(msgspec.Struct, array_like=True):
    """What one rank holds. Ranks mostly send the same tree and names, which are decoded once."""

    tree: bytes
    names: bytes
    boxes: bytes
    partials: dict[str, list[int]]
    used: list[str]


def merge(snapshot: Snapshot, team: Team, step: str) -> Record:
    used = [text for patterns in snapshot._patterns for text in patterns.used()]
    if team.size == 1:
        record = Record(snapshot.record.tree, snapshot.record.leaves)
        for leaf in record.leaves.values():
            if leaf.array and leaf.tied_to is None:
                boxes = leaf.array.boxes
                if len(boxes) != 1 or boxes[0].shape != leaf.shape:
                    _check_tiling(leaf, boxes := [box for box in boxes if box.size])
                leaf.boxes, leaf.shards = boxes, max(1, len(boxes))
    else:
        offers = team.exchange(step, _offer(snapshot, team, used), _Offer)
        record = _unite_trees(offers)
        _share_out(record, offers, snapshot, team)
        used = [text for offer in offers for text in offer.used]
    if problems := [text for patterns in snapshot._patterns for text in patterns.problems(used)]:
        raise ContractError("; ".join(problems))
    return record


def _offer(snapshot: Snapshot, team: Team, used: list[str]) -> _Offer:
    local, per_rank = snapshot.record, {id(node) for node in snapshot._per_rank}
    arrays = {name: leaf.array for name, leaf in local.leaves.items() if leaf.array}
    owners = [leaf for leaf in local.leaves.values() if leaf.array and leaf.tied_to is None]
    digests = {leaf.name: _digest(leaf, snapshot) for leaf in owners}

    def amend(node: Any, form: Json) -> Json:
        if type(node) is Leaf:
            form.checksum = digests.get(local.owner(node).name)
            form.fingerprint = form.fingerprint and "pending"
        elif id(node) in per_rank:
            form[1][0][0], form[2] = team.rank, team.size
        return {"indivisible": form} if id(node) in snapshot._indivisible else form

    boxes = msgspec.msgpack.encode([array.boxes for array in arrays.values()])
    return _Offer(
        _dump(encode(local.tree, amend)), _dump([*arrays]), boxes, snapshot.partials, used
    )


def _digest(leaf: Leaf, snapshot: Snapshot) -> str:
    """Give what must be equal on two ranks for their leaves to be one."""
    assert leaf.array
    if leaf.array.distributed:
        return "distributed" if leaf.array.boxes else "distributed elsewhere"
    if leaf.fingerprint:
        return leaf.fingerprint
    boxes = leaf.array.boxes
    if leaf in snapshot._sampled:
        # These are taken to be replicas. A sample is cheap, and catches those that are not.
        boxes = [
            part
            for box in boxes
            for start in sorted({0, box.size // 2, max(0, box.size - _SAMPLED_ELEMENTS)})
            for part in box.span(start, min(box.size, start + _SAMPLED_ELEMENTS))
        ]
    return checksum_of(leaf.array, boxes)


def _unite_trees(offers: list[_Offer]) -> Record:
    trees = {text: msgspec.json.decode(text) for text in {offer.tree for offer in offers}}
    held = {rank: trees[offer.tree] for rank, offer in enumerate(offers)}
    decoder = Decoder()
    tree = decoder.decode(_unwrap(_unite(held, len(offers), root=True)))
    return Record(tree, decoder.leaves)


def _unite(held: dict[int, Json], size: int, *, root: bool = False) -> Json:
    """Unite the JSON forms that the ranks have at one path."""
    forms = list({id(form): form for form in held.values()}.values())
    # A rank that holds no part of an array has no say in what it is.
    forms = [form for form in forms if not _is_elsewhere(form)] or forms
    texts = set(map(_dump, forms))
    if len(texts) == 1:
        return forms[0]
    tags = set(map(_tag, forms))
    tag = tags.pop() if len(tags) == 1 else None
    has_leaves = any(b'{"dtype"' in text for text in texts)
    if tag == "ranked":
        return [tag, [pair for form in forms for pair in form[1]], *forms[0][2:]]
    if tag == "indivisible" and any(b'"checksum":"distributed' in text for text in texts):
        return _unite({rank: form[tag] for rank, form in held.items()}, size, root=root)
    if tag in ("list", "tuple", "deque") and has_leaves and len({len(f[1]) for f in forms}) == 1:
        columns = zip(*(form[1] for form in held.values()), strict=True)
        items = [_unite(dict(zip(held, column, strict=True)), size) for column in columns]
        return [tag, items, *forms[0][2:]]
    if tag in ("dict", "OrderedDict", "Fields") or (tag == "defaultdict" and has_leaves):
        same_keys = len({_dump([key for key, _ in form[1]]) for form in forms}) == 1
        # A dict of plain values is replaced as a whole, so it must not gain other ranks' keys.
        if root or has_leaves or same_keys or tag == "Fields":
            return [tag, _unite_keys(held, size), *forms[0][2:]]
    resize = "ask"
    if any(b'"role":"gradient"' in text for text in texts):
        resize = "never"
    elif all(type(form) is dict and form.get("role") == "buffer" for form in forms):
        resize = "first"
    return ["ranked", [[*pair] for pair in held.items()], size, resize]


def _unite_keys(held: dict[int, Json], size: int) -> Json:
    children: dict[str | bytes, tuple[Json, dict[int, Json]]] = {}
    for rank, form in held.items():
        for key, child in form[1]:
            children.setdefault(key if type(key) is str else _dump(key), (key, {}))[1][rank] = child
    return [[key, _unite(by_rank, size)] for key, by_rank in children.values()]


def _unwrap(form: Json) -> Json:
    if type(form) is list:
        return [_unwrap(part) for part in form]
    return _unwrap(form["indivisible"]) if _tag(form) == "indivisible" else form


def _is_elsewhere(form: Json) -> bool:
    return type(form) is dict and form.get("checksum") == "distributed elsewhere"


def _tag(form: Json) -> Any:
    return next(iter(form)) if type(form) in (list, dict) else None


def _share_out(record: Record, offers: list[_Offer], snapshot: Snapshot, team: Team) -> None:
    holders: dict[Leaf, Holdings] = {leaf: {} for leaf in record.leaves.values()}
    partials: dict[Leaf, set[tuple[Box, int]]] = {}
    names = {text: msgspec.json.decode(text) for text in {offer.names for offer in offers}}
    varied = {leaf.path for leaf in holders if leaf.name != leaf.path}

    def held_by(rank: int, path: str) -> Leaf:
        own = record.leaves.get(variant_name(path, rank)) if path in varied else None
        return own or record.leaves[path]

    for rank, offer in enumerate(offers):
        held = msgspec.msgpack.decode(offer.boxes, type=list[tuple[Box, ...]])
        for name, boxes in zip(names[offer.names], held, strict=True):
            leaf = held_by(rank, name)
            if leaf.tied_to is not None:
                leaf.tied_to = held_by(rank, record.owner(leaf).path).name
                continue
            if rank == team.rank:
                leaf.array = snapshot.record.leaves[name].array
            if name in offer.partials:
                partials.setdefault(leaf, set()).update(
                    zip(boxes, offer.partials[name], strict=True)
                )
            for box in boxes:
                if 0 not in box.shape:
                    holders[leaf].setdefault(box, []).append(rank)

    burden = [0] * team.size
    for leaf in sorted(holders, key=lambda leaf: -leaf.nbytes):
        leaf.checksum = None
        if leaf.tied_to is not None:
            continue
        _check_tiling(leaf, list(holders[leaf]))
        leaf.shards = max(1, len(holders[leaf]))
        if leaf.omitted:
            leaf.fingerprint = fingerprint(partial for _, partial in partials[leaf])
            continue
        for box, ranks in holders[leaf].items():
            writer = ranks[0] if len(ranks) == 1 else min(ranks, key=burden.__getitem__)
            burden[writer] += leaf.nbytes // leaf.shards
            if writer == team.rank:
                leaf.boxes = [*leaf.boxes, box]
    for leaf in holders:
        leaf.fingerprint = record.owner(leaf).fingerprint


def _check_tiling(leaf: Leaf, boxes: Sequence[Box]) -> None:
    if not leaf.nbytes or (len(boxes) == 1 and boxes[0] == Box.whole(leaf.shape)):
        return
    table = np.array([box.offset + box.shape for box in boxes], np.int64)
    table = table.reshape(len(boxes), 2, len(leaf.shape))
    if not tiles(leaf.shape, table[:, 0], table[:, 1]):
        raise UnsupportedError(
            f"{leaf.path}: its {len(boxes)} shards do not tile {list(leaf.shape)}. Save from every "
            "rank that holds a part of it, with the same layout on each"
        )

"""Clauses on what the rest of relume asks of a format, much of which is optional."""

import io
import os
import pickle
import warnings
import zipfile
from contextlib import closing, suppress
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np

import relume
from relume.plugin import Fields, HoldsFiles, LifeCycle, Location, Reader
from relume_conformance._clauses.faults import changed, flips_in_data
from relume_conformance._clauses.shards import ThreadRank, on_threads
from relume_conformance._clauses.storage import (
    files,
    holds,
    needs_write,
    refuses_save,
    saved,
    saved_unless_refused,
    store,
    store_to_last,
)
from relume_conformance._harness.compare import refused, require, same
from relume_conformance._harness.trial import Trial
from relume_conformance._inputs.samples import noise, small_state, unlike
from relume_conformance._inputs.sharded import Sharded

_LIFE_CYCLE = ("is_committed", "own_files", "remove", "clear_debris")
_USUAL_ITEMS = {"model", "optimizer", "params", "opt_state", "state"}


def claims_only_its_own(trial: Trial) -> None:
    def check(owner: str) -> None:
        path = trial.path()
        if owner == "torch":
            path.write_bytes(_torch_archive())
        else:
            relume.save(path, small_state(0), format=owner)
        rivals = [spec for backend in relume.backends().values() for spec in backend.formats]
        sureness = next(spec for spec in rivals if spec.name == owner).recognise(Location(path))
        own = spec.recognise(Location(path))
        require(own < sureness, f"it is {own} sure of a file of {owner!r}, which is {sureness}")

    def nothing(content: bytes | None) -> None:
        path = trial.path().with_suffix(next(iter(spec.suffixes), ""))
        if content is not None:
            path.write_bytes(content)
        require(not spec.recognise(Location(path)), f"it takes {path.name} by its name")

    spec = trial.subject.spec
    trial.each(sorted({"relume", "safetensors", "pickle", "torch"} - {spec.name}), check)
    trial.each([None, b"These are notes.\n"], nothing)


def _torch_archive() -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}, protocol=2))
        archive.writestr("archive/version", "3\n")
    return stream.getvalue()


@needs_write
def converts(trial: Trial) -> None:
    def records() -> None:
        table = noise(0, (3000, 3)).view([("a", "f4"), ("b", "i4", 2)])
        state = {"table": table, "bytes": noise(1, (1 << 16,)).tobytes()}
        if path := (saved if keeps_all else saved_unless_refused)(trial, state):
            same(
                state, relume.restore(path, {"table": np.zeros_like(table), "bytes": b""}), "state"
            )

    def notes() -> None:
        array, fields = Sharded(noise(0, (2,))), Fields()
        array.notes, array.variant, fields.notes = {"order": [1, 0]}, "key", {"aside": []}
        fields["array"] = array
        with relume.open(saved(trial, {"object": fields})) as checkpoint:
            found = checkpoint.record.tree["object"]
            expected = [fields.notes, array.notes, array.variant]
            same(expected, [found.notes, found["array"].notes, found["array"].variant], "the notes")

    def per_rank() -> None:
        def own(group: ThreadRank) -> dict[str, Any]:
            return {"own": noise(group.rank, (3,)), "shared": noise(9, (3,)), "rank": group.rank}

        def restore(group: ThreadRank) -> None:
            found = relume.restore(path, unlike(own(group)), group=group)
            same(own(group), found, f"the state of rank {group.rank}")

        source = trial.path()
        on_threads(3, lambda group: relume.save(source, own(group), group=group))
        with relume.open(source) as checkpoint:
            path = saved(trial, checkpoint.record.tree)
        on_threads(3, restore)

    keeps_all = trial.subject.declares("contract")
    for check in [records, notes, per_rank] if keeps_all else [records]:
        trial.once(check)


def reshapes(trial: Trial) -> None:
    def check() -> None:
        a, b = noise(0, (5, 7)), noise(1, (5, 7))
        stored = store(trial, [a, b])
        first, second = map(relume.Source, stored.arrays)
        sources = {
            "turned": first.T,
            "part": second[1:4, 2:],
            "joined": relume.Source.stack([second, first], axis=1),
            "grown": first,
        }
        grown = noise(2, (6, 9))
        expected = {"turned": a.T, "part": b[1:4, 2:], "joined": np.stack([b, a], axis=1)}
        target = unlike(expected) | {"grown": grown.copy()}
        grown[:5, :7] = a
        restored = relume.restore(stored.path, target, sources=sources, grow=["grown"])
        same(expected | {"grown": grown}, restored, "the state made from Sources")

    trial.once(check)


@needs_write
def holds_files(trial: Trial) -> None:
    def check() -> None:
        source, config = trial.path(), b'{"layers": 12}'
        source.write_bytes(noise(0, (5000,)).tobytes())
        path = saved(trial, small_state(0), files={"config.json": config, "vocabulary": source})
        holds(path, small_state(0), "the checkpoint with files")
        with relume.open(path) as checkpoint:
            expected = {"config.json": config, "vocabulary": source.read_bytes()}
            same(expected, dict(sorted(checkpoint.files.items())), "the files that came back")
        if trial.subject.declares("checksums"):
            for file, data in files(path).items():
                file.write_bytes(data.replace(config, b'{"layers": 13}'))
            with refused(relume.CorruptError, "verifying a changed file"):
                _verify(path)

    def outside(name: str) -> None:
        refuses_save(trial, f"a file named {name!r}", files={name: b""})

    if isinstance(trial.subject.implementation, HoldsFiles):
        trial.once(check)
        outside("../beside")
    else:
        trial.undeclared = "HoldsFiles"
        outside("config.json")


def _verify(path: Path) -> None:
    with relume.open(path) as checkpoint:
        checkpoint.verify()


@needs_write
def removes(trial: Trial) -> None:
    def whole_or_not_at_all() -> None:
        path = saved(trial, small_state(0))
        require(not (spec.is_debris and spec.is_debris(Location(path))), "it calls a save debris")
        stranger = (path if path.is_dir() else path.parent) / "notes.txt"
        stranger.write_text("not the format's")
        before = files(path.parent)
        try:
            relume.remove(path)
        except relume.UnsupportedError:
            require(files(path.parent) == before, "a refused removal changed the files")
        else:
            left = [*files(path.parent)]
            require(left == [stranger], f"a removal must leave only notes.txt, and left {left}")

    def knows_its_files() -> None:
        path = saved(trial, small_state(0))
        require(format.is_committed(Location(path)), "a finished save is not is_committed")
        names = format.own_files(Location(path))
        same({*files(path)}, {path / name for name in names}, "own_files")
        format.clear_debris(Location(path))
        holds(path, small_state(0), "the checkpoint after clear_debris")
        os.remove(path / names[-1])
        require(not format.is_committed(Location(path)), f"it is_committed without {names[-1]}")

    format, spec = trial.subject.implementation, trial.subject.spec
    lacking = [name for name in _LIFE_CYCLE if not hasattr(format, name)]
    require(len(lacking) in (0, 4), f"it has a part of LifeCycle, and lacks {lacking}")
    trial.once(whole_or_not_at_all)
    if isinstance(format, LifeCycle):
        trial.once(knows_its_files)
        trial.note = "with LifeCycle"


def serves_runs(trial: Trial) -> None:
    def numbers(name: str) -> None:
        stored = store(trial, [noise(0, (2,))])
        path = stored.path.rename(trial.path().with_name(name))
        found = spec.step_of(Location(path))
        require(found in (None, 70), f"step_of takes {name} for step {found}")
        with relume.Run(path.parent) as run:
            require(found is None or run.latest() == found, f"a Run does not take over {name}")
        (empty := trial.path().with_name(name)).mkdir()
        require(spec.step_of(Location(empty)) is None, f"step_of takes an empty folder, {name}")

    def unique_names() -> None:
        paths = [store(trial, [noise(seed, (2,))]).path for seed in range(2)]
        one, other = ({file.name: data for file, data in files(path).items()} for path in paths)
        for name in filter(spec.is_name_of_a_save, one.keys() & other.keys()):
            require(one[name] == other[name], f"two saves have {name}, which is_name_of_a_save")

    def bookkeeping() -> None:
        names = spec.bookkeeping
        require(not isinstance(names, str), f"its bookkeeping must be a tuple, and is {names!r}")
        require(spec.step_of, "it has bookkeeping, which means nothing without step_of")
        stored = store(trial, [noise(0, (2,))])
        items = {name.partition("/")[0] for name in stored.arrays} | _USUAL_ITEMS
        taken = sorted(items & {*names})
        require(not taken, f"its bookkeeping has {taken}, which a resume could drop in silence")

    def shares() -> None:
        def damage() -> list[str]:
            location = Location(stored.path)
            with closing(trial.subject.implementation.open(location, trust=False)) as reader:
                if not hasattr(reader, "verify_share"):
                    return list(reader.verify(reader.record.stored))
                return [text for rank in range(3) for text in reader.verify_share(rank, 3)]

        stored = store(trial, [noise(seed, (5000 >> seed,)) for seed in range(4)])
        found = damage()
        require(not found, f"the shares of a sound checkpoint report damage: {found}")
        for change in flips_in_data(stored) if trial.subject.declares("checksums") else ():
            with changed(change), suppress(relume.CorruptError):
                require(damage(), f"no rank's share has {change}")

    spec = trial.subject.spec
    trial.once(shares)
    if spec.step_of:
        trial.each(["step-70", "checkpoint_70", "70"], numbers)
    if spec.bookkeeping:
        trial.once(bookkeeping)
    if spec.is_name_of_a_save:
        trial.once(unique_names)


def names_after_the_target(trial: Trial) -> None:
    def target_of(names: str) -> dict[str, Any]:
        return {name: noise(9, (2, 3)) for name in names}

    def in_order(names: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore", category=relume.InexactWarning):
                restored = relume.restore(stored.path, target_of(names))
        except (relume.ContractError, relume.UnsupportedError):
            trial.not_shown = ["naming, since a dict of the kit's arrays was refused"]
        else:
            same(dict(zip(names, arrays, strict=True)), restored, "the arrays, named by position")

    def is_refused(names: str) -> None:
        with refused(relume.Error, f"restoring {len(arrays)} arrays into {len(names)} other names"):
            relume.restore(stored.path, target_of(names))

    arrays = [noise(seed, (2, 3)) for seed in range(12)]
    stored = store_to_last(trial, arrays)
    with closing(trial.subject.implementation.open(Location(stored.path), trust=False)) as reader:
        has_own = getattr(type(reader), "name_after", Reader.name_after) is not Reader.name_after
    if has_own:
        trial.each([ascii_lowercase[:12]], in_order)
        trial.each([ascii_lowercase[:11], ascii_lowercase[:13]], is_refused)
    else:
        trial.undeclared = "name_after"
        trial.each([ascii_lowercase[:12]], is_refused)

"""Forged manifests and monstrous trees get a quick, clear refusal, under a cap on memory.

RELUME_FUZZ_CASES lengthens the fuzzing, whose failures name their seeds.
"""

import os
import resource
import shutil
from collections import deque

import numpy as np
import pytest

import relume
import toy_framework
from clean_process import in_clean_process
from exact_trees import data_files
from fault_trials import failures, processes
from fault_trials.fuzzing import forge, fuzz_manifest, seal
from relume.plugin import register
from toy_framework import Model, Stateful

CASES = int(os.getenv("RELUME_FUZZ_CASES", "1000"))
MEMORY = 1 << 30
CPU_SECONDS = 10


def cap(seconds=None):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    if seconds:
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))


def fuzz(path):
    register("toy", toy_framework)
    cap()
    return fuzz_manifest(path, range(CASES))


@pytest.mark.timeout(400 + CASES // 20)
def test_a_fuzzed_manifest_loads_or_is_refused(path):
    outcomes = in_clean_process(fuzz, path)
    print(outcomes)
    assert failures(outcomes) == {}
    assert outcomes["loaded"] > CASES / 50 and outcomes["refused"] > CASES / 2


def nested(depth, wrap=lambda inner: [inner], core=0):
    for _ in range(depth):
        core = wrap(core)
    return core


def cyclic(holder, put):
    put(holder, holder)
    return holder


TREES = {
    "a list in itself": lambda: cyclic([], list.append),
    "a deque in itself": lambda: cyclic(deque(), deque.append),
    "a dict in itself twice": lambda: cyclic({}, lambda d, _: d.update(a=d, b=d)),
    "a model in itself": lambda: cyclic(Model(), lambda m, _: vars(m).update(a=m, b=m)),
    "a state_dict in itself": lambda: cyclic(Stateful(), lambda s, _: s.state.update(me=s)),
    "a PerRank in itself": lambda: cyclic(relume.PerRank(0), lambda p, _: setattr(p, "value", p)),
    "deep lists": lambda: nested(5000),
    "deep objects": lambda: nested(500, lambda inner: Model(inner=inner)),
    "a deep key": lambda: {nested(500, lambda inner: (inner,)): 1},
    "2**60 shared values": lambda: nested(60, lambda inner: [inner, inner]),
    "2**24 shared arrays": lambda: nested(24, lambda inner: [inner, inner], np.ones(1)),
    "two million arrays": lambda: [np.ones(1)] * 2_000_000,
}


def leaf(document):
    return document["tree"][1][0][1]


def file_entry(document):
    return document["storage"]["files"][0]


def claim_terabytes(document):
    leaf(document)["shape"] = [2**37]
    file_entry(document)["size"] = 2**41
    document["storage"]["pieces"][0] = [[0, 4096, 0, 2**37], "0" * 16 * (2**18 + 1)]


def set_value(form):
    return lambda document: document["tree"][1].append(["value", form])


FORGERIES = {
    "a huge shape": lambda document: leaf(document).update(shape=[2**20, 2**20]),
    "a huge file with pieces to match": claim_terabytes,
    "a huge header": lambda document: file_entry(document).update(header_size=2**57),
    "an overflowing shape": lambda document: leaf(document).update(shape=[2**32, 2**32, 4]),
    "too many axes": lambda document: leaf(document).update(shape=[1] * 100 + [4]),
    "a tie to itself": lambda document: leaf(document).update(tied_to="w"),
    "a huge inline array": set_value(["ndarray", "<U1", [2**40], ""]),
    "a huge array of nothing": set_value(["ndarray", "|V0", [2**60], ""]),
    "an array of objects": set_value(["ndarray", "|O", [1], "QUFBQUFBQUE="]),
    "a character beyond Unicode": set_value(["scalar", "<U1", [], "/////w=="]),
    "an array of them": set_value(["ndarray", "<U1", [1], "/////w=="]),
    "deep nesting": set_value(nested(300, lambda inner: ["list", [inner]])),
    "deep complex numbers": set_value(nested(300, lambda inner: ["complex", 0, inner])),
}


def outcome_of(action):
    cap(CPU_SECONDS)
    try:
        action()
    except Exception as error:
        return type(error).__name__, str(error)
    return "accepted", ""


def try_monsters(folder):
    register("toy", toy_framework)
    sound, results = folder / "sound", {}
    relume.save(sound, {"w": np.ones(4)})

    def attempt(name, action):
        results[name] = processes.in_child(outcome_of, action)

    for name, make in TREES.items():
        attempt(("save", name), lambda make=make: relume.save(folder / "new", {"w": make()}))
        attempt(("restore", name), lambda make=make: relume.restore(sound, {"w": make()}))
    for name, change in FORGERIES.items():
        forge(path := shutil.copytree(sound, folder / name), change)
        attempt(("load", name), lambda path=path: relume.load(path))
        attempt(("fill", name), lambda path=path: relume.restore(path, {"w": None}))
    manifest = shutil.copytree(sound, folder / "text") / "manifest.json"
    manifest.write_bytes(seal(b'"tree": ' + b"[" * 1_000_000))
    attempt("brackets", lambda: relume.load(manifest.parent))
    os.truncate(manifest, 1 << 36)
    attempt("64 GiB", lambda: relume.load(manifest.parent))
    manifest.unlink()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return in_clean_process(try_monsters, tmp_path_factory.mktemp("monsters"))


@pytest.mark.parametrize("name", TREES)
def test_a_monstrous_tree_is_refused(results, name):
    assert results["save", name][0] == "UnsupportedError", results["save", name]
    # The present state of an object that is replaced as a whole does not matter.
    if name != "a state_dict in itself":
        assert results["restore", name][0] in ("UnsupportedError", "ContractError")
    assert len(results["save", name][1]) < 500


@pytest.mark.parametrize("name", FORGERIES)
def test_a_manifest_that_claims_too_much_is_refused(results, name):
    assert results["load", name][0] == results["fill", name][0] == "CorruptError"


@pytest.mark.parametrize("name", ["brackets", "64 GiB"])
def test_a_monstrous_manifest_is_refused(results, name):
    assert results[name][0] in ("CorruptError", "UnsupportedError"), results[name]


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}, Stateful, relume.PerRank])
def test_whatever_depth_is_accepted_can_be_read_back(path, wrap):
    accepted = []
    for depth in (50, 98, 99, 100, 101):
        try:
            relume.save(path, nested(depth, wrap, np.ones(1)), overwrite=True)
        except relume.UnsupportedError:
            continue
        accepted.append(depth)
        assert relume.open(path).verify() and relume.load(path) is not None
        target = np.zeros(1)
        assert relume.restore(path, nested(depth, wrap, target)) is not None
    assert 50 in accepted


@pytest.mark.parametrize("form", ["../{}", "{outside}/{}", "inner/../../{}", "..\\{}", "{}\0"])
def test_a_file_name_cannot_reach_outside_the_folder(path, form):
    relume.save(path, {"w": np.ones(4)})
    [file] = data_files(path)
    shutil.copy(file, path.parent)
    (path / "inner").mkdir()
    name = form.format(file.name, outside=path.parent)
    forge(path, lambda document: file_entry(document).update(name=name))
    with pytest.raises(relume.CorruptError):
        relume.load(path)
    relume.save(path, {"step": 1}, overwrite=True)
    assert (path.parent / file.name).exists()


def test_a_class_that_a_manifest_names_is_neither_imported_nor_called(path, capfd):
    relume.save(path, {"w": np.ones(4)})
    for kind in ("this:s", "builtins:print", "subprocess:Popen", "os:system"):
        form = ["Fields", [["value", "echo called"]], kind]
        forge(path, set_value(form))
        assert relume.load(path)["value"] == {"value": "echo called"}
        with pytest.raises(relume.ContractError):
            relume.restore(path, {"value": None})
    assert capfd.readouterr() == ("", "")

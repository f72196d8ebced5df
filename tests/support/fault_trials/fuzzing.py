"""Changes a manifest at random, and sees what the reader makes of it."""

import argparse
import json
import random
import re
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

import relume
from exact_trees import portrait
from thread_ranks import Job
from toy_framework import shard

_SEAL = re.compile(rb'\{"version": 1, "checksum": "[0-9a-f]{16}", ')
_ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 7, 1.5, 2**31, 2**57, 2**63, 2**64, 10**30, "", "0", "\x1b[2J"),
    *(
        [],
        {},
        [[]],
        [0],
        [2**28, 2**28],
        [0, 2**57],
        ["list"],
        ["dict", []],
        ["Fields", [], "os:system"],
    ),
    *(
        "float64",
        "bool",
        "object",
        "|O",
        "|V0",
        "<U0",
        "ranked",
        "set",
        "tuple",
        "ndarray",
        "scalar",
    ),
    *("../manifest.json", "tied", "w", "never", ["ranked", [], 0, "ask"], ["range", 0, 2**52, 1]),
    {"dtype": "uint8", "shape": [2**40]},
]


def seal(body):
    """Give a manifest whose checksum suits the body, as a forger or a faulty writer would."""
    return b'{"version": 1, "checksum": "%s", ' % xxh3_64_hexdigest(body).encode() + body


def forge(path, change):
    """Let `change` edit a checkpoint's manifest as JSON, and make the checksum fit."""
    file = path / "manifest.json"
    document = json.loads(b"{" + _SEAL.sub(b"", file.read_bytes(), count=1))
    change(document)
    file.write_bytes(seal(json.dumps(document).encode()[1:]))


def _specimen(rank):
    weights = np.arange(6, dtype="f4").reshape(2, 3)
    return {
        "w": weights,
        "tied": weights,
        "sharded": shard(np.arange(12).reshape(4, 3), rank, 2),
        "own": relume.PerRank({"at": np.full(2, rank), "n": rank}),
        "empty": np.zeros((0, 2)),
        "base": np.ones(2, "f2"),
        "args": argparse.Namespace(rate=0.1, where=Path("a")),
        "plain": [2**100, float("nan"), 1j, b"a", "\udc80", range(3), {1, 2}, np.float32(1)],
        "kinds": {
            0: deque([1], 2),
            (1,): defaultdict(list),
            None: Counter(a=1),
            "s": np.array(["a"]),
        },
    }


def _change_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        start, other = chance.randrange(len(data) + 1), chance.randrange(len(data) + 1)
        removed = chance.choice([0, 1, 1, 1, 4, 40, len(data)])
        data[start : start + removed] = chance.choice(
            [b"", chance.randbytes(1), b"%d" % chance.randrange(10), data[other : other + 20]]
        )
    return bytes(data)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def _change_structure(document, chance):
    for _ in range(chance.choice([1, 1, 2, 3])):
        (node, key), (donor, donated) = chance.choices(list(_places(document)), k=2)
        value = json.loads(json.dumps(chance.choice([chance.choice(_ODD_VALUES), donor[donated]])))
        move = chance.random()
        if move < 0.1:
            del node[key]
        elif move < 0.2 and isinstance(node, list):
            node.insert(key, value)
        elif move < 0.5 and type(node[key]) is int:
            node[key] += chance.choice([-4, -1, 1, 4, 4096, 1 << 22])
        else:
            node[key] = value


def _exercise(path):
    """Use the checkpoint in each way. Any of them may refuse, and none may fail otherwise."""
    target = _specimen(0) | {"sharded": np.zeros((4, 3), int)}
    options = {"on_resize": "first", "group": False}
    for use in (
        lambda: relume.open(path).verify(),
        lambda: [repr(leaf) for leaf in relume.open(path).leaves.values()],
        lambda: relume.restore(path, target, **options),
        lambda: relume.restore(path, dict.fromkeys(target), keep=["base"], **options),
    ):
        try:
            use()
        except relume.Error as error:
            if not all(line.isprintable() for line in str(error).split("\n")):
                raise ValueError(f"a message is unsafe to print: {error!a}") from error
    return relume.load(path)


def _summary(state):
    return portrait(state | {"base": repr(state["base"])})


def fuzz_manifest(path, seeds):
    """Try one changed manifest for each seed. Give the outcomes, with a seed for each failure.

    Of four, one is plain damage, which must be refused or harmless. Three have a checksum that
    fits, so that they may well describe another state; they must load or be refused.
    """
    options = {"trainable": [], "omit": ["base"], "metadata": {"a": (1,)}}
    Job(2).run(lambda rank, group: relume.save(path, _specimen(rank), group=group, **options))
    file, outcomes = path / "manifest.json", Counter()
    original, expected = file.read_bytes(), _summary(relume.load(path))
    for seed in seeds:
        chance = random.Random(seed)
        file.write_bytes(original)
        if seed % 4 == 0:
            file.write_bytes(_change_bytes(original, chance))
        elif seed % 4 == 1:
            file.write_bytes(seal(_change_bytes(_SEAL.sub(b"", original), chance)))
        else:
            forge(path, lambda document, chance=chance: _change_structure(document, chance))
        try:
            state = _exercise(path)
            outcome = "loaded" if seed % 4 or _summary(state) == expected else f"wrong: seed {seed}"
        except relume.Error:
            outcome = "refused"
        except Exception as error:
            outcome = f"unclear: seed {seed}: {error!a:.200}"
        outcomes[outcome] += 1
    return outcomes

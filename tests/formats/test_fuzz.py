"""Damaged files give a `relume.Error`, or what the format's own library gives.

RELUME_FUZZ_CASES sets the number of cases for each reader.
"""

import gzip
import io
import json
import os
import pickle
import random
import struct
import warnings

import numpy as np
import pytest

import relume
from exact_trees import assert_exact, portrait
from format_support import awkward_state

CASES = int(os.environ.get("RELUME_FUZZ_CASES", 400))
ARRAYS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "n": np.array(1), "e": np.ones(0)}
TOKENS = [
    *(bytes([code]) for code in b"(0.12abdehlstu})]NQR\x81\x85\x86\x8f\x90\x91\x93\x94"),
    *(b"\xff" * 4, b"\xff" * 8, b"\0" * 4, b"-1", b"9" * 20, b"1e9", b"null", b"[]", b"{}", b'"'),
]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, size, token = rng.randrange(len(data)), rng.randrange(1, 9), rng.choice(TOKENS)
        match rng.randrange(6):
            case 0 | 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at : at + len(token)] = token
            case 3:
                data[at:at] = token
            case 4:
                del data[at + 1 : at + 1 + size]
            case 5:
                data[at : at + size] = data[(start := rng.randrange(len(data))) : start + size]
    return bytes(data)


def outcomes(path, make, checkpoint=None):
    """Give each mutant that is not refused, with what was read from it."""
    for seed in range(CASES):
        path.write_bytes(data := make(random.Random(seed)))
        try:
            with warnings.catch_warnings(action="ignore"):
                found = relume.load(checkpoint or path)
        except relume.Error as error:
            assert str(error).isprintable(), seed
        except Exception as error:
            raise AssertionError(f"seed {seed} raised {error!r}") from error
        else:
            yield data, found


def test_safetensors_headers(path):
    library = pytest.importorskip("safetensors.numpy")
    sound = library.save(ARRAYS, {"format": "np"})
    (size,) = struct.unpack_from("<Q", sound)

    def make(rng):
        if rng.random() < 0.3:
            return mutate(sound, rng)
        header = mutate(sound[8 : 8 + size], rng)
        return struct.pack("<Q", len(header)) + header + sound[8 + size :]

    accepted = 0
    for data, found in outcomes(path, make):
        if relume.open(path).format == "safetensors":
            assert_exact(sorted(found.items()), sorted(library.load(data).items()))
            accepted += 1
    assert accepted


class PlainUnpickler(pickle._Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError("only plain values are compared")


def test_pickles_of_plain_values(path):
    value = {"a": [1, 300, -(2**70), 0.5, None], "b": ("é", True, {2: ()}), 3: [[], {}]}
    seeds = [pickle.dumps(value, protocol) for protocol in range(6)]
    compared = 0
    for data, found in outcomes(path, lambda rng: mutate(rng.choice(seeds), rng)):
        try:
            expected = PlainUnpickler(io.BytesIO(data), encoding="utf-8").load()
        except Exception:
            # We ignore frames and read objects as fields, so we accept some that it does not.
            continue
        assert portrait(found) == portrait(expected), data
        compared += 1
    assert compared


def test_pickles_of_arrays_and_objects(path):
    state = awkward_state() | {"rng": np.random.default_rng(0), "big": np.ones(70)}
    state |= {"dates": np.ones(1, "M8[s]"), "rows": np.zeros(1, "i2,2f4"), "any": np.array([None])}
    del state["values"][1]
    seeds = [pickle.dumps(state, protocol) for protocol in range(6)]
    seeds.append(gzip.compress(seeds[-1], mtime=0))
    assert sum(1 for _ in outcomes(path, lambda rng: mutate(rng.choice(seeds), rng)))


def test_our_own_pickles(path):
    relume.save(path, state := ARRAYS | {"step": 3}, format="pickle")
    sound = path.read_bytes()
    for _, found in outcomes(path, lambda rng: mutate(sound, rng)):
        assert_exact(found, state)


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_files(path, is_zip):
    torch = pytest.importorskip("torch")
    state = {"w": (weight := torch.arange(6.0).reshape(2, 3)), "view": weight.T[1:], "step": 3}
    torch.save(state, path, _use_new_zipfile_serialization=is_zip)
    sound, expected = path.read_bytes(), relume.load(path)
    results = [found for _, found in outcomes(path, lambda rng: mutate(sound, rng))]
    assert results
    # Only the zip layout has checksums.
    for found in results if is_zip else ():
        assert_exact(found, expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_metadata(path):
    torch, dcp = map(pytest.importorskip, ("torch", "torch.distributed.checkpoint"))
    dcp.save({"model": {"w": torch.ones(2, 3)}, "groups": [{"rate": 1}]}, checkpoint_id=path)
    sound = (file := path / ".metadata").read_bytes()
    assert sum(1 for _ in outcomes(file, lambda rng: mutate(sound, rng), path))


def test_shard_indexes(tmp_path):
    relume.save(tmp_path / "1.safetensors", ARRAYS)
    sound = json.dumps({"weight_map": dict.fromkeys(ARRAYS, "1.safetensors")}).encode()
    index = tmp_path / "model.safetensors.index.json"
    for _, found in outcomes(index, lambda rng: mutate(sound, rng)):
        assert_exact(found, ARRAYS)

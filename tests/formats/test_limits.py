"""Small files that claim a great deal are refused in a process with little memory."""

import json
import pickle
import struct
import sys
import zipfile

import numpy as np
import pytest

import relume
from format_support import run_without

HUGE = struct.pack("<Q", 1 << 40)
ARRAY = pickle.dumps(np.zeros(77, np.uint8), 3)
CAPPED = """
import json, pathlib, resource, relume, relume_pickle._formats.pickle.format
import relume_safetensors._formats.safetensors.format
pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (300 << 20),) * 2)
results = {}
for file in pathlib.Path(sys.argv[1]).iterdir():
    try:
        results[file.name] = f"read {relume.load(file)}"
    except relume.Error as error:
        results[file.name] = str(error).replace(str(file), "")
print(json.dumps(results))
"""


def doubling(wrap, times=60):
    value = ()
    for _ in range(times):
        value = wrap(value, value)
    return pickle.dumps(value, 2)


def cycle():
    value = {}
    value["self"] = [value]
    return pickle.dumps(value)


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def tensor(shape, size):
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}
    return safetensors(json.dumps({"a": entry}).encode())


FILES = {
    "long bytes": (b"\x80\x04\x8e" + HUGE + b".", "cut short"),
    "long text": (b"\x80\x04\x8d" + HUGE + b".", "cut short"),
    "far memo": (b"\x80\x02K\x01r\xff\xff\xff\xff.", "read 1"),
    "bytearray by size": (
        b"\x80\x02c__builtin__\nbytearray\n\x8a\x08" + HUGE + b"\x85R.",
        "malformed",
    ),
    "set of a range": (
        b"\x80\x02c__builtin__\nset\nc__builtin__\nrange\n\x8a\x08" + HUGE + b"\x85R\x85R.",
        "stands for over",
    ),
    "array shape": (ARRAY.replace(b"KM\x85", b"\x8a\x08" + HUGE + b"\x85"), "not those of"),
    "doubling lists": (doubling(lambda *parts: [*parts]), "stands for over"),
    "doubling key": (
        b"\x80\x02}" + doubling(lambda *parts: parts)[2:-1] + b"Ns.",
        "stands for over",
    ),
    "deep lists": (b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b".", "nested over 100"),
    "deep key": (b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "nested over 100"),
    "long range": (pickle.dumps(range(1 << 70)), "stands for over"),
    "long number as a key": (pickle.dumps({1 << 20_000: {}}), "limit of 14,284 bits"),
    "unit of time": (pickle.dumps(np.ones(1, "M8[ms]"), 3).replace(b"\2ms", b"\3s/0"), "malformed"),
    "dtype": (ARRAY.replace(b"u1", b"08"), "malformed"),
    "no character": (pickle.dumps(np.str_("a"), 3).replace(b"a\0\0\0", b"\xff" * 4), "damaged"),
    "cycle": (cycle(), "cycle"),
    "long header": (struct.pack("<Q", 1 << 35) + b"{}", "cut short"),
    "deep header": (safetensors(b'{"a":' + b"[" * 100_000), "damaged"),
    "large tensor": (tensor([1 << 40], 1 << 40), "should hold"),
    "large empty tensor": (tensor([0, 1 << 62, 1 << 62], 0), "impossible"),
    "many axes": (tensor([1 << 62] * 100_000, 0), "axes, over the limit of 32"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the memory cap is measured through /proc")
    folder = tmp_path_factory.mktemp("claims")
    for name, (content, _) in FILES.items():
        (folder / name).write_bytes(content)
    with (folder / "over the header limit").open("wb") as file:
        file.write(struct.pack("<Q", 1 << 30) + b'{"w')
        file.truncate(8 + (1 << 30))
    return json.loads(run_without(["torch", "jax", "tensorflow"], CAPPED, folder))


@pytest.mark.parametrize("name", FILES)
def test_the_claim_is_not_believed(results, name):
    assert FILES[name][1] in results[name]


def test_a_header_has_a_limit(results):
    assert "over the limit of 100,000,000 bytes" in results["over the header limit"]


def test_a_whole_header_past_the_limit_is_no_damage(path, monkeypatch):
    monkeypatch.setattr("relume_safetensors._formats.safetensors.tensors.MAX_HEADER", 20)
    path.write_bytes(tensor([1], 1) + b"\0")
    with pytest.raises(relume.UnsupportedError, match="header is over the limit"):
        relume.load(path)


MANY_AXES = np.zeros((1,) * 33, np.uint8)
WRITERS = {
    "npy": lambda file: np.save(file, MANY_AXES),
    "npy of text": lambda file: np.save(file, MANY_AXES.astype(str)),
    "npz": lambda file: np.savez(file, a=MANY_AXES),
    "pickle": lambda file: pickle.dump({"a": MANY_AXES}, file),
    "safetensors": lambda file: file.write(tensor([1] * 33, 1) + b"\0"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_many_axes_are_no_damage(path, name):
    with path.open("wb") as file:
        WRITERS[name](file)
    with pytest.raises(relume.UnsupportedError, match="33 axes, over the limit of 32"):
        relume.load(path)


@pytest.mark.parametrize(
    ("method", "name"), [(zipfile.ZIP_BZIP2, "bzip2"), (zipfile.ZIP_LZMA, "LZMA")]
)
def test_another_compression_is_no_damage_unless_the_headers_disagree(tmp_path, method, name):
    path = tmp_path / "a.npz"
    with zipfile.ZipFile(path, "w", method) as archive, archive.open("a.npy", "w") as member:
        np.save(member, np.arange(3))
    assert np.load(path)["a"].tolist() == [0, 1, 2]
    with pytest.raises(relume.UnsupportedError, match=f"compressed with {name}"):
        relume.load(path)
    np.savez(path, a=np.arange(3))
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") + 10] = method
    path.write_bytes(data)
    with pytest.raises(relume.CorruptError):
        relume.load(path)


ENCRYPTED = {
    "npz": ["w.npy"],
    "npz, in part": ["v.npy", "w.npy"],
    "torch": ["archive/data.pkl"],
    "keras": ["metadata.json", "model.weights.h5"],
}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("kind", ENCRYPTED)
def test_an_encrypted_zip_is_no_damage(path, kind, method):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name in ENCRYPTED[kind]:
            with archive.open(name, "w") as member:
                np.save(member, np.arange(3))
    # zipfile cannot encrypt, so the last member is only marked, in its header and in the list.
    data = bytearray(path.read_bytes())
    data[data.rindex(b"PK\x03\x04") + 6] |= 1
    data[data.rindex(b"PK\x01\x02") + 8] |= 1
    path.write_bytes(data)
    with pytest.raises(relume.UnsupportedError, match="is encrypted"):
        relume.load(path)

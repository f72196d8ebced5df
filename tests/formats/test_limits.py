"""Small files that claim a great deal are refused in a process with little memory."""

import json
import pickle
import struct
import sys

import numpy as np
import pytest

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
    "long number as a key": (pickle.dumps({1 << 20_000: {}}), "damaged"),
    "unit of time": (pickle.dumps(np.ones(1, "M8[ms]"), 3).replace(b"\2ms", b"\3s/0"), "malformed"),
    "dtype": (ARRAY.replace(b"u1", b"08"), "malformed"),
    "no character": (pickle.dumps(np.str_("a"), 3).replace(b"a\0\0\0", b"\xff" * 4), "damaged"),
    "cycle": (cycle(), "cycle"),
    "long header": (struct.pack("<Q", 1 << 35) + b"{}", "cut short"),
    "deep header": (safetensors(b'{"a":' + b"[" * 100_000), "damaged"),
    "large tensor": (tensor([1 << 40], 1 << 40), "should hold"),
    "large empty tensor": (tensor([0, 1 << 62, 1 << 62], 0), "impossible"),
    "many axes": (tensor([1 << 62] * 100_000, 0), "damaged"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the memory cap is measured through /proc")
    folder = tmp_path_factory.mktemp("claims")
    for name, (content, _) in FILES.items():
        (folder / name).write_bytes(content)
    with (folder / "over the header limit").open("wb") as file:
        file.write(struct.pack("<Q", 1 << 30) + b"{")
        file.truncate(8 + (1 << 30))
    return json.loads(run_without(["torch", "jax", "tensorflow"], CAPPED, folder))


@pytest.mark.parametrize("name", FILES)
def test_the_claim_is_not_believed(results, name):
    assert FILES[name][1] in results[name]


def test_a_header_has_a_limit(results):
    assert "over the limit of 100,000,000 bytes" in results["over the header limit"]

"""Files that no installed format reads: what each is, and what to do with it."""

from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from relume._storage.location import Location


class Stranger(NamedTuple):
    """A kind of file, as the parts of a message."""

    what: str
    remedy: str


_UNPACK = "unpack it, and name the checkpoint inside"
_CONVERT = "load it with {}, and save the arrays"
_SIGNATURES = {
    (0, b"GGUF"): Stranger("a GGUF model", _CONVERT.format("the gguf package")),
    (0, b"lmgg"): Stranger("a GGML model", "use the checkpoint that it was made from"),
    (0, b"tjgg"): Stranger("a GGML model", "use the checkpoint that it was made from"),
    (4, b"TFL3"): Stranger("a LiteRT (TensorFlow Lite) model", _CONVERT.format("its interpreter")),
    (4, b"ET12"): Stranger("an ExecuTorch program", "use the checkpoint that it was made from"),
    (0, b"PAR1"): Stranger("a Parquet table", _CONVERT.format("pyarrow")),
    (0, b"ARROW1"): Stranger("an Arrow table", _CONVERT.format("pyarrow")),
    (0, b"MATLAB "): Stranger("a MATLAB file", _CONVERT.format("scipy.io.loadmat")),
    (257, b"ustar"): Stranger("a tar archive", _UNPACK),
    (0, b"\x1f\x8b"): Stranger("compressed with gzip", _UNPACK),
    (0, b"\x78\x5e"): Stranger("compressed with zlib, as by joblib", _UNPACK),
    (0, b"\x78\x9c"): Stranger("compressed with zlib, as by joblib", _UNPACK),
    (0, b"PK\x05\x06"): Stranger("an empty zip archive", "save it again with something in it"),
    (0, b"BZh"): Stranger("compressed with bzip2", _UNPACK),
    (0, b"\xfd7zXZ"): Stranger("compressed with xz", _UNPACK),
    (0, b"\x28\xb5\x2f\xfd"): Stranger("compressed with Zstandard", _UNPACK),
    (0, b"\x04\x22\x4d\x18"): Stranger("compressed with LZ4", _UNPACK),
    (0, b"7z\xbc\xaf"): Stranger("a 7z archive", _UNPACK),
}
"""By the position and the bytes of their signature."""
_SUFFIXES = {
    ".onnx": Stranger("an ONNX model", _CONVERT.format("onnx.load")),
    ".pb": Stranger("a protocol buffer", "if it is part of a SavedModel, name that folder"),
    ".joblib": Stranger("a joblib file", _CONVERT.format("joblib.load")),
}
"""These have no signature."""
_ZIP_MEMBERS = {
    "_stable_baselines3_version": Stranger(
        "a stable-baselines3 archive", "unpack it, and name its policy.pth"
    ),
    "archive_format": Stranger("a torch.export archive", _CONVERT.format("torch.export.load")),
    "extern_modules": Stranger("a torch.package archive", _CONVERT.format("PackageImporter")),
}
"""By the last part of a member's name."""
_OTHER_ZIP = Stranger("a zip archive", _UNPACK)

_OPENERS = {
    ".keras": "Keras",
    ".weights.h5": "Keras",
    ".h5": "h5py or Keras",
    ".hdf5": "h5py or Keras",
    ".npz": "NumPy",
    ".npy": "NumPy",
    ".eqx": "Equinox",
    ".msgpack": "Flax",
    ".bin": "torch.load",
    ".pth.tar": "torch.load",
    ".pt2": "torch.export",
    ".gguf": "a reader of GGUF",
    ".onnx": "ONNX",
    ".tflite": "LiteRT",
    ".joblib": "joblib",
    ".zip": "a reader of zip archives",
    ".tar": "tar",
    ".gz": "gzip",
}
"""The tool that a suffix promises. Of two that fit a name, the longer comes first."""


def identify(file: Location) -> Stranger | None:
    head = file.head
    for (position, signature), stranger in _SIGNATURES.items():
        if head.startswith(signature, position):
            return stranger
    if head.startswith(b"PK\x03\x04"):
        return _identify_zip(file)
    if head.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        return Stranger("a web page", "its download may have failed, so fetch it again")
    return next((kind for suffix, kind in _SUFFIXES.items() if file.name.endswith(suffix)), None)


def _identify_zip(file: Location) -> Stranger:
    with file.open() as stream:
        try:
            names = {name.rpartition("/")[2] for name in ZipFile(stream).namelist()}
        except (BadZipFile, NotImplementedError, ValueError):
            return Stranger("a zip archive that is cut short or damaged", "use another copy")
    return next((kind for name, kind in _ZIP_MEMBERS.items() if name in names), _OTHER_ZIP)


def promised_opener(name: str, kept: tuple[str, ...]) -> str | None:
    """Name the tool that a file's suffix promises, unless that is among the suffixes `kept`."""
    suffix = next((suffix for suffix in _OPENERS if name.endswith(suffix)), None)
    return None if suffix is None or suffix in kept else _OPENERS[suffix]

"""Declares the file formats of torch. It imports no framework."""

import re
from zipfile import BadZipFile, ZipFile

from relume.plugin import FormatSpec, Location

ZIP = b"PK\x03\x04"
ZIP_START = ZIP[:2]
"""Enough to tell a zip from a pickle, so that a damaged zip is reported as one."""
INDEX_SUFFIX = ".bin.index.json"
DCP_METADATA = ".metadata"
DCP_MARK = "relume"
"""What relume puts among the modules of that metadata."""
MANIFEST = "relume.json"

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_HUGGING_FACE_NAMES = ("pytorch_model.bin", "adapter_model.bin", "diffusion_pytorch_model.bin")
_STEP_NAME = re.compile(r"[A-Za-z_=-]*([0-9]+)")
_RECORD = re.compile(rb"/(data\.pkl|data/\d+|\.format_version|byteorder)")


def main_file(folder: Location) -> str | None:
    """Name the file that stands for a Hugging Face folder, if there is exactly one."""
    names = [n for n in folder.names if n in _HUGGING_FACE_NAMES or n.endswith(INDEX_SUFFIX)]
    return names[0] if len(names) == 1 else None


def _is_torch(location: Location) -> int:
    if location.names:
        # Such a folder often has the same weights as safetensors too, and those are preferred.
        return 40 if main_file(location) else 0
    head = location.head
    if location.name.endswith(INDEX_SUFFIX):
        return 60 if b"{" in head else 0
    is_legacy = _LEGACY_MAGIC in head[:32]
    return 70 if is_legacy or (head.startswith(ZIP_START) and _is_archive(location)) else 0


def _is_archive(file: Location) -> bool:
    """Tell torch's zip from one that merely holds such files, as stable-baselines3's does."""
    found = _RECORD.search(file.head)
    if not found or ZIP not in file.head[1 : found.start()]:
        return bool(found)
    with file.open() as stream:
        try:
            names = ZipFile(stream).namelist()
        except (BadZipFile, NotImplementedError, ValueError):
            return True
    return any(name.partition("/")[2] == "data.pkl" for name in names)


def _is_dcp(location: Location) -> int:
    if any(name.endswith(".distcp") for name in location.names):
        return 90
    if DCP_METADATA in location.names and b"torch." in (location / DCP_METADATA).head:
        return 90
    return 0


def _dcp_step(entry: Location) -> int | None:
    """DCP has no manager, so its users number the folders: `step-500`, `iter_0000500`, `500`."""
    name = _STEP_NAME.fullmatch(entry.name)
    return int(name[1]) if name and DCP_METADATA in entry.names and _is_dcp(entry) else None


FORMATS: tuple[FormatSpec, ...] = (
    FormatSpec(
        name="torch",
        factory="relume_torch._formats.torch.format:TorchFormat",
        capabilities=frozenset({"write", "overwrite", "checksums", "remote"}),
        recognise=_is_torch,
        suffixes=(".pt", ".pth"),
    ),
    FormatSpec(
        name="dcp",
        factory="relume_torch._formats.dcp.format:DcpFormat",
        capabilities=frozenset({"write", "contract", "checksums", "sharded", "remote_read"}),
        requires=("torch",),
        extra="relume[torch]",
        recognise=_is_dcp,
        step_of=_dcp_step,
    ),
)

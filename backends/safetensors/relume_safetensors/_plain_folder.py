"""Recognises plain safetensors: a file, a shard index, or the Hugging Face folder around one."""

from relume.plugin import Location

INDEX_SUFFIX = ".safetensors.index.json"
_USUAL_NAMES = ("model", "adapter_model", "diffusion_pytorch_model")


def main_file(folder: Location) -> Location | None:
    """Give the file that stands for a folder, if there is exactly one."""
    usual = [f"{name}.safetensors" for name in _USUAL_NAMES]
    names = [name for name in folder.names if name.endswith(INDEX_SUFFIX) or name in usual]
    # An index outranks the only shard that it names.
    if len(names) == 2 and names[1] == f"{names[0]}.index.json":
        names = names[1:] if not any("-of-" in name for name in folder.names) else []
    return folder / names[0] if len(names) == 1 else None


def recognise(location: Location) -> int:
    if location.names:
        return 60 * bool(main_file(location))
    head = location.head
    if location.name.endswith(INDEX_SUFFIX) and head and not head.startswith(b"version "):
        return 60
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        return 60
    # A damaged start should still be reported as damage.
    return 30 * (b'"data_offsets"' in head[:512] or head[9:].startswith(b'"__metadata__"'))

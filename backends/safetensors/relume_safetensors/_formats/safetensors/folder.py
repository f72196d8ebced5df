"""Finds the file or the shard index that a Hugging Face folder stands for."""

import re

from relume.plugin import Location

INDEX_SUFFIX = ".safetensors.index.json"
_USUAL_NAMES = {
    f"{name}.safetensors" for name in ("model", "adapter_model", "diffusion_pytorch_model")
}
_FILE_OF_A_RANK = re.compile(r"shard-([0-9]{5})-model-[0-9]{5}-of-[0-9]{5}\.safetensors")


def is_of_a_rank(name: str) -> bool:
    return _FILE_OF_A_RANK.fullmatch(name) is not None


def files_by_rank(folder: Location) -> dict[int, list[str]]:
    """Name the files that DCP wrote without consolidating them. It counts the ranks from 1."""
    files: dict[int, list[str]] = {}
    for found in filter(None, map(_FILE_OF_A_RANK.fullmatch, folder.names)):
        files.setdefault(int(found[1]), []).append(found[0])
    return files


def main_file(folder: Location) -> str | None:
    """Name the file that stands for a folder, if there is exactly one."""
    indexes = [name for name in folder.names if name.endswith(INDEX_SUFFIX)]
    files = [name for name in folder.names if name.endswith(".safetensors")]
    if not indexes:
        return files[0] if len(files) == 1 and files[0] in _USUAL_NAMES else None
    # A whole model beside the shards of one is left from another save, and either may be stale.
    is_ambiguous = len(files) > 1 and indexes[0].removesuffix(".index.json") in files
    return indexes[0] if len(indexes) == 1 and not is_ambiguous else None

"""The one private class in the metadata of `torch.distributed.checkpoint`."""

from torch.distributed.checkpoint.filesystem import _StorageInfo


def storage_info(file: str, offset: int, length: int) -> object:
    """Say where an item is stored, as `FileSystemReader` expects to be told."""
    return _StorageInfo(file, offset, length)

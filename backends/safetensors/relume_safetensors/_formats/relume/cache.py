"""Asks Linux whether a part of a file is in memory. Cached reads are fastest through the cache."""

import ctypes
import mmap
import sys

import numpy as np

_mincore = ctypes.CDLL(None).mincore if sys.platform == "linux" else None


def is_cached(descriptor: int, start: int, stop: int) -> bool:
    """Say whether most of a range is cached. The answer is yes where it cannot be known."""
    if _mincore is None:
        return True
    first = start - start % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(-((first - stop) // mmap.PAGESIZE))
    try:
        mapping = mmap.mmap(descriptor, stop - first, access=mmap.ACCESS_READ, offset=first)
    except (OSError, ValueError):
        return True
    with mapping:
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        failed = _mincore(ctypes.c_void_p(address), ctypes.c_size_t(stop - first), pages)
    return bool(failed) or 2 * pages.raw.count(0) < len(pages)

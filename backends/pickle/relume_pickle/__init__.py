"""The pickle format, and `Pickled`, which opts one object into pickle in any format."""

from relume_pickle._pickled import Pickled

__all__ = ["Pickled"]

"""For a plugin that describes another library's wrapper of a torch module or loader."""

from relume_torch._framework.position import LoaderPosition
from relume_torch._framework.wrappers import unwrap

__all__ = ["LoaderPosition", "unwrap"]

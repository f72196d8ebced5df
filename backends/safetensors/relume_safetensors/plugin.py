"""Declares the roles of this backend."""

from relume.plugin import Backend, hookimpl
from relume_safetensors._formats.specs import FORMATS


@hookimpl
def relume_backend() -> Backend:
    return Backend(api=1, formats=FORMATS)

"""Declares the file formats of torch. It imports no framework."""

from relume.plugin import FormatSpec

FORMATS: tuple[FormatSpec, ...] = ()

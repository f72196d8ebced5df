"""Does once, in the process that others are forked from, what each would otherwise repeat."""

import gc

import relume
import relume_conformance._clauses.catalogue  # noqa: F401

relume.backends()
gc.freeze()
gc.enable()

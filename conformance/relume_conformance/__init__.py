"""Tests a backend against docs/reference/contract.md. `strategies` holds the inputs."""

from relume_conformance._entry import main, tests
from relume_conformance._kits import FormatKit, GroupKit, Kit

__all__ = ["FormatKit", "GroupKit", "Kit", "main", "tests"]

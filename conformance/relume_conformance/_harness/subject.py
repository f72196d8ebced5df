"""One role of one backend, named so that any process can find it."""

from functools import cache
from pkgutil import resolve_name
from typing import Any, NamedTuple

import relume
from relume_conformance._harness.compare import require

CAPABILITIES = {
    "format": ("write", "overwrite", "contract", "checksums", "sharded", "remote", "remote_read"),
    "framework": ("trainable", "ties", "sharding", "abstract", "donate", "random"),
    "group": (),
}


class Subject(NamedTuple):
    """What a clause tests. It holds only names, so it can be sent to another process.

    Each process makes the kit and the implementation once, when it first asks for them.
    """

    backend: str
    role: str
    """`format`, `framework` or `group`; or `plugin`, for the backend as a whole."""
    name: str

    @property
    def spec(self) -> Any:
        specs = getattr(relume.backends()[self.backend], f"{self.role}s")
        return next(spec for spec in specs if spec.name == self.name)

    @property
    def kit(self) -> Any:
        return _kit(self)

    @property
    def implementation(self) -> Any:
        return _implementation(self)

    def declares(self, capability: str) -> bool:
        return capability in self.spec.capabilities


def roles(backend: str) -> list[Subject]:
    declared = relume.backends()[backend]
    return [
        Subject(backend, role, spec.name)
        for role in CAPABILITIES
        for spec in getattr(declared, f"{role}s")
    ]


def modules(backend: str) -> list[str]:
    """Name what a backend imports. Kits come first, since they may set up the environment."""
    specs = [subject.spec for subject in roles(backend)]
    named = [spec.kit for spec in specs] + [spec.factory for spec in specs]
    own = [name.partition(":")[0] for name in named if isinstance(name, str)]
    return [*own, *(name for spec in specs for name in spec.requires)]


@cache
def _implementation(subject: Subject) -> Any:
    return subject.spec.load()


@cache
def _kit(subject: Subject) -> Any:
    kit = subject.spec.kit
    require(kit, f"the {subject.role} {subject.name!r} cannot be tested: its spec has no kit")
    make_kit = resolve_name(kit) if isinstance(kit, str) else kit
    return make_kit()

"""Describes the installed backends, without importing their frameworks."""

from typing import Any

import relume

ROLES = ("frameworks", "formats", "groups")


def installed() -> dict[str, dict[str, Any]]:
    """Give each backend's `api`, its `error`, and a list of entries for each of the `ROLES`."""
    report = {}
    for name, backend in relume.backends().items():
        roles = {role: [_entry(spec) for spec in getattr(backend, role)] for role in ROLES}
        report[name] = {"api": backend.api, "error": backend.error, **roles}
    return report


def _entry(spec: Any) -> dict[str, Any]:
    return {
        "name": spec.name,
        "available": spec.available,
        "capabilities": sorted(spec.capabilities),
        "install": spec.extra or " ".join(spec.requires),
    }

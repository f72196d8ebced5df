"""Finds plugins through entry points. One that is faulty is set aside, and the rest go on."""

import logging
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

import pluggy

from relume._data.errors import UnsupportedError, VersionError, listing
from relume._plugins import hooks
from relume._plugins.specs import API_VERSION, Backend, FormatSpec, FrameworkSpec, GroupSpec, Spec

log = logging.getLogger("relume")
S = TypeVar("S", bound=Spec)


class _Registry:
    def __init__(self) -> None:
        self.plugins = pluggy.PluginManager("relume")
        self.plugins.add_hookspecs(hooks)
        self.backends: dict[str, Backend] = {}

    def discover(self) -> None:
        by_name: dict[str, list[EntryPoint]] = {}
        for point in entry_points(group="relume.backends"):
            by_name.setdefault(point.name, []).append(point)
        for name, points in sorted(by_name.items()):
            try:
                if len(points) > 1:
                    owners = listing(point.dist.name if point.dist else "?" for point in points)
                    raise UnsupportedError(f"each of {owners} declares it; uninstall all but one")
                self.add(name, points[0].load())
            except (Exception, SystemExit) as error:
                reason = f"the plugin {name!r} is unusable: {type(error).__name__}: {error}"
                self.backends[name] = Backend(api=API_VERSION, error=reason)
                log.warning("%s", reason)

    def add(self, name: str, plugin: object) -> None:
        if name in self.backends:
            raise UnsupportedError(f"a plugin named {name!r} is already registered")
        declare = getattr(plugin, "relume_backend", None)
        backend = declare() if declare else Backend(api=API_VERSION)
        if backend.api > API_VERSION:
            raise VersionError(
                f"{name!r} needs plugin interface {backend.api}, and this release offers "
                f"{API_VERSION}; upgrade relume"
            )
        roles = {
            FrameworkSpec: backend.frameworks,
            FormatSpec: backend.formats,
            GroupSpec: backend.groups,
        }
        if not all(isinstance(spec, kind) for kind, specs in roles.items() for spec in specs):
            raise UnsupportedError(f"{name!r} declares a role with something other than its spec")
        # A trial keeps a plugin with a misspelt hook or argument out of the real registry.
        trial = _Registry().plugins
        trial.register(plugin, name)
        trial.check_pending()
        self.plugins.register(plugin, name)
        self.backends[name] = backend

    def remove(self, name: str) -> None:
        self.plugins.unregister(name=name)
        self.backends.pop(name, None)


@cache
def _registry() -> _Registry:
    registry = _Registry()
    registry.discover()
    return registry


def backends() -> dict[str, Backend]:
    """Give the installed plugins by name, with their roles. It imports no framework."""
    return dict(_registry().backends)


def register(name: str, plugin: object) -> Callable[[], None]:
    """Add a plugin to this process, and give the function that takes it out again."""
    _registry().add(name, plugin)
    return lambda: _registry().remove(name)


def emit(event: str, **arguments: object) -> None:
    """Tell the plugins of an event. A faulty listener must not cost a checkpoint or hang a job."""
    for listener in getattr(_registry().plugins.hook, f"relume_{event}").get_hookimpls():
        try:
            listener.function(*(arguments[name] for name in listener.argnames))
        except Exception:
            log.exception("the plugin %r failed in relume_%s", listener.plugin_name, event)


@cache
def implementation(spec: Spec) -> Any:
    return spec.load()


def _imported(specs: Iterable[S]) -> list[S]:
    return [spec for spec in specs if all(sys.modules.get(name) for name in spec.requires)]


def frameworks() -> list[FrameworkSpec]:
    return _imported(spec for backend in backends().values() for spec in backend.frameworks)


def engines() -> list[GroupSpec]:
    return _imported(spec for backend in backends().values() for spec in backend.groups)


def formats() -> list[FormatSpec]:
    return [spec for backend in backends().values() for spec in backend.formats]


def format_named(name: str) -> FormatSpec:
    offers = [(by, spec) for by, b in backends().items() for spec in b.formats if spec.name == name]
    if len(offers) > 1:
        owners = listing(by for by, _ in offers)
        raise UnsupportedError(f"the plugins {owners} each offer the format {name!r}; keep one")
    if not offers:
        known = listing(spec.name for spec in formats())
        raise UnsupportedError(f"unknown format {name!r}; choose from {known}{faults()}")
    return offers[0][1]


def faults() -> str:
    """Name the unusable plugins, as the tail of a message about something that is missing."""
    return "".join(f"; {backend.error}" for backend in backends().values() if backend.error)

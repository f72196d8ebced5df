"""Finds plugins through entry points and RELUME_PLUGINS. A faulty one is set aside."""

import logging
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

import pluggy

from relume._contracts.version import API_VERSION, require_supported_api
from relume._data.errors import UnsupportedError, listing
from relume._plugins import hooks
from relume._plugins.events import contain_failures
from relume._plugins.roles import Framework
from relume._plugins.specs import Backend, FormatSpec, FrameworkSpec, GroupSpec, LayoutSpec, Spec

log = logging.getLogger("relume")
S = TypeVar("S", bound=Spec)


_DECLARATION = "relume_backend"


class _Plugins(pluggy.PluginManager):
    """pluggy's set of plugins, in which `relume_backend` needs no decorator."""

    def __init__(self) -> None:
        super().__init__("relume")

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        options = super().parse_hookimpl_opts(plugin, name)
        if options is None and name == _DECLARATION:
            return {}
        return options


class _Registry:
    """The plugins of this process and their roles. After discovery only `register` changes it."""

    def __init__(self) -> None:
        self.plugins = _Plugins()
        self.plugins.add_hookspecs(hooks)
        self.backends: dict[str, Backend] = {}

    def discover(self) -> None:
        by_name: dict[str, list[EntryPoint]] = {}
        for point in entry_points(group="relume.backends"):
            by_name.setdefault(point.name, []).append(point)
        for module in filter(None, os.environ.get("RELUME_PLUGINS", "").split(",")):
            by_name[module] = [EntryPoint(module, module, "relume.backends")]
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
        backend = _examine(name, plugin)
        self.plugins.register(plugin, name)
        for hook in self.plugins.get_hookcallers(plugin) or ():
            for listener in hook.get_hookimpls():
                if listener.plugin is plugin:
                    contain_failures(listener, hook.name)
        self.backends[name] = backend

    def remove(self, name: str) -> None:
        self.plugins.unregister(name=name)
        self.backends.pop(name, None)


def _examine(name: str, plugin: object) -> Backend:
    """Give a plugin's roles. It is tried alone, so that a faulty one never joins the others."""
    alone = _Plugins()
    alone.register(plugin, name)
    declared = alone.hook.relume_backend() if hasattr(alone.hook, _DECLARATION) else []
    # The version comes first, since it explains why a newer plugin has unknown hooks.
    api = max((backend.api for backend in declared), default=API_VERSION)
    require_supported_api(api, name)
    alone.add_hookspecs(hooks)
    alone.check_pending()
    roles = Backend(
        api=api,
        frameworks=tuple(spec for backend in declared for spec in backend.frameworks),
        formats=tuple(spec for backend in declared for spec in backend.formats),
        groups=tuple(spec for backend in declared for spec in backend.groups),
        layouts=tuple(spec for backend in declared for spec in backend.layouts),
        error=next((backend.error for backend in declared if backend.error), None),
    )
    kinds = {
        FrameworkSpec: roles.frameworks,
        FormatSpec: roles.formats,
        GroupSpec: roles.groups,
        LayoutSpec: roles.layouts,
    }
    if not all(isinstance(spec, kind) for kind, specs in kinds.items() for spec in specs):
        raise UnsupportedError(f"{name!r} declares a role with something other than its spec")
    return roles


@cache
def _registry() -> _Registry:
    registry = _Registry()
    registry.discover()
    return registry


def backends() -> dict[str, Backend]:
    """Give the installed plugins, as a dict from each name to its `relume.plugin.Backend`.

    It imports no framework. A plugin that cannot be used has the reason in its `error`.
    """
    return dict(_registry().backends)


def register(name: str, plugin: object) -> Callable[[], None]:
    """Add a plugin to this process, and give the function that takes it out again.

    `plugin` is a module or an object whose hooks are marked with `hookimpl`.
    """
    _registry().add(name, plugin)
    return lambda: _registry().remove(name)


def emit(event: str, **arguments: object) -> None:
    """Tell the plugins of an event, in pluggy's order. No listener's error comes out of it."""
    getattr(_registry().plugins.hook, f"relume_{event}")(**arguments)


@cache
def implementation(spec: Spec) -> Any:
    return spec.load()


def _imported(specs: Iterable[S]) -> list[S]:
    return [spec for spec in specs if all(sys.modules.get(name) for name in spec.requires)]


def frameworks() -> list[FrameworkSpec]:
    return _imported(spec for backend in backends().values() for spec in backend.frameworks)


def claimants(kind: type) -> list[Framework]:
    """Give the frameworks that claim a type or one of its bases, the most derived first."""
    modules = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
    specs = frameworks()
    claims = dict.fromkeys(spec for name in modules for spec in specs if name in spec.modules)
    return [implementation(spec) for spec in claims]


def engines() -> list[GroupSpec]:
    return _imported(spec for backend in backends().values() for spec in backend.groups)


def layouts() -> list[LayoutSpec]:
    return _imported(spec for backend in backends().values() for spec in backend.layouts)


def formats() -> list[FormatSpec]:
    return [spec for backend in backends().values() for spec in backend.formats]


def format_named(name: str) -> FormatSpec:
    offers = [
        (plugin, spec)
        for plugin, backend in backends().items()
        for spec in backend.formats
        if spec.name == name
    ]
    if len(offers) > 1:
        owners = listing(plugin for plugin, _ in offers)
        raise UnsupportedError(f"the plugins {owners} each offer the format {name!r}; keep one")
    if not offers:
        known = listing(spec.name for spec in formats())
        raise UnsupportedError(f"unknown format {name!r}; choose from {known}{faults()}")
    return offers[0][1]


def faults() -> str:
    """Name the unusable plugins, as the tail of a message about something that is missing."""
    return "".join(f"; {backend.error}" for backend in backends().values() if backend.error)

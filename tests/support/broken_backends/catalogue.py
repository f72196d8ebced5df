from types import SimpleNamespace

from relume.plugin import Backend, hookimpl

PLUGINS = SimpleNamespace()
FAULTS = {}
"""For each broken backend: the clause meant to catch it, and what that clause must say."""


def backend(clause=None, says=None):
    """Make a plugin of a class whose `roles` gives the arguments of its `Backend`."""

    def add(kind):
        name = kind.__name__
        declare = hookimpl(lambda: Backend(**{"api": 1} | kind.roles()))
        setattr(PLUGINS, name, SimpleNamespace(relume_backend=declare))
        if clause:
            FAULTS[name] = clause, says
        return kind

    return add


def install(folder, names):
    """Lay out a distribution with these entry points, to be put on the path."""
    (info := folder / "broken_backends-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken-backends\nVersion: 1.0\n")
    points = [f"{name} = broken_backends:PLUGINS.{name}" for name in names]
    (info / "entry_points.txt").write_text("\n".join(["[relume.backends]", *points]))
    return folder

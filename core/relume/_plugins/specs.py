"""How a plugin declares its roles without importing its framework."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from relume._data.errors import UnsupportedError
from relume._storage.location import Location


@dataclass(frozen=True, kw_only=True, eq=False)
class Spec:
    """What the core knows of a role before it is loaded."""

    name: str
    """What users and messages call the role, as in `format="hdf5"`."""
    factory: str | Callable[[], Any]
    """A class that implements the role, or its name as text, to be imported on first use.

    The text is spelt `module:name`.
    """
    capabilities: frozenset[str] = frozenset()
    """What it promises beyond the least. The conformance suite tests each of them."""
    requires: tuple[str, ...] = ()
    """The top-level modules that the role needs."""
    extra: str = ""
    """What to install to get them, such as `relume[torch]`."""
    kit: str | Callable[[], Any] | None = None
    """What the conformance suite tests the role with, named as `factory` is."""

    @property
    def available(self) -> bool:
        """Whether all that it `requires` is installed. It imports none of that."""
        try:
            return all(find_spec(module) for module in self.requires)
        except (ImportError, ValueError):
            return False

    def load(self) -> Any:
        """Make the role with `factory`, or raise `UnsupportedError` that says what is lacking."""
        if not self.available:
            needs = " and ".join(self.requires)
            raise UnsupportedError(f"{self.name!r} needs {needs}; install {self.extra or needs}")
        try:
            factory = resolve_name(self.factory) if isinstance(self.factory, str) else self.factory
            return factory()
        except Exception as error:
            raise UnsupportedError(f"{self.name!r} failed to load: {error!r}") from error


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameworkSpec(Spec):
    """Declares a `Framework`. It is consulted only once all that it `requires` is imported.

    Its capabilities are among `trainable`, `ties`, `sharding`, `abstract`, `donate` and `random`.
    """

    modules: tuple[str, ...]
    """The top-level modules whose types it claims. `builtins` has it asked last, about anything."""
    wrappers: bool = False
    """Ask its `describe_wrapper(value) -> Branch | None` about what no framework has described."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FormatSpec(Spec):
    """Declares a `Format`.

    Its capabilities are among: `write`; `overwrite`, atomically; `contract`, for one that stores
    the manifest; `checksums`; `sharded`, to write from many ranks; `remote`, for URLs; and
    `remote_read`, for reading them only.
    """

    recognise: Callable[[Location], int]
    """Says from a path's content how sure it is of this format. The highest above 0 wins."""
    suffixes: tuple[str, ...] = ()
    """The suffixes that choose it in a save with no `format`, in lower case."""
    packs: bool = False
    """Give it arrays of records and large `bytes` as leaves of bytes, and not as plain values."""
    step_of: Callable[[Location], int | None] | None = None
    """The step, if an entry of a folder is a finished checkpoint that a manager has numbered.

    A `Run` takes over such folders. It asks about many entries, so look at the name first.
    """
    bookkeeping: tuple[str, ...] = ()
    """The items that such a manager adds for itself, and that a resumed target need not have."""
    is_debris: Callable[[Location], bool] | None = None
    """Whether a path certainly holds only a save that never finished, and no lost checkpoint."""
    is_name_of_a_save: Callable[[str], bool] | None = None
    """Whether a file's name is unique to one save, so that no other content can ever have it."""
    writes_by_share: bool = False
    """Give a rank other than 0 only the leaves that it writes, in a record with no tree.

    Its ranks must then `gather` once their data is written, and before the commit. That is where
    the core finishes comparing replicas. If they differ, it raises, and `write` is called anew.
    """


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupSpec(Spec):
    """Declares an `Engine`. It is consulted only once all that it `requires` is imported."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LayoutSpec(Spec):
    """Declares what knows a library's files. It is asked once all that it `requires` is imported.

    The role has `layout(model, saved) -> Layout | None`. A restore from another tool's file asks
    that about each object of stage `MODEL`, with the saved dict in that object's place.
    """


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The roles of one plugin. `api` is the plugin interface version it was written for."""

    api: int
    frameworks: tuple[FrameworkSpec, ...] = ()
    formats: tuple[FormatSpec, ...] = ()
    groups: tuple[GroupSpec, ...] = ()
    layouts: tuple[LayoutSpec, ...] = ()
    error: str | None = None
    """Why the plugin cannot be used. The core sets it."""

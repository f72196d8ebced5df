"""What a framework's backend hands the core. The `Format` protocol is with the formats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from relume._contracts.reconstruction import Stage
from relume._data.leaf import Array, Leaf, Role
from relume._data.paths import Keys
from relume._data.record import Resize


class Scope(Protocol):
    """What a `Branch` may ask while it lists its content."""

    @property
    def path(self) -> str:
        """Where the object stands in the state, for messages."""

    @property
    def restoring(self) -> bool:
        """False in a save, and true in a restore or a `check`."""

    @property
    def trust(self) -> bool:
        """Whether the user lets this restore run code that the file names."""

    @property
    def saved(self) -> Any:
        """This object's saved tree, with a `Leaf` for each array. None if there is none.

        For an optimizer or gradients, a leaf that follows its parameter through `grow` or a
        `Source` has the shape that it is about to get.
        """

    def id_of(self, parameter: object, among: object = None) -> Keys | None:
        """Find a parameter's ID by identity, in a stage after `MODEL`. None if the state lacks it.

        `among` is a saved tree that `nest` made. The ID is then the one under which that tree
        knows the parameter, which may differ from its own because of `sources` or ties.
        """

    def arrays(self) -> Sequence[Array]:
        """Give every array that has an ID, in a stage after `MODEL`."""

    def kept(self) -> Sequence[object]:
        """Give the objects that this restore has left whole so far, as `keep` asks.

        An array, or an object that is matched part by part, such as a model, is not among them.
        """

    def expect(self, value: object, message: str) -> None:
        """Have a save warn with the message, unless the state holds this very object too."""

    def warn(self, message: str) -> None:
        """Tell the user of a restore that goes ahead with less than the whole contract."""


@dataclass(frozen=True, slots=True)
class Branch:
    """An object that holds other things: a model, an optimizer, a generator.

    `content` gives a tree of anything that a state may hold, including `Array` and `Branch`
    instances. It must change nothing, and raises `ContractError` if `scope.saved` does not fit.
    `Fields` in it are matched by key. `rebuild` takes that tree with restored values in it, and
    gives the restored object. There, a kept `Array` is its `value`, and a kept `Branch` is itself.
    In stage `MODEL` it runs again after each `Build` inside it.
    """

    content: Callable[[Scope], object]
    """`content(scope)` gives the tree of what the object holds."""
    rebuild: Callable[[Any], object]
    """`rebuild(tree)` takes that tree as restored, and gives the restored object."""
    stage: Stage = Stage.MODEL
    """When it is loaded."""
    replaced: bool = False
    """Rebuild from what was saved, whatever its structure. The content only guides placement."""
    per_rank: Resize | None = None
    """Keep it per rank, and say what becomes of it with another number of ranks.

    "first" takes the first rank's, "ask" leaves it to `on_resize`, and "never" always refuses.
    """
    role: Role | None = None
    """The role of the arrays inside that have none of their own."""
    confirm: Callable[[], None] | None = None
    """Called once the whole restore is loaded, if this was rebuilt, to warn of what is not back."""
    functions: Callable[[], Mapping[str, object]] | None = None
    """Gives by name the code that stays the target's. If the content is `Fields`, a save notes the
    values that each function reads from outside itself, and a restore warns of those that differ.
    """


class Framework(Protocol):
    """Describes a library's objects.

    It may also have `create_object(saved: Fields) -> Branch | None`. That is asked, where the
    target has nothing, for an object of a class that it claims, which the saved one can load into.
    With `wrappers` in its spec, it has `describe_wrapper(value) -> Branch | None` too.
    """

    def describe(self, value: object) -> Array | Branch | None:
        """Describe an object, or give None to pass it on."""

    def create(self, leaf: Leaf) -> Array:
        """Give an array yet to be made, on the default device, for a leaf that this saved.

        It raises `UnsupportedError` for one that the library cannot hold.
        """

    def random_state(self) -> object | None:
        """Give a tree that stands for the global generators. It must initialise no device."""


class Group(Protocol):
    """The processes that save or restore together."""

    @property
    def rank(self) -> int:
        """The number of this process, from 0."""

    @property
    def size(self) -> int:
        """The number of processes."""

    def all_gather(self, tag: str, data: bytes) -> Sequence[bytes]:
        """Give each rank's data in rank order, or raise `GroupError` naming the absent ranks.

        The nth call with a tag meets the nth call with that tag on the other ranks. Calls with
        different tags may come from different threads at once.
        """


class Engine(Protocol):
    """Finds the groups of one distributed library."""

    def connect(self, native: object | None, timeout: float) -> Group | None:
        """Wrap a native group, or the job's own for None. Give None if there is no such group."""

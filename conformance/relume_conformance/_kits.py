"""What a backend's author supplies, so that the suite can make and read native objects.

A kit uses its own library alone, never the backend under test, and judges nothing. It is made
once in each process, before any clause. Importing its module must start no thread or device.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import DTypeLike, NDArray


class Kit(Protocol):
    """Makes the objects of a Framework. A method that begins "For" is needed only for that.

    A framework that has no arrays needs only `objects` and `observe`.
    """

    dtypes: Sequence[DTypeLike]
    """All that its arrays can hold. It must include float16, float32 and int32."""
    places: int
    """The number of ways to hold an array that a restore must keep, such as devices."""

    def array(self, values: NDArray[Any], place: int) -> Any:
        """Copy values, bit for bit, into a native array."""

    def values(self, array: Any) -> NDArray[Any]:
        """Give the values of a native array, and raise for anything else."""

    def place(self, array: Any) -> object:
        """Say how an array is held, as something that `==` compares."""

    def objects(self, seed: int) -> Sequence[Any]:
        """Make one of each other kind of object, such as generators, in a state set by the seed."""

    def observe(self, value: Any) -> object:
        """Use one of those objects, and give plain values or NumPy arrays that show its state."""

    def seed(self, seed: int) -> None:
        """Make all randomness from here on, that of new models included, follow from the seed."""

    def model(self, weights: Mapping[str, NDArray[Any]], frozen: Collection[str]) -> Any:
        """Make a model with a parameter for each name, declared in the order given.

        Names that are given one array object share a parameter, if the framework has `ties`.
        """

    def weights(self, model: Any) -> Mapping[str, NDArray[Any]]:
        """Give the values of the parameters, by name."""

    def optimizer(self, model: Any) -> Any:
        """Make all else that training needs, as any tree. It must have moments."""

    def step(self, model: Any, optimizer: Any, batch: NDArray[Any]) -> tuple[Any, Any]:
        """Train on one microbatch, update on every second one, and give model and optimizer.

        Multiply the batch by each parameter, in the sorted order of the names, with dropout.
        """

    def shard(self, values: NDArray[Any], axis: int | None) -> Any:
        """For `sharding`: make one array across all ranks, split on an axis or replicated."""

    def shards(self, array: Any) -> Sequence[tuple[Sequence[int], NDArray[Any]]]:
        """For `sharding`: give the offset and the values of each part that this process holds."""

    def abstract(self, array: Any) -> Any:
        """For `abstract`: give a target of this array's shape and dtype, with no values."""

    def freed(self, array: Any) -> bool:
        """For `donate`: say whether an array's memory has been released."""

    def draw(self) -> NDArray[Any]:
        """For `random`: draw some numbers from the global generator."""

    def structures(self, seed: int) -> Sequence[Any]:
        """For clause 3.25: make models of the library's own layers, whose values the seed sets.

        Give them nested modules, lists of more than ten, buffers, and wrappers that you describe.
        The seed may also set a float such as `eps` and, with `set_trainable`, what is frozen.
        """

    def other_optimizers(self, model: Any) -> Sequence[Any]:
        """For clause 3.26: make what `optimizer` does, with other options and of other classes."""


class GroupKit(Protocol):
    """Starts a job of a distributed library.

    If its servers cannot be bound to 127.0.0.1, give the kit `listens_everywhere = True`. The ranks
    then run in a network of their own, and where none can be had, the suite does not run.
    """

    def join(self, rank: int, size: int, ports: Sequence[int]) -> None:
        """Make this process a rank of the job. There is a free port on 127.0.0.1 for each rank."""

    def total(self, number: int) -> int:
        """Sum a number over the ranks, with a collective of the kind that training uses."""


class FormatKit(Protocol):
    """Writes samples of a Format that has no `write`, with the library that the format is from."""

    dtypes: Sequence[DTypeLike]
    """All that the format can hold. It must include float32."""

    def write(self, folder: Path, arrays: Sequence[NDArray[Any]]) -> tuple[Path, Sequence[str]]:
        """Write one checkpoint in a folder. Give its path, and the leaf path of each array."""
